"""Reduce-scatters the gradients during backward, a bucket at a time.

When all gradients of a bucket are there, its collective starts, and the earlier ones advance by a
stage. So each stage has a stretch of backward in which to finish. The last bucket drains the rest.

On a GPU all this is queued on a side stream, for which backward's stream waits only at the end.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdRef

from dist_mars.algorithm.clip import GG, SCALE
from dist_mars.comm.collective import Pending, Stages
from dist_mars.compat import private
from dist_mars.engine.plan import StepPlan
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Step
from dist_mars.optimizer_state import OptimizerState
from dist_mars.primitives.streams import SideStream
from dist_mars.primitives.strides import as_real
from dist_mars.primitives.upload import upload
from dist_mars.sharding.ddp import checks
from dist_mars.sharding.ddp.bucket import Bucket
from dist_mars.sharding.ddp.grads import Grads
from dist_mars.sharding.ddp.training_state import TrainingState


class Reduced(NamedTuple):
    """What backward leaves to step()."""

    sums: Tensor | None  # None if step() has to measure the gradients again
    applied: Sequence[Step]  # the steps that backward has run, one for each bucket
    error: str | None  # for a misuse, which all ranks raise together


class Reducer:
    """Turns each rank's own gradients into its shard of the mean, and measures that."""

    def __init__(
        self, owner: OptimizerState, grads: Grads, stream: SideStream, shard_grads: bool
    ) -> None:
        self._owner = weakref.proxy(owner)  # it holds us
        self.grads, self.params, self.iteration = grads, grads.params, grads.iteration
        # By the parameter's id, when its gradient came in the last backward: the same on all ranks.
        self.arrival_order: dict[int, int] = {}
        self._stream, self._shard_grads = stream, shard_grads
        self._buckets: Sequence[Bucket] = ()
        self._pending: dict[Bucket, Pending] = {}
        self._unreduced: dict[int, Tensor] = {}  # this rank's gradients, by the parameter's id
        self._sums: Tensor | None = None  # as backward measured them
        self._measured_with: list[Any] = []

    # Backward

    def is_new_backward(self, grads: dict[int, Tensor]) -> bool:
        """Returns whether `grads` begin a backward. One that comes twice means the last raised."""
        is_reducing = self.iteration.state is TrainingState.REDUCING
        return not is_reducing or not self._unreduced.keys().isdisjoint(grads)

    def start(self, buckets: Sequence[Bucket], plan: StepPlan, settings: Settings) -> None:
        """Begins a synced backward."""
        self._buckets, self._plan, self._settings = buckets, plan, settings
        self._bucket_of = {id(param): bucket for bucket in buckets for param in bucket.params}
        self._missing = {bucket: len(bucket.params) for bucket in buckets}
        for bucket in buckets:
            bucket.grad_shards  # noqa: B018 (allocates them on backward's stream)
        self.iteration.state = TrainingState.REDUCING

    def receive(self, grads: dict[int, Tensor]) -> bool:
        """Takes local gradients by their parameter's id. Returns whether they were the last."""
        self._unreduced.update(grads)
        ready = []
        for bucket in map(self._bucket_of.__getitem__, grads):
            self._missing[bucket] -= 1
            if not self._missing[bucket]:
                ready.append(bucket)
        is_last = len(self._unreduced) == len(self.params)
        if ready:
            with self._stream.after_current(), torch.no_grad():
                for bucket in ready:
                    with private.named_range("dist_mars.reduce"):
                        self._pending[bucket] = Pending(self._reduce(bucket))
                self._advance(keep=0 if is_last else len(ready))
                if is_last:
                    with private.named_range("dist_mars.norms"):
                        self._sums = self._measure()
        if is_last:
            self._stream.join()
        return is_last

    def _reduce(self, bucket: Bucket) -> Stages:
        grads = [self._unreduced[id(param)] for param in bucket.params]
        yield from bucket.reduce_scatter(grads, bucket.grad_buffer)
        yield from bucket.all_reduce(bucket.grad_buffer)
        if not self._shard_grads:  # into DDP's buckets, from which it fills `.grad`
            yield from bucket.gather_uncompressed(grads, bucket.grad_buffer)

    def _advance(self, keep: int) -> None:
        """Advances all collectives but the newest `keep`. With none kept, runs them to the end."""
        for bucket in list(self._pending)[: len(self._pending) - keep]:
            with private.named_range("dist_mars.wait"):
                has_finished = self._pending[bucket].advance()
            if has_finished:
                del self._pending[bucket]
                self._on_reduced(bucket)
        if self._pending and not keep:
            self._advance(keep)

    def _on_reduced(self, bucket: Bucket) -> None:
        pass

    def _measure(self) -> Tensor | None:
        """Runs the step's first phase. Its sums give `.grad` its norms, and step() reuses them."""
        if not self._shard_grads:
            return None
        step = Step(self._plan.kernels, self.grad_shards(), self._settings, self._plan.comm)
        step.run(through="measure")
        step.wait_for_sums()
        return step.sums

    def grad_shards(self) -> list[Tensor]:
        """Returns this rank's shards of the mean, in the plan's order."""
        shards = {i: grad for b in self._buckets for i, grad in zip(b.indices, b.grad_shards)}
        return [shards[i] for i in range(len(shards))]

    def release_ddp_views(self) -> None:
        """Drops all views of DDP's buckets, which are about to be freed."""
        for bucket in self._buckets:
            bucket.reduce_scatter.release()
            bucket.gather_uncompressed.release()

    def finish(self, rebuild_ddp_buckets: Callable[[], None] | None) -> None:
        """Ends a backward once DDP has written `.grad`, and puts the means there."""
        self.arrival_order, self._unreduced = dict(zip(self._unreduced, itertools.count())), {}
        self.iteration.state, self._measured_with = self._after_backward()
        del self._plan  # it would keep state alive that is being offloaded
        norms = self._sums[:, GG].sqrt() if self._sums is not None and self._shard_grads else None
        self.grads.publish(self._buckets, norms, rebuild_ddp_buckets)

    def _after_backward(self) -> tuple[TrainingState, list[Any]]:
        return TrainingState.REDUCED, self._inputs_of_sums(self._settings)

    def abandon(self) -> None:
        """Lets the collectives of a backward that raised end, and drops their results."""
        if self.iteration.state is TrainingState.REDUCING:
            self.iteration.state = TrainingState.ACCUMULATING
        self._unreduced = {}
        while self._pending:
            with self._stream.after_current():
                self._pending.pop(next(iter(self._pending))).wait()
            self._stream.join()

    # The optimizer's methods

    def before(self, method: str) -> None:
        self.abandon()

    def end_iteration(self, plan: StepPlan, settings: Settings) -> Reduced:
        """Moves to STEPPED, and keeps backward's sums if they still hold."""
        self.abandon()
        error = self._find_unreduced()
        sums, self._sums = self._sums, None
        if (
            self.iteration.state is not TrainingState.REDUCED
            or settings.exact
            or self._measured_with != self._inputs_of_sums(settings)
            or not self.grads.are_as_published()
        ):
            sums = None
        if self.iteration.state is not TrainingState.ACCUMULATING:
            self.iteration.state = TrainingState.STEPPED
        # Backward has measured unused parameters too. With zeros for sums they are not stepped.
        if sums is not None and any(unused := [param.grad is None for param in plan.params]):
            sums[:, :SCALE].masked_fill_(upload(unused, torch.bool, sums.device)[:, None], 0)
        return Reduced(sums, (), error)

    def _inputs_of_sums(self, settings: Settings) -> list[Any]:
        """Returns a value that changes with anything that the sums depend on, but the gradients."""
        entries = self._owner.entries.values()
        tensors = (t for entry in entries for key, t in entry.items() if "last_grad" in str(key))
        versions = [
            (WeakIdRef(t), private.version(t), private.version(private.local(t))) for t in tensors
        ]
        return [settings.structure(), *versions]

    def _find_unreduced(self) -> str | None:
        """Returns an error if a gradient has not come through the hook."""
        state, params = self.iteration.state, self._owner.params()
        reduced = () if state is TrainingState.ACCUMULATING else self.arrival_order
        found = any(id(p) not in reduced and p.requires_grad and p.grad is not None for p in params)
        if state is TrainingState.STEPPED:  # a plain one may come from torch.autograd.grad
            found |= any(type(param.grad) is Tensor for param in self.params)
        return checks.NOT_REDUCED if found else None

    @torch.no_grad()
    def close(self) -> None:
        """Leaves the full mean in any `.grad` that is left, as DDP would have."""
        params, group = self.params, self.iteration.group
        # One rank alone may have run a backward or zero_grad(), so the ranks first agree.
        flags = [p.grad is not None for p in params]
        flags.append(self.iteration.state is TrainingState.ACCUMULATING)
        dist.all_reduce(counts := upload(flags, torch.int32, params[0].device), group=group)
        *present, accumulating = counts.tolist()
        as_local = accumulating > 0 or any(0 < count < group.size() for count in present)
        self.grads.close(as_local)
        for param in itertools.compress(params, present) if as_local else ():
            grad = torch.zeros_like(param) if param.grad is None else param.grad
            mean = (grad / group.size()).contiguous()
            dist.all_reduce(as_real(mean), group=group)
            param.grad = grad.copy_(mean)
