"""ShardedMars: Mars with each rank holding, and stepping, a shard of every tensor."""

import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import ParamsT

from dist_mars.comm.agreement import check_ranks_agree
from dist_mars.comm.nodes import find_nodes
from dist_mars.compat import ddp as ddp_compat
from dist_mars.compat import introspection
from dist_mars.docstrings import documented
from dist_mars.mesh.sharding import Sharding
from dist_mars.optimizer import Mars
from dist_mars.optimizer_state import OptimizerState
from dist_mars.options import LATER_OPTIONS, as_floats, checked, with_options
from dist_mars.sharding.ddp import checks
from dist_mars.sharding.ddp.hook import DdpHook, hook_of
from dist_mars.sharding.ddp.hook_sharding import HookSharding
from dist_mars.sharding.ddp.options import HookOptions
from dist_mars.sharding.ddp.sharding import DdpSharding
from dist_mars.sharding.ddp.stepping_reducer import refuse_in_backward
from dist_mars.sharding.ddp.topology import check_shard_size

DIFFERENCE = "their parameters or options"


@documented
class ShardedMars(Mars):
    """Mars with its state split evenly over the ranks, for a model under DDP.

    Build it, step it and load it on every rank. Until there is a process group it is Mars.

    Args:
        params: parameters, named parameters or groups, the same on every rank.
        process_group (default None): DDP's, if that is not the default group.
        {options}

    Example:
        >>> opt = ShardedMars.for_model(ddp, lr=0.016)
        >>> opt.register_ddp(ddp, compress=True)
    """

    _given_group: dist.ProcessGroup | None = None
    _hook: DdpHook | None = None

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
        self._given_group, params = process_group, _listed(params)
        group = process_group or dist.group.WORLD
        with check_ranks_agree([group] if group else [], DIFFERENCE, params) as lines:
            Mars.__init__(self, params, *args, **options)
            self._state.sharding = DdpSharding(group) if group else _AwaitingGroup(self._state)
            self._state.check(self._state.params())
            if group and group.size() > 1 and self._state.wrapper == introspection.ZERO:
                raise ValueError(
                    "ZeroRedundancyOptimizer gives each rank different tensors, which ShardedMars "
                    "would splice together. Use ShardedMars by itself, or give ZeRO Mars."
                )
            lines += _describe(self.param_groups)

    def __getstate__(self) -> dict[str, Any]:
        if self._given_group is not None:
            raise TypeError("a process group cannot be copied or pickled; use state_dict()")
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        world = dist.group.WORLD
        self._state.sharding = DdpSharding(world) if world else _AwaitingGroup(self._state)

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
        shard_size: int | None = None,
    ) -> None:
        """Takes over DDP's gradient exchange, so that each rank receives only its shard.

        Call it on every rank. After a synced backward, `.grad` stands for the mean gradient.

        Args:
            ddp: the DistributedDataParallel around this optimizer's parameters.
            {flags}

        Example:
            >>> ShardedMars(ddp.parameters()).register_ddp(ddp, compress=True)
        """
        if not isinstance(ddp, DistributedDataParallel):
            raise TypeError(f"register_ddp takes a DistributedDataParallel, not {type(ddp)}")
        state, params = self._state, self._state.params()
        if isinstance(state.sharding, _AwaitingGroup):
            state.sharding.before("step")
        if not isinstance(state.sharding, DdpSharding):
            raise RuntimeError("build ShardedMars after init_process_group to use register_ddp")
        group = state.sharding.group
        checks.check_ranks(ddp, group, same=True)
        nodes = find_nodes(group, params)
        with check_ranks_agree([group], "the arguments of register_ddp", params) as lines:
            if (hook := hook_of(ddp)) and hook.serves(self):
                raise ValueError(
                    "register_ddp was already called on this optimizer with this DDP; "
                    "to change its arguments, call unregister_ddp() first"
                )
            flags = HookOptions(
                step_in_backward, reduce_dtype, shard_grads, overlap_gather, compress, shard_size
            )
            check_shard_size(shard_size or group.size(), nodes, compress)
            checks.check_for_hook(ddp, params)
            if overlap_gather:
                checks.refuse_torchscript(ddp)
            if step_in_backward:
                refuse_in_backward(state.settings())
            names = {param: name for name, param in ddp.module.named_parameters()}
            lines += [f"{key}={value}" for key, value in vars(flags).items()]
            lines += [f"{names.get(p)} as parameter {i}" for i, p in enumerate(params)]
            lines.append(f"buckets of {ddp_compat.bucket_bytes(ddp) or 'default'} bytes")
        hook = hook_of(ddp) or DdpHook(ddp)
        self.unregister_ddp()  # from an earlier DDP
        hook.release()  # from an earlier optimizer
        hook.serve(state, HookSharding(group, ddp, flags, nodes, state))
        self._hook = hook

    def unregister_ddp(self) -> None:
        """Gives the gradients back to DDP, for any optimizer. Call it on every rank.

        Example:
            >>> opt.unregister_ddp()
        """
        if self._hook and self._hook.serves(self):
            self._state.check_last_step()
            self._hook.release()

    def gather_grads(self) -> None:
        """Makes each `.grad` the whole mean, which step() then reads. Call it on every rank.

        They become plain tensors. With step_in_backward they can be read, but not changed.

        Example:
            >>> ddp(batch).mean().backward()
            >>> opt.gather_grads()
            >>> largest = max(p.grad.max() for p in ddp.parameters())
        """
        if isinstance(sharding := self._state.sharding, HookSharding):
            sharding.wait_for_params()
            sharding.reducer.grads.gather()

    def wait_for_weights(self) -> None:
        """Waits for overlap_gather. Call it before code reads a weight behind torch's back.

        Example:
            >>> opt.step()
            >>> opt.wait_for_weights()  # before you replay a CUDA graph, say
        """
        if isinstance(self._state.sharding, HookSharding):
            self._state.sharding.wait_for_params()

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
        self._state.consolidated = self.full_state_dict(to).get("state", {})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(self._state.sharding, DdpSharding):  # also while the constructor runs
            return super().add_param_group(param_group)
        state, count = self._state, len(self.param_groups)
        try:
            with check_ranks_agree(state.process_groups(), DIFFERENCE, state.params()) as lines:
                super().add_param_group(param_group)
                lines += _describe(self.param_groups, count)
        except ValueError:
            del self.param_groups[count:]
            raise

    def join_hook(self, **kwargs: Any) -> None:
        """Refuses Join([ddp, optimizer]), which calls this first."""
        raise RuntimeError(checks.UNEVEN_INPUTS)


