"""Reduce-scatters the gradients during backward, a bucket at a time.

When all gradients of a bucket are there, its collective starts, and the earlier ones advance by a
stage. So each stage has a stretch of backward in which to finish. The last bucket drains the rest.

On a GPU all this is queued on a side stream, for which backward's stream waits only at the end.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdRef

from dist_mars.algorithm.clip import GG, SCALE
from dist_mars.comm.collective import Pending, Stages
from dist_mars.compat import private
from dist_mars.engine.plan import State, StepPlan
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Step
from dist_mars.primitives.streams import SideStream
from dist_mars.primitives.strides import as_real
from dist_mars.primitives.upload import upload
from dist_mars.sharding.ddp import checks
from dist_mars.sharding.ddp.bucket import Bucket
from dist_mars.sharding.ddp.grads import Grads
from dist_mars.sharding.ddp.training_state import TrainingState


class Reducer:
    """Turns each rank's own gradients into its shard of the mean, and measures that."""

    def __init__(self, grads: Grads, stream: SideStream, shard_grads: bool) -> None:
        self.grads, self.params, self.iteration = grads, grads.params, grads.iteration
        # By the parameter's id, when its gradient came in the last backward: the same on all ranks.
        self.arrival_order: dict[int, int] = {}
        self._stream, self._shard_grads = stream, shard_grads
        self._buckets: Sequence[Bucket] = ()
        self._pending: dict[Bucket, Pending] = {}
        self._local: dict[int, Tensor] = {}  # this backward's gradients, by the parameter's id
        self._sums: Tensor | None = None  # as backward measured them
        self._measured_with: list[Any] = []

    # Backward

    def is_new_backward(self, grads: dict[int, Tensor]) -> bool:
        is_reducing = self.iteration.state is TrainingState.REDUCING
        return not is_reducing or not self._local.keys().isdisjoint(grads)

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
        self._local.update(grads)
        ready = []
        for bucket in map(self._bucket_of.__getitem__, grads):
            self._missing[bucket] -= 1
            if not self._missing[bucket]:
                ready.append(bucket)
        is_last = len(self._local) == len(self.params)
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
        local = [self._local[id(param)] for param in bucket.params]
        yield from bucket.reduce_scatter(local, bucket.grad_buffer)
        yield from bucket.all_reduce(bucket.grad_buffer)
        if not self._shard_grads:  # into DDP's buckets, from which it fills `.grad`
            yield from bucket.gather_exact(local, bucket.grad_buffer)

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

    def release_local_grads(self) -> None:
        """Drops all views of DDP's buckets, which are about to be freed."""
        for bucket in self._buckets:
            bucket.reduce_scatter.release()
            bucket.gather_exact.release()

    def finish(self, state: State, without_grads: Callable[[], None] | None) -> None:
        """Ends a backward once DDP has written `.grad`. Runs `without_grads` while that is None."""
        self.arrival_order, self._local = dict(zip(self._local, itertools.count())), {}
        self.iteration.state, self._measured_with = self._after_backward(state)
        del self._plan  # it would keep state alive that is being offloaded
        norms = self._sums[:, GG].sqrt() if self._sums is not None and self._shard_grads else None
        self.grads.publish(self._buckets, norms, without_grads)

    def _after_backward(self, state: State) -> tuple[TrainingState, list[Any]]:
        return TrainingState.REDUCED, _inputs_of_sums(state, self._settings)

    def abandon(self) -> None:
        """Lets the collectives of a backward that raised end, and drops their results."""
        if self.iteration.state is TrainingState.REDUCING:
            self.iteration.state = TrainingState.ACCUMULATING
        self._local = {}
        while self._pending:
            with self._stream.after_current():
                self._pending.pop(next(iter(self._pending))).wait()
            self._stream.join()

    # The optimizer's methods

    def before_zero_grad(self) -> None:
        self.abandon()

    def before_load(self) -> None:
        self.abandon()

    def before_access(self, method: str) -> None:
        self.abandon()

    def end_iteration(
        self, plan: StepPlan, settings: Settings, params: Sequence[Tensor], state: State
    ) -> tuple[Tensor | None, Sequence[Step], str | None]:
        """Returns backward's sums if they still hold, the steps that it applied, and any misuse."""
        self.abandon()
        error = self._find_unreduced(params)
        sums, self._sums = self._sums, None
        if (
            self.iteration.state is not TrainingState.REDUCED
            or settings.exact
            or self._measured_with != _inputs_of_sums(state, settings)
            or not self.grads.are_as_published()
        ):
            sums = None
        if self.iteration.state is not TrainingState.ACCUMULATING:
            self.iteration.state = TrainingState.STEPPED
        if sums is not None and any(unused := [param.grad is None for param in plan.params]):
            sums[:, :SCALE].masked_fill_(upload(unused, torch.bool, sums.device)[:, None], 0)
        return sums, (), error

    def _find_unreduced(self, params: Sequence[Tensor]) -> str | None:
        state = self.iteration.state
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


def _inputs_of_sums(state: State, settings: Settings) -> list[Any]:
    """Returns a value that changes with anything that the sums depend on, but the gradients."""
    tensors = (v for entry in state.values() for k, v in entry.items() if "last_grad" in str(k))
    versions = [
        (WeakIdRef(t), private.version(t), private.version(private.local(t))) for t in tensors
    ]
    return [settings.structure(), *versions]
