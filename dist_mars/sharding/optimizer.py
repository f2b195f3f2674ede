"""ShardedMars: Mars with each rank holding, and stepping, a block of rows of every tensor."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import ParamsT
from torch.profiler import record_function

from dist_mars import compat
from dist_mars.mesh.agreement import together
from dist_mars.optimizer import Mars
from dist_mars.options import checked
from dist_mars.plan import Plan, Settings
from dist_mars.sharding import direct, layout, misuse
from dist_mars.sharding.collectives import Exchange
from dist_mars.sharding.ddp_hook import DdpHook, Round
from dist_mars.sharding.parcel import Parcel, RowShare
from dist_mars.share import Share

# DDP's default bucket. Under the hook, parcels follow that DDP's own bucket_cap_mb.
PARCEL_BYTES = 25 << 20


class ShardedMars(Mars, Joinable):
    """Mars with its state split evenly over `process_group`, for a model under DDP.

    Build it, step it and load it on every rank. With no process group it is Mars.
    docs/sharding.md has the three modes.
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
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        arguments = dict(locals())
        Joinable.__init__(self)
        self._join_group(process_group)
        self._on_all_ranks(lambda: self._set_up(params, arguments))

    def _join_group(self, group: dist.ProcessGroup | None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"this rank is not a member of process_group ({group!r})")
        self._given_group = group
        group = group or (dist.group.WORLD if dist.is_initialized() else None)
        self._exchange = None if group is None else Exchange(group)
        self._meshes: dict[str, DeviceMesh] = {}
        self._parcels: list[Parcel] = []
        self._parcel_bytes = PARCEL_BYTES
        self._hook: DdpHook | None = None
        self._ddps: weakref.WeakSet[DistributedDataParallel] | None = None
        self._agreeing = False
        self._consolidated: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        if self._given_group is not None:
            raise TypeError("a process group cannot be copied or pickled; use state_dict()")
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        Joinable.__init__(self)
        self._join_group(None)
        super().__setstate__(state)

    def register_ddp(
        self,
        ddp: DistributedDataParallel,
        *,
        step_in_backward: bool = True,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        """Takes over `ddp`'s gradient exchange, so that each rank receives only its rows.

        With `step_in_backward` the rows are stepped as they arrive, and step() only publishes
        the new weights. `reduce_dtype` is the type in which gradients travel.
        """
        if not isinstance(ddp, DistributedDataParallel):
            raise TypeError(f"register_ddp takes a DistributedDataParallel, not {type(ddp)}")
        if self._exchange is None:
            raise RuntimeError("build ShardedMars after init_process_group to use register_ddp")
        group = self._exchange.group

        def check() -> list[str]:
            if self._hook is not None:
                raise ValueError("register_ddp was already called on this optimizer")
            if reduce_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
                raise ValueError(f"Invalid reduce_dtype: {reduce_dtype!r}")
            misuse.check_for_hook(ddp, self._params())
            if step_in_backward:
                misuse.refuse_in_backward(self._settings(self.param_groups))
            return [f"{step_in_backward=}", f"{reduce_dtype=}", f"{ddp.bucket_bytes_cap=}"]

        misuse.check_ranks(ddp, group, same=True)
        together([group], check, list, "the arguments of register_ddp")
        self._hook = DdpHook(
            ddp, self._engine, self._exchange, self._prepare_round, step_in_backward, reduce_dtype
        )
        self._ddps = weakref.WeakSet([ddp])
        self._parcel_bytes = ddp.bucket_bytes_cap
        self._drop_plan()

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Call it on every rank; the next state_dict() on global rank `to` is then whole.

        This is ZeroRedundancyOptimizer's way, which Lightning follows by itself.
        """
        self._consolidated = self.full_state_dict(to)

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, as DTensors, unless it has just been consolidated."""
        whole, self._consolidated = self._consolidated, {}
        return super().state_dict() | ({"state": whole["state"]} if whole else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._consolidated = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        groups = len(self.param_groups)
        try:
            self._on_all_ranks(lambda: Mars.add_param_group(self, param_group))
        except ValueError:
            del self.param_groups[groups:]
            raise

    def _on_all_ranks(self, change: Callable[[], None]) -> None:
        """Makes `change`, then compares the ranks' parameters and options."""
        if self._agreeing:  # the constructor compares once, when it has all its groups
            change()
            return
        self._agreeing = True
        try:
            subject = "their parameters or options"
            together(self._process_groups(), change, lambda _: self._describe(), subject)
        finally:
            self._agreeing = False

    def _describe(self) -> list[str]:
        lines = []
        for i, group in enumerate(self.param_groups):
            options = checked(group) | {"lr": float(group["lr"])}
            lines += [f"{name}={value!r} in group {i}" for name, value in options.items()]
            names = group.get("param_names", range(len(group["params"])))
            lines += [
                f"parameter {name} of group {i} with shape {tuple(p.shape)}, {p.dtype}, "
                f"strides {p.stride()}, requires_grad={p.requires_grad}"
                for name, p in zip(names, group["params"])
            ]
        return lines

    def _check_params(self, params: Sequence[Tensor]) -> None:
        super()._check_params(params)
        if any(isinstance(param, DTensor) for param in params):
            raise ValueError("DTensor parameters are sharded already; give them to Mars")
        if self._exchange and self.param_groups[0]["differentiable"]:
            raise ValueError("differentiable=True cannot cross ranks; use Mars")

    def _process_groups(self) -> list[dist.ProcessGroup]:
        return [self._exchange.group] if self._exchange else []

    def _share_of(self, param: Tensor) -> Share:
        if self._exchange is None:
            return super()._share_of(param)
        kind = param.device.type
        if kind not in self._meshes:
            self._meshes[kind] = DeviceMesh.from_group(self._exchange.group, kind)
        return RowShare(param, self._meshes[kind])

    def _shares_of(self, params: Sequence[Tensor]) -> Sequence[Share]:
        shares: Sequence[Any] = super()._shares_of(params)
        if self._exchange is not None:
            sizes = [param.numel() * param.element_size() for param in params]
            kinds = [(direct.applies(s), s.param.dtype, s.param.device) for s in shares]
            in_place = not (self._hook and self._hook.step_in_backward)
            self._parcels = [
                Parcel([shares[row] for row in rows], rows, kinds[rows[0]][0], in_place)
                for rows in layout.parcels(sizes, kinds, self._parcel_bytes)
            ]
        return shares

    def _drop_plan(self) -> None:
        super()._drop_plan()
        self._parcels = []
        if self._exchange is not None:
            self._exchange.buffers.clear()

    def _always_planned(self, param: Tensor) -> bool:
        in_hook = self._hook is not None and param in self._hook.params
        return in_hook or (self._exchange is not None and param.requires_grad)

    def _prepare_round(self) -> tuple[Plan, Sequence[Parcel], Settings]:
        settings = self._settings(self.param_groups)
        if self._hook and self._hook.step_in_backward:
            misuse.refuse_in_backward(settings)
        return self._plan_for(settings), self._parcels, settings

    def _fetch_weights(self) -> None:
        for parcel in self._parcels:
            parcel.fetch_weights()

    def _publish_weights(self) -> None:
        self._consolidated = {}  # out of date now
        if self._exchange is not None:
            with record_function("dist_mars.gather"):
                self._exchange.gather_weights(self._parcels)

    def _update(self) -> None:
        hook = self._hook
        if hook is None or not hook.step_in_backward:
            super()._update()
        elif (finished := self._checked_round(hook)) is not None:
            self._engine.count_skip(finished.steps)
            self._publish_weights()

    def _gradients(self, plan: Plan) -> tuple[list[Tensor | None], Tensor | None]:
        if self._hook is None:
            self._check_ddp_modules()
            return super()._gradients(plan)
        finished = self._checked_round(self._hook)
        if finished is None:
            return [None] * len(plan.shares), None
        return self._hook.gradients(finished, plan)

    def _checked_round(self, hook: DdpHook) -> Round | None:
        """Ends the round of the last backward, if there was one, or raises for a misuse."""
        finished, params = hook.round, self._params()
        problem = self._find_misuse(hook, params)
        hook.end_round()
        misuse.raise_together(problem, params[0].device, self._process_groups()[0])
        return finished

    def _find_misuse(self, hook: DdpHook, params: Sequence[Tensor]) -> str | None:
        now, scaled = hook.round, hasattr(self, "found_inf")
        if now is None or now.marks is None:
            return misuse.NOT_REDUCED if any(p.grad is not None for p in params) else None
        if now.repeated:
            return misuse.SECOND_BACKWARD
        if scaled and hook.step_in_backward:
            return misuse.LOSS_SCALING
        if scaled and getattr(self, "grad_scale", None) is None:
            return misuse.UNSCALED
        if now.marks.grads_changed():
            return misuse.GRAD_CHANGED
        if any(p not in hook.params and p.requires_grad and p.grad is not None for p in params):
            return misuse.NOT_REDUCED
        if hook.step_in_backward:
            settings = self._settings(self.param_groups)
            if now.marks.inputs_changed(settings) or self._plan_for(settings) is not now.plan:
                return misuse.OPTION_CHANGED
        return None

    def _check_ddp_modules(self) -> None:
        """Without register_ddp nobody hands us the DDP module, so the first step looks for it."""
        if self._exchange is None:
            return
        if self._ddps is None:
            ours = set(self._params())
            found = [d for d in compat.live_ddp_modules() if not ours.isdisjoint(d.parameters())]
            for ddp in found:
                misuse.check_ranks(ddp, self._exchange.group, same=False)
            misuse.warn_of_unaveraged(found, ours)
            self._ddps = weakref.WeakSet(found)
        for ddp in self._ddps:
            misuse.refuse_uneven_inputs(ddp)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._hook is not None or super()._step_supports_amp_scaling

    # Joinable, only so that Join([ddp, optimizer]) is refused by name.

    def join_hook(self, **kwargs: Any) -> JoinHook:
        raise RuntimeError(misuse.UNEVEN_INPUTS)

    @property
    def join_device(self) -> torch.device:
        return self._params()[0].device

    @property
    def join_process_group(self) -> Any:
        return self._exchange and self._exchange.group