class _AwaitingGroup(Sharding):
    """Stands in until a step finds a default process group, and then shards over that."""

    def __init__(self, owner: OptimizerState) -> None:
        super().__init__()
        self._owner = weakref.proxy(owner)  # it holds us

    def before(self, method: str) -> None:
        if method != "step" or dist.group.WORLD is None:
            return
        owner, sharding = self._owner, DdpSharding(dist.group.WORLD)
        groups, params = owner.groups, owner.params()
        try:
            if owner.grad_norm is not None:
                raise ValueError("it has stepped by itself")
            sharding.check(params, groups[0]["differentiable"])
        except ValueError as reason:
            warnings.warn(
                f"a ShardedMars built before init_process_group stays unsharded: {reason}",
                stacklevel=2,
            )
            return owner.set_sharding(Sharding())
        with check_ranks_agree([sharding.group], DIFFERENCE, params) as lines:
            lines += _describe(groups)
        owner.set_sharding(sharding)


def _describe(groups: list[dict[str, Any]], start: int = 0) -> list[str]:
    """Lists what must be the same on all ranks, in the groups from `start` on."""
    lines = []
    for i, group in enumerate(groups[start:], start):
        options = as_floats(LATER_OPTIONS | checked(group))
        lines += [f"{name}={value!r} in group {i}" for name, value in options.items()]
        names = group.get("param_names", range(len(group["params"])))
        lines += [
            f"parameter {name} of group {i} with shape {tuple(p.shape)}, {p.dtype}, "
            f"strides {p.stride()}, requires_grad={p.requires_grad}"
            for name, p in zip(names, group["params"])
        ]
    return lines


def _listed(params: Any) -> Any:
    """Turns generators into lists, so that the tensors can be looked at twice."""
    if isinstance(params, (Tensor, set)) or not isinstance(params, Iterable):
        return params  # Optimizer.__init__ raises its own error for these
    params = list(params)
    for group in params:
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return params
