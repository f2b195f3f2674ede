"""The comm hook: sends each gradient row to its owner, and can step it there during backward.

Gradients are regrouped into parcels, which depend only on the parameters, so DDP may rebuild its
buckets as it likes. When a parcel's gradients are all there, three things happen in this order:

    parcel i      pack, start the reduce
    parcel i - 1  wait for the reduce, measure, start the all-reduce of the sums
    parcel i - 2  wait for the sums, apply

So a collective has the backward of one parcel to finish in. The last bucket drains the rest.
All of it runs in the thread that calls the hook: collectives started from the callbacks of
futures are reordered, which gives wrong sums and no error. `.grad` keeps this rank's own,
unreduced gradient.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from dist_mars import compat
from dist_mars.batch import SPARSE, Batch
from dist_mars.functional import _FunctionalMars
from dist_mars.kernels.select import is_dense
from dist_mars.kernels.upload import upload
from dist_mars.mesh.peers import MeshPeers
from dist_mars.plan import Plan, Settings
from dist_mars.sharding import misuse
from dist_mars.sharding.collectives import Exchange
from dist_mars.sharding.parcel import Parcel
from dist_mars.share import Share
from dist_mars.state import as_real
from dist_mars.step import Step


@dataclass
class Round:
    """One synced backward pass."""

    plan: Plan
    parcels: Sequence[Parcel]
    settings: Settings
    grads: dict[Tensor, Tensor] = field(default_factory=dict)  # views of DDP's buckets
    used: set[Tensor] = field(default_factory=set)
    waiting: list[Parcel] = field(default_factory=list)
    reducing: deque[tuple[Parcel, Callable[[], Tensor]]] = field(default_factory=deque)
    measured: deque[tuple[Parcel, Step, Tensor]] = field(default_factory=deque)
    # The results: finished steps, or, when not stepping in backward, the mean gradients.
    steps: list[Step] = field(default_factory=list)
    reduced: list[tuple[Parcel, Tensor]] = field(default_factory=list)
    marks: misuse.Marks | None = None
    repeated: bool = False


class DdpHook:
    def __init__(
        self,
        ddp: DistributedDataParallel,
        engine: _FunctionalMars,
        exchange: Exchange,
        prepare: Callable[[], tuple[Plan, Sequence[Parcel], Settings]],
        step_in_backward: bool,
        reduce_dtype: torch.dtype | None,
    ) -> None:
        self.step_in_backward = step_in_backward
        self.params = set(compat.ddp_parameters(ddp))
        self.round: Round | None = None
        self._ddp: Any = weakref.proxy(ddp)  # it holds us
        self._engine, self._exchange, self._prepare = engine, exchange, prepare
        self._reduce_dtype = reduce_dtype
        self._lent: list[Tensor] = []
        self._finds_unused = ddp.find_unused_parameters or ddp.static_graph
        self._batches: weakref.WeakKeyDictionary[Parcel, tuple[Batch, MeshPeers]]
        self._batches = weakref.WeakKeyDictionary()
        ddp.register_comm_hook(self, DdpHook.on_bucket)

    def on_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer()
        with torch.no_grad():
            if bucket.index() == 0:
                self._begin()
            now = self.round
            assert now is not None
            if not now.repeated:
                self._receive(now, bucket)
        done: torch.futures.Future = torch.futures.Future(
            devices=[buffer.device] if buffer.is_cuda else None
        )
        done.set_result(buffer)
        return done

    def _begin(self) -> None:
        misuse.refuse_uneven_inputs(self._ddp)
        if self.round is not None and self.step_in_backward:
            self.round.repeated = True  # step() raises; a second update must not run
            return
        # Otherwise `.grad` has accumulated, and reducing it again replaces the earlier result.
        self.end_round()
        while self._lent:
            self._exchange.buffers.give(self._lent.pop())
        self.round = Round(*self._prepare())
        self.round.waiting = list(self.round.parcels)

    def _receive(self, now: Round, bucket: dist.GradBucket) -> None:
        now.grads.update(_gradients_in(bucket))
        now.used.update(param for param in bucket.parameters() if param.grad is not None)
        for parcel in list(now.waiting):
            params = [share.param for share in parcel.shares]
            if all(param in now.grads or param not in self.params for param in reversed(params)):
                now.waiting.remove(parcel)
                with record_function("dist_mars.reduce"):
                    grads = [_gradient_or_zero(now, param) for param in params]
                    wait = self._exchange.start_reduce(parcel, grads, self._reduce_dtype)
                now.reducing.append((parcel, wait))
                self._advance(now, keep=1)
        if bucket.is_last():
            self._advance(now, keep=0)
            now.grads.clear()
            compat.after_ddp_backward(
                lambda: setattr(now, "marks", misuse.Marks(now.plan, now.settings))
            )

    def _advance(self, now: Round, keep: int) -> None:
        while len(now.reducing) > keep:
            parcel, wait = now.reducing.popleft()
            with record_function("dist_mars.wait"):
                total = wait()
            if not self.step_in_backward:
                now.reduced.append((parcel, total))
                continue
            if parcel not in self._batches:
                slots = [now.plan.slots[row] for row in parcel.rows]
                self._batches[parcel] = Batch(slots), MeshPeers(parcel.shares)
            batch, peers = self._batches[parcel]
            used = self._used(now, parcel.shares)
            step = Step(batch, parcel.blocks(total), now.settings.rules, peers, used=used)
            with record_function("dist_mars.measure"):
                self._engine.measure(step)
            now.measured.append((parcel, step, total))
        while len(now.measured) > keep:
            parcel, step, total = now.measured.popleft()
            with record_function("dist_mars.apply"):
                parcel.fetch_weights()
                self._engine.apply(step)
            step.grads = ()
            self._exchange.buffers.give(total)
            now.steps.append(step)

    def _used(self, now: Round, shares: Sequence[Share]) -> Tensor | None:
        flags = [share.param in now.used for share in shares]
        if all(flags) and not self._finds_unused:
            return None
        return upload(flags, torch.float64, shares[0].weight.device)

    def gradients(self, now: Round, plan: Plan) -> tuple[list[Tensor | None], Tensor | None]:
        """What a round that did not step has received, in the order of `plan`."""
        received = {
            share.param: grad
            for parcel, total in now.reduced
            for share, grad in zip(parcel.shares, parcel.blocks(total))
        }
        return [received.get(share.param) for share in plan.shares], self._used(now, plan.shares)

    def end_round(self) -> None:
        """The round's gradients stay valid until the next round begins."""
        if self.round is not None:
            self._lent += [total for _, total in self.round.reduced if total.is_cpu]
        self.round = None


def _gradient_or_zero(now: Round, param: Tensor) -> Tensor:
    """A parameter that has state, but was frozen before DDP was built, counts as unused."""
    return now.grads[param] if param in now.grads else torch.zeros_like(param)


def _gradients_in(bucket: dist.GradBucket) -> dict[Tensor, Tensor]:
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
        grads[param] = (
            flat.as_strided(param.shape, param.stride()) if dense else flat.view_as(param)
        )
    return grads
