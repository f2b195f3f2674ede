"""DDP's comm hook, which hands the gradients in DDP's buckets to an optimizer's reducer.

Only shard_grads=False writes to those buckets. Ours do not depend on them, so DDP may rebuild them.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from dist_mars.compat import ddp as ddp_compat
from dist_mars.compat import private
from dist_mars.kernels.dispatch import SPARSE
from dist_mars.mesh import ddp_modules
from dist_mars.optimizer_state import OptimizerState
from dist_mars.primitives.strides import as_real, is_dense
from dist_mars.sharding.ddp import checks
from dist_mars.sharding.ddp.hook_sharding import HookSharding
from dist_mars.sharding.ddp.sharding import DdpSharding
from dist_mars.sharding.ddp.training_state import TrainingState
from dist_mars.state_dict.write import move_to_fresh_memory

NOT_AVERAGED = (
    "this {} would step on gradients that are not averaged: DDP's hook sends them to another "
    "optimizer, which called register_ddp. Call unregister_ddp() on that one, or let a new "
    "ShardedMars take over with register_ddp."
)

# Weak both ways. A DDP holds its hook, and the hook holds the state that it serves.
_HOOKS: weakref.WeakKeyDictionary[DistributedDataParallel, Callable[[], "DdpHook | None"]]
_HOOKS = weakref.WeakKeyDictionary()


def hook_of(ddp: DistributedDataParallel) -> "DdpHook | None":
    return _HOOKS[ddp]() if ddp in _HOOKS else None


class _DdpBucket(NamedTuple):
    buffer: Tensor
    grads: dict[int, Tensor]
    done: torch.futures.Future


class DdpHook:
    """Passes a DDP's gradients to one optimizer, or all-reduces them while it serves none."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.owner: Any = None  # the OptimizerState that it serves, which has a HookSharding
        self.last_active = ddp_modules.now()
        self._ddp: Any = weakref.proxy(ddp)  # it holds us
        self._cached: dict[int, _DdpBucket] = {}  # by the buffer's id
        self._seen: dict[int, _DdpBucket] = {}  # in this backward
        ddp_compat.register_hook(ddp, self, DdpHook.on_bucket)  # raises if it has someone else's
        _HOOKS[ddp] = weakref.ref(self)

    def serve(self, owner: OptimizerState, sharding: HookSharding) -> None:
        """Sends DDP's gradients to this optimizer from now on."""
        owner.set_sharding(sharding)
        self.owner = owner
        # Another optimizer's step() would find only this rank's shard of the mean in `.grad`.
        check = functools.partial(_check_step, weakref.ref(self))
        self._step_hook = register_optimizer_step_pre_hook(check)

    def release(self) -> None:
        """Returns DDP to a plain all-reduce, and the optimizer to a DdpSharding. A collective."""
        if self.owner is not None:
            sharding = self.owner.sharding
            sharding.before("unregister_ddp")
            shards = [sharding.shard_of(p, False) for p in sharding.reducer.params]
            earlier = sharding.summary(shards) if sharding.traffic.last else None
            sharding.close()
            self.owner.set_sharding(DdpSharding(sharding.group, earlier))
            self._step_hook.remove()
        self.owner, self.last_active = None, ddp_modules.now()
        self._cached, self._seen = {}, {}

    def serves(self, optimizer: Any) -> bool:
        """Returns whether `optimizer` is the one, or a wrapper that has its very groups."""
        groups = getattr(optimizer, "param_groups", None)
        return self.owner is not None and groups is self.owner.groups

    def on_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Hands the gradients in one of DDP's buckets to the reducer. Returns a done future."""
        if self.owner is None:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            return allreduce_hook(self._ddp.process_group, bucket)
        sharding, buffer = self.owner.sharding, bucket.buffer()
        if (cached := self._cached.get(id(buffer))) is None:
            # DDP keeps a place for a parameter that was frozen after it was built.
            grads = {k: grad for k, grad in _gradients_in(bucket).items() if k in sharding.hooked}
            cached = _DdpBucket(buffer, grads, torch.futures.Future())
            cached.done.set_result(buffer)  # the last bucket's hook waits for all collectives
        self._seen[id(buffer)] = cached
        if not cached.grads or sharding.reducer.iteration.state is TrainingState.INVALID:
            return cached.done
        # Not index() or is_last(): in static_graph's first iteration every bucket has index 0.
        if sharding.reducer.is_new_backward(cached.grads):
            self._start(sharding)
        if sharding.reducer.receive(cached.grads):
            ddp_compat.after_backward(self._finish)
        return cached.done

    @torch.no_grad()  # backward(create_graph=True) leaves autograd on
    def _start(self, sharding: HookSharding) -> None:
        """Begins a synced backward: waits for the weights, and starts the reducer on a plan."""
        checks.refuse_uneven_inputs(self._ddp)
        checks.refuse_manual_finalization(self._ddp)
        sharding.reducer.abandon()
        sharding.wait_for_params()
        if sharding.options.step_in_backward and self.owner.is_aliased:
            self.owner.is_aliased = False
            move_to_fresh_memory(self.owner.entries)
        plan, settings = self.owner.prepare()
        sharding.reducer.start(sharding.buckets, plan, settings)

    def _finish(self) -> None:
        """Ends a backward, once DDP has written this rank's own gradients to `.grad`."""
        reducer, is_final = self.owner.sharding.reducer, ddp_compat.buckets_are_final(self._ddp)
        self.last_active, self._cached, self._seen = ddp_modules.now(), self._seen, {}
        if not is_final or ddp_compat.frees_buckets(self._ddp):
            self._cached.clear()  # holding the old buffers would double their memory
            reducer.release_ddp_views()
        # DDP would rebuild its buckets in the next forward pass, and cannot read a MeanGrad.
        rebuild = None if is_final else functools.partial(ddp_compat.rebuild_buckets, self._ddp)
        reducer.finish(rebuild)


