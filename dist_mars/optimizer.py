"""Mars: the torch.optim.Optimizer. Groups, state dicts, loss scaling and DTensor parameters."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, ParamsT

from dist_mars import compat, exact, loading
from dist_mars.batch import SPARSE, Batch
from dist_mars.functional import _FunctionalMars
from dist_mars.kernels import select
from dist_mars.kernels.upload import capturing
from dist_mars.mesh.agreement import together
from dist_mars.mesh.peers import peers_of
from dist_mars.mesh.share import MeshShare
from dist_mars.options import FORMAT_VERSION, checked, read_options, refuse_for_part_of_model
from dist_mars.peers import ALONE
from dist_mars.plan import Member, Plan, Settings
from dist_mars.share import Share
from dist_mars.step import Step

Closure = Callable[[], Any]

# These concern a step as a whole, so all groups must agree on them.
WHOLE_STEP_OPTIONS = ("max_grad_norm", "exact", "differentiable")


class Mars(Optimizer):
    """MARS (arXiv 2411.10438), for one process, DDP, ZeroRedundancyOptimizer or FSDP2.

    The positional arguments are those of timm.optim.Mars. docs/optimizer.md has the rule and
    every option.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: Sequence[float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        gamma: float = 0.025,
        mars_type: str = "adamw",
        optimize_1d: bool = False,
        lr_1d_factor: float = 1.0,
        betas_1d: Sequence[float] | None = None,
        caution: bool = False,
        *,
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
        capturable: bool = False,
        differentiable: bool = False,
        state_dtype: torch.dtype | None = None,
        exact: bool = False,
    ) -> None:
        self._set_up(params, locals())

    def _set_up(self, params: ParamsT, arguments: dict[str, Any]) -> None:
        defaults = checked(arguments)
        # As in timm, the 1-D betas do not follow a group's or a scheduler's betas.
        defaults["betas_1d"] = defaults["betas_1d"] or defaults["betas"]
        self._start_engine()
        self._part_of_model = compat.given_part_of_model()
        super().__init__(params, defaults)

    def _start_engine(self) -> None:
        self._engine = _FunctionalMars([], _allow_empty_param_list=True)
        self._plan: Plan | None = None
        self._peers = ALONE
        self._fsdp_modules: weakref.WeakSet | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_part_of_model": self._part_of_model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_engine()

    @property
    def grad_norm(self) -> Tensor | None:
        """The last global gradient norm before clipping, if `max_grad_norm` is set."""
        return self._engine.grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many steps skipped a tensor since this object was made. Waits for a GPU."""
        return self._engine.skipped_steps

    @property
    def kernel(self) -> str:
        """The kernel that steps the parameters; several are joined by "+"."""
        with torch.no_grad():
            names = {
                select.choose(self._share_of(param).weight, o.foreach, o.fused).name
                for o, group in zip(self._settings(self.param_groups).groups, self.param_groups)
                for param in group["params"]
            }
        return "+".join(sorted(names))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks GradScaler to leave unscaling to us: where it cannot do it, and, as in torch, fused.

        Not always, because Lightning refuses to clip for an optimizer that says yes.
        """
        fused = any(group["fused"] for group in self.param_groups)
        return fused or any(param.dtype == torch.float16 for param in self._params())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            group.update(checked({"format_version": FORMAT_VERSION} | group))
            self._settings([self.param_groups[0], group])
            self._check_params(group["params"])
        except ValueError:
            self.param_groups.pop()
            raise

    def _check_params(self, params: Sequence[Tensor]) -> None:
        if len(set(map(id, params))) != len(params):
            raise ValueError("a parameter appears twice in one group; list a tied one once")
        if any(map(compat.is_flattened_by_fsdp1, params)):
            raise ValueError(
                "FullyShardedDataParallel (FSDP1) flattens parameters, which would silently turn "
                "MARS into AdamW. Use FSDP2: torch.distributed.fsdp.fully_shard."
            )

    @compat.not_compiled
    def step(self, closure: Closure | None = None) -> Any:
        """Takes one step, and returns what `closure` returns."""
        if self._is_checkpoint_probe():
            self._create_state()
            return None
        with torch.set_grad_enabled(self.param_groups[0]["differentiable"]):
            if self.param_groups[0]["exact"]:
                return self._step_exact(closure)
            loss = None if closure is None else self._evaluate(closure)
            self._update()
            return loss

    def _is_checkpoint_probe(self) -> bool:
        """torch.distributed.checkpoint steps once with a rate of 0, only to see the state."""
        lr = self.param_groups[0]["lr"]
        return (isinstance(lr, Tensor) or lr == 0) and compat.in_checkpoint_probe()

    def _evaluate(self, closure: Closure) -> Any:
        with torch.enable_grad():
            return closure()

    def _update(self) -> None:
        settings = self._settings(self.param_groups)
        plan = self._plan_for(settings)
        if plan.slots:
            step = self._new_step(plan, plan.batch, settings)
            self._fetch_weights()
            self._engine.run(step)
            if step.overflow is not None and step.skipping is not None:
                compat.report_overflow(self, step.skipping)
            self._publish_weights()

    def _step_exact(self, closure: Closure | None) -> Any:
        if closure is None:
            raise ValueError(
                "exact=True needs step(closure), with a closure that runs forward and backward: "
                "it evaluates the batch at the previous weights too"
            )
        plan = self._create_state()
        if not plan.slots:
            return self._evaluate(closure)
        self._fetch_weights()
        if self._fsdp_modules is None:
            spread = any(isinstance(share.param, DTensor) for share in plan.shares)
            self._fsdp_modules = weakref.WeakSet(compat.live_fsdp2_modules() if spread else ())
        with exact.at_previous_weights(plan, self._publish_weights, self._fsdp_modules):
            self.zero_grad()
            self._evaluate(closure)
        settings = self._settings(self.param_groups)
        plan = self._plan_for(settings)
        earlier = self._new_step(plan, plan.batch, settings)
        batch = exact.with_last_grads(self._engine, earlier)
        del earlier
        self.zero_grad()
        loss = self._evaluate(closure)
        step = self._new_step(plan, batch, self._settings(self.param_groups))
        self._fetch_weights()
        exact.run_exact(self._engine, step)
        self._publish_weights()
        return loss

    def _new_step(self, plan: Plan, batch: Batch, settings: Settings) -> Step:
        if capturing(batch.device) and not all(g["capturable"] for g in self.param_groups):
            raise RuntimeError("capturing step() in a CUDA graph needs capturable=True")
        grads, used = self._gradients(plan)
        # GradScaler sets these two for the length of its step.
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        limit = settings.groups[0].max_grad_norm
        return Step(batch, grads, settings.rules, self._peers, limit, used, *scaling)

    def _gradients(self, plan: Plan) -> tuple[list[Tensor | None], Tensor | None]:
        """This rank's share of each gradient, and `Step.used`."""
        grads = [share.param.grad for share in plan.shares]
        if self._peers is not ALONE:
            for i, (share, grad) in enumerate(zip(plan.shares, grads)):
                if grad is not None and isinstance(share, MeshShare):
                    if grad.layout is not torch.strided:
                        raise RuntimeError(SPARSE)
                    grads[i] = share.gradient(grad)
        return grads, None

    def _fetch_weights(self) -> None:
        """Brings the shares' weights up to date, if they are not the model's own."""

    def _publish_weights(self) -> None:
        """Gives the model the shares' weights, if they are not its own."""

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _settings(self, groups: Sequence[dict[str, Any]]) -> Settings:
        for name in WHOLE_STEP_OPTIONS:
            values = {group[name] for group in groups}
            if len(values) > 1:
                raise ValueError(f"{name} must be the same in every group, but it is {values}")
        if self._part_of_model:
            refuse_for_part_of_model(groups[0])
        options = [read_options(group) for group in groups]
        if groups[0]["differentiable"]:
            options = [o._replace(foreach=False) for o in options]
        return Settings(options, groups[0]["exact"])

    def _share_of(self, param: Tensor) -> Share:
        if not isinstance(param, DTensor):
            return Share(param, param)
        if self.param_groups[0]["differentiable"]:
            raise ValueError("differentiable=True needs plain parameters, not DTensors")
        return MeshShare.of(param)

    def _shares_of(self, params: Sequence[Tensor]) -> Sequence[Share]:
        return [self._share_of(param) for param in params]

    def _always_planned(self, param: Tensor) -> bool:
        """All ranks must hold the same table, whichever gradients each one has."""
        return isinstance(param, DTensor) and param.requires_grad

    def _plan_for(self, settings: Settings, all_trainable: bool = False) -> Plan:
        params = self._params()

        def wanted(i: int) -> bool:
            param = params[i]
            trainable = all_trainable and param.requires_grad
            return trainable or param.grad is not None or self._always_planned(param)

        # A plan made without autograd holds detached tensors.
        plan = None if torch.is_grad_enabled() else self._plan
        if plan and plan.fits(params, self.state, settings, wanted):
            return plan
        self._check_params(params)
        del plan
        self._drop_plan()  # frees the old buffers before new ones are made
        groups = [i for i, group in enumerate(self.param_groups) for _ in group["params"]]
        chosen = [i for i, param in enumerate(params) if wanted(i) or self.state.get(param)]
        shares = self._shares_of([params[i] for i in chosen])
        members = [Member(i, groups[i], share) for i, share in zip(chosen, shares)]
        self._plan = Plan(params, members, self.state, settings)
        self._plan.when_stale(self._on_stale)
        self._peers = peers_of(shares)
        return self._plan

    def _on_stale(self, plan: Plan) -> None:
        if plan is self._plan:
            self._drop_plan()

    def _drop_plan(self) -> None:
        self._plan, self._peers = None, ALONE

    def _create_state(self) -> Plan:
        with torch.inference_mode(False), torch.no_grad():
            return self._plan_for(self._settings(self.param_groups), all_trainable=True)

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with an entry for every trainable parameter, stepped yet or not."""
        self._create_state()
        for param in set(self.state) - set(self._params()):
            if isinstance(param, Tensor):  # replaced in its group, as accelerate does for FSDP2
                del self.state[param]
        stored = super().state_dict()
        for key, entry in stored.get("state", {}).items():
            remainder = entry.get("remainder") if isinstance(entry, dict) else None
            if isinstance(remainder, DTensor) and remainder.dtype == torch.int16:
                # Neither NCCL nor gloo can gather int16.
                stored["state"][key] = entry | {"remainder": remainder.int()}
        return stored

    def full_state_dict(self, to: int | None = None) -> dict[str, Any]:
        """A state dict of whole CPU tensors, gathered one at a time. Call it on every rank.

        With `to`, only that global rank keeps the tensors, and the others get an empty dict.
        """
        keep = to is None or not dist.is_initialized() or dist.get_rank() == to

        def whole(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: whole(item) for key, item in value.items()}
            if isinstance(value, DTensor):
                value = value.to(value.device_mesh.device_type).full_tensor()  # type: ignore
            if isinstance(value, Tensor):
                return value.detach().to("cpu", copy=True) if keep else None
            return value

        stored = whole(Mars.state_dict(self))  # never one rank's consolidated copy
        return stored if keep else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes our state dicts, timm's and ZeRO's. On an error, on any rank, nothing changes."""
        stored = state_dict.copy()
        before, after = compat.load_hooks(self)
        for hook in before:
            stored = hook(self, stored) or stored

        def read() -> tuple[list[dict[str, Any]], dict[Any, Any]]:
            groups = loading.merged_groups(self.param_groups, stored)
            settings = self._settings(groups)
            return groups, loading.loaded_state(
                groups, stored, settings, self._share_of, self.state
            )

        with torch.inference_mode(False), torch.no_grad():
            groups, state = together(
                self._process_groups(), read, lambda new: loading.describe_state(*new), "the state"
            )
        self._drop_plan()
        self.state = defaultdict(dict, state)
        for live, group in zip(self.param_groups, groups):
            if isinstance(live["lr"], Tensor) and not live["lr"].requires_grad:
                group["lr"] = live["lr"].fill_(float(group["lr"]))  # a CUDA graph may read it
            live.update(group)
        for hook in after:
            hook(self)

    def _process_groups(self) -> list[dist.ProcessGroup]:
        """Those that the state is spread over."""
        meshes = [param.device_mesh for param in self._params() if isinstance(param, DTensor)]
        return list({group: None for mesh in meshes for group in mesh.get_all_groups()})
