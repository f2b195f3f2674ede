"""DDP's comm hook, and which optimizer it serves. For any other, `.grad` is not the mean.

The hook hands the gradients in DDP's buckets to a reducer, and leaves them as they are. Our buckets
depend only on the parameters, so DDP may rebuild its own as it likes.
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

from dist_mars.compat import introspection, private
from dist_mars.kernels.dispatch import SPARSE
from dist_mars.primitives.strides import as_real, is_dense
from dist_mars.sharding import checks, ddp_modules
from dist_mars.sharding.reducer import Reducer
from dist_mars.sharding.roster import Mode, ShardedRoster
from dist_mars.sharding.stepping_reducer import SteppingReducer

NOT_AVERAGED = (
    "this {} would step on gradients that are not averaged: DDP's hook sends them to another "
    "optimizer, which called register_ddp. Call unregister_ddp() on that one, or let a new "
    "ShardedMars take over with register_ddp."
)

# Weak both ways. A DDP holds its hook, and the hook the roster that it serves.
_HOOKS: weakref.WeakKeyDictionary[DistributedDataParallel, Callable[[], "DdpHook | None"]]
_HOOKS = weakref.WeakKeyDictionary()


def hook_of(ddp: DistributedDataParallel) -> "DdpHook | None":
    return _HOOKS[ddp]() if ddp in _HOOKS else None


class DdpBucket(NamedTuple):
    buffer: Tensor
    grads: dict[int, Tensor]
    done: torch.futures.Future


class DdpHook:
    """DDP never gives a hook back, so this one stays, and averages while it has no reducer."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.reducer: Reducer | None = None
        self.last_active = ddp_modules.now()
        self._ddp: Any = weakref.proxy(ddp)  # it holds us
        self._known: dict[int, DdpBucket] = {}  # by the buffer's id
        self._seen: dict[int, DdpBucket] = {}  # in this backward
        ddp.register_comm_hook(self, DdpHook.on_bucket)  # raises if it has someone else's
        _HOOKS[ddp] = weakref.ref(self)
        _watch_optimizers()

    def serve(self, roster: ShardedRoster, mode: Mode) -> None:
        self.release()
        ddp, params = self._ddp, private.ddp_parameters(self._ddp)
        roster.plan_for(params, mode, private.ddp_bucket_bytes(ddp), ddp.module)
        unused = ddp.find_unused_parameters or ddp.static_graph
        self.reducer = (
            SteppingReducer(roster, params, unused)
            if mode.step_in_backward
            else Reducer(roster, params)
        )

    def release(self) -> None:
        if self.reducer is not None:
            self.reducer.close()
            self.reducer.roster.plan_for([], Mode(), None)
        self.reducer, self.last_active = None, ddp_modules.now()
        self._known, self._seen = {}, {}

    def serves(self, optimizer: Any) -> bool:
        """Also true for a wrapper that has the optimizer's very groups, such as Lookahead."""
        groups = getattr(optimizer, "param_groups", None)
        return self.reducer is not None and groups is self.reducer.roster.groups

    def on_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if self.reducer is None:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            return allreduce_hook(self._ddp.process_group, bucket)
        # Not index() or is_last(): in static_graph's first iteration every bucket has index 0.
        if not self.reducer.reducing:
            checks.refuse_uneven_inputs(self._ddp)
        buffer = bucket.buffer()
        if (known := self._known.get(id(buffer))) is None:
            # DDP keeps a place for a parameter that was frozen after it was built.
            ours = self.reducer.roster.hooked
            grads = {key: grad for key, grad in _gradients_in(bucket).items() if key in ours}
            known = DdpBucket(buffer, grads, torch.futures.Future())
            known.done.set_result(buffer)  # nothing writes to it, so there is no stream to wait for
        self._seen[id(buffer)] = known
        if known.grads and self.reducer.receive(known.grads):
            private.after_ddp_backward(self._finish)
        return known.done

    def _finish(self) -> None:
        assert self.reducer is not None
        self.last_active, self._known, self._seen = ddp_modules.now(), self._seen, {}
        final = private.ddp_buckets_are_final(self._ddp)
        if not final or private.ddp_frees_buckets(self._ddp):
            self._known.clear()  # holding the old buffers would double their memory
            self.reducer.forget_gradients()
        rebuild = None if final else functools.partial(private.rebuild_ddp_buckets, self._ddp)
        self.reducer.finish(without_grads=rebuild)


def _gradients_in(bucket: dist.GradBucket) -> dict[int, Tensor]:
    """bucket.gradients() would ignore the strides of a channels_last weight."""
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


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_strangers)


@private.not_compiled
def _refuse_strangers(optimizer: Optimizer, *_: Any) -> None:
    for hook in (ref() for ref in _HOOKS.values()):
        if not hook or not hook.reducer or hook.serves(optimizer):
            continue
        held = [v for key, v in vars(optimizer).items() if key not in ("state", "param_groups")]
        if any(map(hook.serves, private.leaves(held))):  # it wraps the one that is served
            continue
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for newer in ddp_modules.live(since=hook.last_active):  # it does the averaging now
            stepped.difference_update(map(id, newer.parameters()))
        if stepped & hook.reducer.roster.hooked.keys() and not introspection.in_checkpoint_helper():
            raise RuntimeError(NOT_AVERAGED.format(type(optimizer).__name__))