def _gradients_in(bucket: dist.GradBucket) -> dict[int, Tensor]:
    """Returns the gradients by parameter id. bucket.gradients() would ignore their strides."""
    buffer, grads, start = bucket.buffer(), {}, 0
    if buffer.layout is not torch.strided:
        raise RuntimeError(SPARSE)
    buffer = as_real(buffer).flatten()
    for param in bucket.parameters():
        flat = buffer[start : start + as_real(param).numel()]
        start += flat.numel()
        if param.is_complex():
            flat = torch.view_as_complex(flat.view(-1, 2))
        dense = is_dense(param)
        grads[id(param)] = (
            flat.as_strided(param.shape, param.stride()) if dense else flat.view_as(param)
        )
    return grads


@private.not_compiled
def _check_step(ref: Callable[[], DdpHook | None], optimizer: Optimizer, *_: Any) -> None:
    """Raises if `optimizer` is about to step on gradients that the hook gave to another one."""
    hook = ref()
    if not hook or hook.owner is None or hook.serves(optimizer):
        return
    inner = [v for key, v in vars(optimizer).items() if key not in ("state", "param_groups")]
    if any(map(hook.serves, private.leaves(inner))):  # it wraps the one that is served
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    # After our step, plain gradients are the caller's own, as for DiLoCo's outer optimizer.
    has_stepped = hook.owner.sharding.reducer.iteration.state is TrainingState.STEPPED
    if has_stepped and {type(p.grad) for p in params} - {type(None)} == {Tensor}:
        return
    stepped = set(map(id, params))
    for newer in ddp_modules.live(since=hook.last_active):  # it does the averaging now
        stepped.difference_update(map(id, newer.parameters()))
    # get_state_dict fakes a step with lr=0 to make an optimizer's first state.
    if stepped & hook.owner.sharding.hooked.keys() and (
        optimizer.state or any(group.get("lr", 1) != 0 for group in optimizer.param_groups)
    ):
        raise RuntimeError(NOT_AVERAGED.format(type(optimizer).__name__))
