"""_FunctionalMars: the scriptable optimizer that torch's own hooks and wrappers build."""

import operator
import threading
import weakref
from typing import Any, Optional

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.compat import introspection, private
from dist_mars.docstrings import documented
from dist_mars.engine.plan import StepPlan
from dist_mars.engine.scripted import scripted_step
from dist_mars.engine.settings import Settings
from dist_mars.engine.shard import Shard
from dist_mars.engine.step import Step
from dist_mars.mesh import ddp_modules
from dist_mars.options import Options, check_no_global_options, read_options, validate_new_group
from dist_mars.primitives.strides import is_dense
from dist_mars.primitives.upload import check_not_capturing
from dist_mars.state_dict.convert import convert_in_place

# torch's DDP hooks call `step` from the threads that complete their collectives.
_LOCK = threading.Lock()
# What holds addresses is kept beside each optimizer, not in it, so that copies leave it out.
_PLANS: weakref.WeakKeyDictionary[Any, dict[Tensor | None, StepPlan]] = weakref.WeakKeyDictionary()


@documented
@private.scriptable_on_request
class _FunctionalMars:
    """MARS with gradients passed in, like torch.distributed.optim's _FunctionalAdam.

    A plain class: it compiles when a module that holds it is scripted, and then runs the
    reference kernel. The numbers in `defaults` are read at each step.

    Args:
        params: a list of plain tensors.
        {functional options}
        _allow_empty_param_list (default False): for torch's wrappers, which call step_param.

    Example:
        >>> weight = torch.ones(4, 4)
        >>> opt = _FunctionalMars([weight], lr=3e-3)
    """

    def __init__(
        self,
        params: list[Tensor],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        gamma: float = 0.025,
        mars_type: str = "adamw",
        optimize_1d: bool = False,
        lr_1d_factor: float = 1.0,
        betas_1d: tuple[float, float] | None = None,
        caution: bool = False,
        # Pass the rest by keyword; TorchScript has no keyword-only defaults.
        weight_decay_1d: float | None = None,
        clip_threshold: float | None = 1.0,
        correct_first_step: bool = False,
        amsgrad: bool = False,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        state_dtype: Optional[torch.dtype] = None,  # noqa: UP045 (TorchScript needs this form)
        _allow_empty_param_list: bool = False,
        stacked: bool = False,
        split_sizes: int | list[int] | None = None,
        split_dim: int = 0,
        ns_steps: int = 5,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        cautious_decay: bool = False,
        keep_last_grad: bool = True,
        transposed: bool = False,
    ) -> None:
        options = Options(
            lr, betas, eps, weight_decay, gamma, mars_type, optimize_1d, lr_1d_factor,
            betas if betas_1d is None else betas_1d, caution, weight_decay_1d, clip_threshold,
            correct_first_step, amsgrad, maximize, decoupled_weight_decay, max_grad_norm,
            skip_nonfinite, foreach, fused, state_dtype, stacked, split_sizes, split_dim, ns_steps,
            ns_coefficients, cautious_decay, keep_last_grad, transposed,
        )  # fmt: skip
        if not torch.jit.is_scripting():
            options, params = _checked(options), list(params)
            Settings([options]).check_splits(params, 0)
            self._part_of_model = bool(introspection.callers(*introspection.WRAPPERS))
            if self._part_of_model:
                check_no_global_options(options._asdict())
        if len(params) == 0 and not _allow_empty_param_list:
            raise ValueError("optimizer got an empty parameter list")
        self.options = options
        self.amsgrad, self.maximize = options.amsgrad, options.maximize
        self.foreach, self.fused = options.foreach, options.fused
        self.defaults = {
            "lr": options.lr,
            "beta1": options.betas[0],
            "beta2": options.betas[1],
            "eps": options.eps,
            "weight_decay": options.weight_decay,
            "gamma": options.gamma,
        }
        # ZeroRedundancyOptimizer adds scheduled options here, and they override the others.
        self.param_group = {"params": params}
        self.state = torch.jit.annotate(dict[Tensor, dict[str, Tensor]], {})
        self.grad_norm = torch.jit.annotate(Tensor | None, None)
        self._skipped = torch.zeros((), dtype=torch.int64, device="cpu")

    @property
    def skipped_steps(self) -> int:
        """How many steps skipped a tensor."""
        return int(self._skipped)

    def step(self, gradients: list[Tensor | None]) -> None:
        """Steps every parameter.

        Args:
            gradients: one for each parameter, in their order. None leaves that one alone.

        Example:
            >>> opt.step([torch.randn(4, 4)])
        """
        params = self.param_group["params"]
        if len(params) != len(gradients):
            raise ValueError(f"got {len(gradients)} gradients for {len(params)} parameters")
        self._step(params, gradients, None)

    def step_param(self, param: Tensor, grad: Tensor | None) -> None:
        """Steps one parameter.

        Args:
            param: it need not have been given to the constructor.
            grad: its gradient, or None to leave it alone.

        Example:
            >>> opt.step_param(weight, torch.randn(4, 4))
        """
        if self.options.max_grad_norm is not None:
            raise ValueError(
                "max_grad_norm needs all gradients at once, and step_param has one. "
                "Use step(), or ShardedMars.register_ddp(ddp, step_in_backward=False)."
            )
        self._step([param], [grad], param)

    def _step(self, params: list[Tensor], grads: list[Tensor | None], key: Tensor | None) -> None:
        with torch.no_grad():
            if torch.jit.is_scripting():
                self._step_scripted(params, grads)
            else:
                self._step_eagerly(params, grads, key)

    def _step_scripted(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        stepped: list[Tensor] = []
        present: list[Tensor] = []
        for i, grad in enumerate(grads):
            if grad is not None:
                stepped.append(params[i])
                present.append(grad)
        if len(stepped) > 0:
            norm, skipped = scripted_step(stepped, present, self.state, self._options_now())
            self._skipped = self._skipped + skipped
            self.grad_norm = norm.float()

    def _options_now(self) -> Options:
        d, o = self.defaults, self.options
        return Options(
            d["lr"], (d["beta1"], d["beta2"]), d["eps"], d["weight_decay"], d["gamma"], *o[5:13],
            self.amsgrad, self.maximize, *o[15:18], self.foreach, self.fused, *o[20:],  # type: ignore
        )  # fmt: skip

    # From here on, Python only.

    @torch.jit.unused
    def __setstate__(self, state: Any) -> None:
        """Restores a pickle. Some have the four flags only among their options."""
        flags = "amsgrad", "maximize", "foreach", "fused"
        vars(self).update(zip(flags, operator.attrgetter(*flags)(state["options"])))
        vars(self).update(state)

    @torch.jit.unused
    def _step_eagerly(
        self, params: list[Tensor], grads: list[Tensor | None], key: Tensor | None
    ) -> None:
        group = self._options_now()._asdict() | self.param_group
        if self._part_of_model:
            check_no_global_options(group)
        settings = Settings([read_options(group)])
        grads = [_with_true_strides(g, p, self._part_of_model) for g, p in zip(grads, params)]
        with _LOCK:
            plans = _PLANS.setdefault(self, {})
            chosen = [i for i, p in enumerate(params) if grads[i] is not None or p in self.state]
            if key not in plans or not plans[key].is_valid(params, chosen, self.state, settings):
                shards = [_plain_shard(params[i]) for i in chosen]
                for i, shard in zip(chosen, shards):
                    check_not_capturing(shard.param.device)
                    convert_in_place(self.state, shard, settings.buffers(shard, 0), i)
                plans[key] = StepPlan(chosen, [0] * len(chosen), shards, self.state, settings)
            if chosen:
                Step(plans[key].kernels, [grads[i] for i in chosen], settings).finish(self)

    @torch.jit.unused
    def state_dict(self) -> Any:
        """Returns the state by position, which is what ZeroRedundancyOptimizer consolidates.

        Example:
            >>> moments = opt.state_dict()["state"]
        """
        params = self.param_group["params"]
        return {
            "state": {i: self.state[p] for i, p in enumerate(params) if p in self.state},
            "param_groups": [self.param_group | {"params": list(range(len(params)))}],
        }


def _checked(options: Options) -> Options:
    return Options(**validate_new_group(options._asdict()))  # TorchScript cannot parse **


def _plain_shard(param: Tensor) -> Shard:
    if isinstance(param, DTensor):
        raise ValueError("_FunctionalMars takes plain tensors; give DTensor parameters to Mars")
    return Shard(param, param)


def _with_true_strides(grad: Tensor | None, param: Tensor, in_zero: bool) -> Tensor | None:
    """Restrides a channels_last gradient, which torch's DDP hooks pass as if it were contiguous."""
    if grad is None or grad.is_sparse or not grad.is_contiguous():
        return grad
    if not param.is_contiguous():
        strides = param.stride() if is_dense(param) else None
    else:  # ZeRO makes the weights contiguous before it builds us, but not DDP's buckets
        strides = ddp_modules.recorded_strides(param) if in_zero else None
    if strides and introspection.callers(introspection.DDP_HOOKS):
        return grad.as_strided(param.shape, strides)
    return grad
