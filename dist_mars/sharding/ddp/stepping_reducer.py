"""A reducer that also steps each bucket as it arrives, which leaves step() only the weights.

bucket i      start the reduce-scatter
bucket i - 1  wait for it, measure, start the all-reduce of the sums
bucket i - 2  wait for the sums, apply
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dist_mars.compat import private
from dist_mars.engine.plan import StepPlan
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Step
from dist_mars.kernels.dispatch import Dispatch
from dist_mars.mesh.comm import MeshStepComm
from dist_mars.optimizer_state import OptimizerState
from dist_mars.primitives.streams import SideStream
from dist_mars.primitives.upload import upload
from dist_mars.sharding.ddp.bucket import Bucket
from dist_mars.sharding.ddp.grads import Grads
from dist_mars.sharding.ddp.reducer import Reduced, Reducer
from dist_mars.sharding.ddp.training_state import TrainingState

LATER = "register_ddp(ddp, step_in_backward=False)"

# The moments have moved by the time that these are noticed.
DROPPED = (
    "zero_grad() dropped a batch after backward, but with step_in_backward=True the moments have "
    f"already taken it in. To drop batches, use {LATER}."
)
HALF_STEPPED = (
    "{}() was called between backward and step(), where with step_in_backward=True the moments "
    f"are a step ahead of the weights. Call it after step(), or use {LATER}."
)
OPTION_CHANGED = (
    "an option (such as lr), a weight, a .grad or the optimizer's state changed between backward "
    "and step(), but stepping in backward has already used it. Change it before backward, "
    f"or use {LATER}."
)
AHEAD = TrainingState.UPDATED, TrainingState.INVALID  # the moments are a step ahead of the weights


def refuse_in_backward(settings: Settings) -> None:
    if settings.groups[0].max_grad_norm is not None:
        raise ValueError(
            f"max_grad_norm needs every gradient before any step, so it needs {LATER}."
        )
    if settings.exact:
        raise ValueError(f"exact=True runs backward twice for one step, so it needs {LATER}.")


class SteppingReducer(Reducer):
    def __init__(
        self,
        owner: OptimizerState,
        grads: Grads,
        stream: SideStream,
        shard_grads: bool,
        finds_unused: bool,
    ) -> None:
        super().__init__(owner, grads, stream, shard_grads)
        self._finds_unused = finds_unused
        self._measured: deque[tuple[Bucket, Step]] = deque()
        self._applied: dict[Bucket, Step] = {}
        self._published: list[Tensor | None] = []
        # Each bucket's kernels hold the state's memory, so they must go with the plan.
        self._kernels: weakref.WeakKeyDictionary[StepPlan, dict] = weakref.WeakKeyDictionary()

    def start(self, buckets: Sequence[Bucket], plan: StepPlan, settings: Settings) -> None:
        refuse_in_backward(settings)
        super().start(buckets, plan, settings)

    def _on_reduced(self, bucket: Bucket) -> None:
        with private.named_range("dist_mars.measure"):
            if bucket not in (by_bucket := self._kernels.setdefault(self._plan, {})):
                kernels = Dispatch([self._plan.tensors[i] for i in bucket.indices])
                traffic = bucket.reduce_scatter.comm.traffic
                by_bucket[bucket] = kernels, MeshStepComm(bucket.shards, traffic)
            kernels, comm = by_bucket[bucket]
            used = None
            if self._finds_unused:
                flags = [param.grad is not None for param in bucket.params]
                used = upload(flags, torch.float64, kernels.device)
            step = Step(kernels, bucket.grad_shards, self._settings, comm, used=used)
            step.run(through="measure")
        self._measured.append((bucket, step))

    def _advance(self, keep: int) -> None:
        super()._advance(keep)
        while len(self._measured) > min(keep, 1):
            bucket, step = self._measured.popleft()
            with private.named_range("dist_mars.apply"):
                bucket.copy_from_model()
                step.run(through="apply")
                step.kernels.release()
            self._applied[bucket] = step

    def _measure(self) -> Tensor:
        """Joins the buckets' sums, in the plan's order."""
        device = self._plan.kernels.device
        indices = [i for bucket in self._applied for i in bucket.indices]
        sums = torch.cat([step.sums.to(device) for step in self._applied.values()])
        return sums.index_copy(0, upload(indices, torch.int64, device), sums)

    def _after_backward(self) -> tuple[TrainingState, list[Any]]:
        return TrainingState.UPDATED, self._inputs_of_step(self._settings)

    def finish(self, rebuild_ddp_buckets: Callable[[], None] | None) -> None:
        super().finish(rebuild_ddp_buckets)
        self._published = [param.grad for param in self.params]

    def _inputs_of_step(self, settings: Settings) -> list[Any]:
        """Returns a value that changes with the weights and the options, with no wait for a GPU."""

        def version(lr: Any) -> Any:
            return (lr.data_ptr(), private.version(lr)) if isinstance(lr, Tensor) else lr

        options = [o._replace(lr=version(o.lr)) for o in settings.groups]
        return [*map(private.version, self.params), *options]

    def abandon(self) -> None:
        if self.iteration.state not in AHEAD:
            self._applied = {}
        while self._measured:
            with self._stream.after_current():
                self._measured.popleft()[1].wait_for_sums()
            self._stream.join()
        super().abandon()

    def before(self, method: str) -> None:
        if self.iteration.state in AHEAD and method == "load_state_dict":  # it replaces the moments
            self.iteration.state = self.grads.state_without_update()
        self.abandon()
        if self.iteration.state in AHEAD and method == "zero_grad":
            self.iteration.state, self.iteration.error = TrainingState.INVALID, DROPPED
        elif self.iteration.state in AHEAD and method != "step":
            raise RuntimeError(HALF_STEPPED.format(method))

    def end_iteration(self, plan: StepPlan, settings: Settings) -> Reduced:
        self.abandon()
        sums, steps, published = self._sums, list(self._applied.values()), self._published
        self._applied, self._published, error = {}, [], None
        if self.iteration.state is TrainingState.INVALID:
            error = self.iteration.error
        elif steps and (
            plan not in self._kernels
            or self._measured_with != self._inputs_of_step(settings)
            or any(param.grad is not grad for param, grad in zip(self.params, published))
        ):
            error = self._find_unreduced() or OPTION_CHANGED
        if self.iteration.state in AHEAD:
            self.iteration.state = self.grads.state_without_update()
        unreduced = super().end_iteration(plan, settings).error
        return Reduced(sums if steps else None, steps, error or unreduced)
