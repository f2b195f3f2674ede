"""ShardedMars: Mars with each rank holding, and stepping, a shard of every tensor."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import ParamsT

from dist_mars.comm.agreement import together
from dist_mars.compat import introspection, private
from dist_mars.docstrings import documented
from dist_mars.engine.plan import Cache
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Scaling, Step
from dist_mars.optimizer import Mars
from dist_mars.options import LATER_OPTIONS, as_floats, checked, with_options
from dist_mars.sharding import checks
from dist_mars.sharding.hook import DdpHook, hook_of
from dist_mars.sharding.reducer import Reducer
from dist_mars.sharding.replicas import Replicas
from dist_mars.sharding.roster import Mode, ShardedRoster
from dist_mars.sharding.stepping_reducer import refuse_in_backward

DIFFERENCE = "their parameters or options"


@documented
class ShardedMars(Mars, Joinable):
    """Mars with its state split evenly over the ranks, for a model under DDP.

    Build it, step it and load it on every rank. Until there is a process group it is Mars.

    Args:
        params: parameters, named parameters or groups, the same on every rank.
        process_group (default None): DDP's, if that is not the default group.
        {options}

    Example:
        >>> opt = ShardedMars.for_model(ddp, lr=0.016)
        >>> opt.register_ddp(ddp, overlap_gather=True, compress=True)
    """

    _given_group: dist.ProcessGroup | None = None
    _agreeing = False

    @with_options
    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ValueError(f"this rank is not a member of process_group ({process_group!r})")
        if introspection.in_zero() and dist.get_world_size(process_group) > 1:
            raise ValueError(
                "ZeroRedundancyOptimizer gives each rank different tensors, which ShardedMars "
                "would splice together. Use ShardedMars by itself, or give ZeRO Mars."
            )
        self._given_group, params = process_group, _listed(params)
        self._start([], {}, False)  # a bad option must reach the other ranks
        self._on_all_ranks(lambda: Mars.__init__(self, params, *args, **options), params)

    def _start(self, groups: list[dict[str, Any]], state: Any, part_of_model: bool) -> None:
        super()._start(groups, state, part_of_model)
        Joinable.__init__(self)
        if group := self._given_group or dist.group.WORLD:
            self._roster = ShardedRoster(groups, state, part_of_model, group)
        self._awaits_group = group is None
        self._hook: DdpHook | None = None
        self._replicas = Replicas()
        self._consolidated: dict[Any, Any] = {}

    def _shard_late(self) -> None:
        """If the process group has come after the constructor."""
        if not self._awaits_group or dist.group.WORLD is None:
            return
        early, params = self._roster, self._roster.params()
        sharded = ShardedRoster(early.groups, early.state, early.part_of_model, dist.group.WORLD)
        try:
            if early.grad_norm is not None:
                raise ValueError("it has stepped by itself")
            sharded.check(params)
        except ValueError as reason:
            warnings.warn(
                f"a ShardedMars built before init_process_group stays unsharded: {reason}",
                stacklevel=2,
            )
        else:
            together(sharded.process_groups(), self._describe, list, DIFFERENCE, params)
            self._roster = sharded
        self._awaits_group = False

    def __getstate__(self) -> dict[str, Any]:
        if self._given_group is not None:
            raise TypeError("a process group cannot be copied or pickled; use state_dict()")
        return super().__getstate__()

    @property
    def _reducer(self) -> Reducer | None:
        """None also once another optimizer has taken the hook."""
        return self._hook.reducer if self._hook and self._hook.serves(self) else None

    def _enter(self, method: str) -> None:
        if method == "step":
            self._shard_late()
        if method not in ("zero_grad", "state_dict", "unregister_ddp"):
            self._consolidated = {}
        if method != "zero_grad":
            self.wait_for_weights()
        if self._reducer is not None:
            self._reducer.enter(method)
        if method == "state_dict" and isinstance(self._roster, ShardedRoster):
            self._roster.state_is_lent = True

    def _next_step(self, cache: Cache, settings: Settings, scaling: Scaling) -> Step:
        if self._reducer is not None:
            return self._reducer.next_step(cache, settings, scaling)
        if isinstance(roster := self._roster, ShardedRoster):
            checks.meet(cache.params[0].device, roster.process_group, roster.saves.problem())
            self._replicas.check(cache.params, roster.process_group)
        return super()._next_step(cache, settings, scaling)

    @documented
    def register_ddp(
        self,
        ddp: DistributedDataParallel,
        *,
        step_in_backward: bool = False,
        reduce_dtype: torch.dtype | None = None,
        shard_grads: bool = True,
        overlap_gather: bool = False,
        compress: bool = False,
    ) -> None:
        """Takes over DDP's gradient exchange, so that each rank receives only its shard.

        Call it on every rank. After a synced backward, `.grad` stands for the mean gradient.

        Args:
            ddp: the DistributedDataParallel around this optimizer's parameters.
            {flags}

        Example:
            >>> ShardedMars(ddp.parameters()).register_ddp(ddp, overlap_gather=True)
        """
        if not isinstance(ddp, DistributedDataParallel):
            raise TypeError(f"register_ddp takes a DistributedDataParallel, not {type(ddp)}")
        self._shard_late()
        if not isinstance(roster := self._roster, ShardedRoster):
            raise RuntimeError("build ShardedMars after init_process_group to use register_ddp")
        mode = Mode(step_in_backward, reduce_dtype, shard_grads, overlap_gather, compress)
        params = roster.params()

        def check() -> list[str]:
            if (hook := hook_of(ddp)) and hook.serves(self):
                raise ValueError(
                    "register_ddp was already called on this optimizer with this DDP; "
                    "to change its arguments, call unregister_ddp() first"
                )
            if reduce_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
                raise ValueError(f"Invalid reduce_dtype: {reduce_dtype!r}")
            for name, flag in vars(mode).items():
                if name != "reduce_dtype" and flag not in (True, False, None):
                    raise ValueError(f"Invalid {name} value: {flag!r} (must be True or False)")
            if compress and reduce_dtype is not None:
                raise ValueError("compress=True sends gradients in 8 bits; leave out reduce_dtype")
            checks.check_for_hook(ddp, params)
            if overlap_gather:
                checks.refuse_torchscript(ddp)
            if step_in_backward:
                refuse_in_backward(roster.settings(roster.groups))
            names = {param: name for name, param in ddp.module.named_parameters()}
            lines = [f"{key}={value}" for key, value in vars(mode).items()]
            lines += [f"{names.get(p)} as parameter {i}" for i, p in enumerate(params)]
            return [*lines, f"buckets of {private.ddp_bucket_bytes(ddp) or 'default'} bytes"]

        checks.check_ranks(ddp, roster.process_group, same=True)
        together(roster.process_groups(), check, list, "the arguments of register_ddp", params)
        hook = hook_of(ddp) or DdpHook(ddp)
        self.unregister_ddp()  # from an earlier DDP
        hook.serve(roster, mode)
        self._hook = hook

    def unregister_ddp(self) -> None:
        """Gives the gradients back to DDP, for any optimizer. Call it on every rank.

        Example:
            >>> opt.unregister_ddp()
        """
        if self._hook and self._hook.serves(self):
            self._hook.release()

    def gather_grads(self) -> None:
        """Makes each `.grad` the whole mean, which step() then reads. Call it on every rank.

        They become plain tensors. With step_in_backward they can be read, but not changed.

        Example:
            >>> ddp(batch).mean().backward()
            >>> opt.gather_grads()
            >>> largest = max(p.grad.max() for p in ddp.parameters())
        """
        if self._reducer is not None:
            self._reducer.grads.gather()

    def wait_for_weights(self) -> None:
        """With overlap_gather, call it before reading a weight through an alias taken earlier.

        Example:
            >>> weights = ddp.state_dict()
            >>> opt.step()
            >>> opt.wait_for_weights()  # `weights` is now up to date
        """
        if isinstance(self._roster, ShardedRoster):
            self._roster.wait_for_weights()

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Makes state_dict() whole on one rank, until the next step. Call it on every rank.

        This is ZeroRedundancyOptimizer's way, which Lightning follows by itself.

        Args:
            to (default 0): that global rank.

        Example:
            >>> opt.consolidate_state_dict()
            >>> if rank == 0:
            ...     torch.save(opt.state_dict(), "optimizer.pt")
        """
        self._consolidated = self.full_state_dict(to).get("state", {})

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, as DTensors, unless it has been consolidated since the last step.

        Example:
            >>> torch.distributed.checkpoint.save(opt.state_dict(), checkpoint_id="checkpoint")
        """
        stored = super().state_dict()
        # torch.distributed.checkpoint needs the same form on every rank.
        if self._consolidated and not introspection.in_transfer():
            stored["state"] = {key: copy(entry) for key, entry in self._consolidated.items()}
        return stored

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        known = len(self.param_groups)
        try:
            first = [group["params"] for group in self.param_groups[:1]]
            self._on_all_ranks(lambda: Mars.add_param_group(self, param_group), first, known)
        except ValueError:
            del self.param_groups[known:]
            raise

    def _on_all_ranks(self, change: Callable[[], None], params: Any, start: int = 0) -> None:
        """Makes `change`, then compares the ranks' groups from `start` on."""
        if self._agreeing:  # the constructor compares once, when it has all its groups
            change()
            return
        self._agreeing = True
        try:
            groups = self._roster.process_groups()
            together(groups, change, lambda _: self._describe(start), DIFFERENCE, params)
        finally:
            self._agreeing = False

    def _describe(self, start: int = 0) -> list[str]:
        lines = []
        for i, group in enumerate(self.param_groups[start:], start):
            options = as_floats(LATER_OPTIONS | checked(group))
            lines += [f"{name}={value!r} in group {i}" for name, value in options.items()]
            names = group.get("param_names", range(len(group["params"])))
            lines += [
                f"parameter {name} of group {i} with shape {tuple(p.shape)}, {p.dtype}, "
                f"strides {p.stride()}, requires_grad={p.requires_grad}"
                for name, p in zip(names, group["params"])
            ]
        return lines

    # Joinable, only so that Join([ddp, optimizer]) is refused by name.

    def join_hook(self, **kwargs: Any) -> JoinHook:
        raise RuntimeError(checks.UNEVEN_INPUTS)

    @property
    def join_device(self) -> torch.device:
        return self._roster.params()[0].device

    @property
    def join_process_group(self) -> Any:
        return next(iter(self._roster.process_groups()), None)


def _listed(params: Any) -> Any:
    """With lists for generators, so that the tensors can be looked at twice."""
    if isinstance(params, (Tensor, set)) or not isinstance(params, Iterable):
        return params  # torch has the words for these
    params = list(params)
    for group in params:
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return params
