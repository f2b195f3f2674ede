"""A reducer that also steps each bucket as it arrives, which leaves step() only the weights.

bucket i      start the reduce
bucket i - 1  wait for the reduce, measure, start the all-reduce of the sums
bucket i - 2  wait for the sums, apply
"""

import enum
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dist_mars.algorithm.clip import GG
from dist_mars.compat import private
from dist_mars.engine.plan import Cache
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Scaling, Step
from dist_mars.kernels.dispatch import Dispatch
from dist_mars.mesh.comm import MeshComm
from dist_mars.primitives.upload import upload
from dist_mars.sharding.grads import Mean
from dist_mars.sharding.reducer import Reducer
from dist_mars.sharding.roster import ShardedRoster
from dist_mars.state_dict.write import move_to_fresh_memory

LATER = "register_ddp(ddp, step_in_backward=False)"

# The moments have moved by the time that these are noticed.
SECOND_BACKWARD = (
    "a second synced backward ran before step(), but stepping in backward has already used the "
    "first. To accumulate, run all but the last backward under ddp.no_sync(). To do that, or to "
    f"drop a batch, you can also use {LATER}."
)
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


def refuse_in_backward(settings: Settings) -> None:
    if settings.groups[0].max_grad_norm is not None:
        raise ValueError(
            f"max_grad_norm needs every gradient before any step, so it needs {LATER}."
        )
    if settings.exact:
        raise ValueError(f"exact=True runs backward twice for one step, so it needs {LATER}.")


class Phase(enum.Enum):
    IDLE = "no whole synced backward since the last step"
    STEPPED = "backward has stepped the state, and the new weights wait for step()"
    SPOILED = "after STEPPED the loop did what cannot be undone, so step() will refuse"


class SteppingReducer(Reducer):
    def __init__(self, roster: ShardedRoster, params: Sequence[Tensor], unused: bool) -> None:
        super().__init__(roster, params)
        self._finds_unused, self._phase, self._problem = unused, Phase.IDLE, ""
        self._measured: deque[tuple[Mean, Step]] = deque()
        self._handed: list[Tensor | None] = []
        self._applied: list[tuple[Mean, Step]] = []
        # They hold the state's memory, so they must go with the cache.
        self._kernels: weakref.WeakKeyDictionary[Cache, dict] = weakref.WeakKeyDictionary()

    def enter(self, method: str) -> None:
        super().enter(method)
        if self._phase is not Phase.IDLE:
            if method == "zero_grad":
                self._phase, self._problem = Phase.SPOILED, DROPPED
            elif method == "load_state_dict":  # it replaces what backward has stepped
                self._phase = Phase.IDLE
                self._abandon()
            elif method != "step":
                raise RuntimeError(HALF_STEPPED.format(method))
            self.grads.holders.read_only = False

    def receive(self, grads: dict[int, Tensor]) -> bool:
        if self._phase is Phase.STEPPED:  # a second update must not run
            self._phase, self._problem = Phase.SPOILED, SECOND_BACKWARD
        return self._phase is Phase.IDLE and super().receive(grads)

    def _begin(self) -> None:
        if self.roster.state_is_lent:
            self.roster.state_is_lent = False
            move_to_fresh_memory(self.roster.state)
        super()._begin()
        refuse_in_backward(self._settings)

    def _abandon(self) -> None:
        self._applied = []
        while self._measured:
            with self.roster.side.after_current():
                self._measured.popleft()[1].wait_for_sums()
            self.roster.side.join()
        super()._abandon()

    def _on_arrival(self, mean: Mean) -> None:
        cache, bucket = self.roster.cache, mean.bucket
        assert cache is not None
        with private.named_range("dist_mars.measure"):
            if bucket not in (known := self._kernels.setdefault(cache, {})):
                kernels = Dispatch([cache.tensors[row] for row in bucket.rows])
                known[bucket] = kernels, MeshComm(bucket.shards)
            kernels, comm = known[bucket]
            step = Step(kernels, mean.parts, self._settings, comm)
            if self._finds_unused:
                used = [param.grad is not None for param in bucket.params]
                step.used = upload(used, torch.float64, kernels.device)
            step.run(through="measure")
        self._measured.append((mean, step))

    def _advance(self, keep: int) -> None:
        super()._advance(keep)
        while len(self._measured) > min(keep, 1):
            mean, step = self._measured.popleft()
            with private.named_range("dist_mars.apply"):
                mean.bucket.fetch_weights()
                step.run(through="apply")
                step.kernels.release()
            self._applied.append((mean, step))

    def finish(self, without_grads: Callable[[], None] | None) -> None:
        self.grads.holders.read_only = True
        super().finish(without_grads)
        self._phase, self._inputs = Phase.STEPPED, self._inputs_now(self._settings)
        self._handed = [param.grad for param in self.params]

    def _squares(self) -> Tensor:
        steps, device = dict(self._applied), self.params[0].device
        return torch.cat([steps[mean].sums[:, GG].to(device) for mean in self._means])

    def _inputs_now(self, settings: Settings) -> tuple:
        """The weights and options. A rate on the GPU is told by its address and version."""

        def rate(lr: Any) -> Any:
            return (lr.data_ptr(), private.version(lr)) if isinstance(lr, Tensor) else lr

        options = [o._replace(lr=rate(o.lr)) for o in settings.groups]
        return list(map(private.version, self.params)), options

    def next_step(self, cache: Cache, settings: Settings, scaling: Scaling) -> Step:
        try:
            return super().next_step(cache, settings, scaling)
        finally:
            self._phase, self._applied, self._handed = Phase.IDLE, [], []

    def _find_misuse(self, cache: Cache, settings: Settings) -> str | None:
        if self._phase is Phase.SPOILED:
            return self._problem
        if (problem := super()._find_misuse(cache, settings)) or not self._applied:
            return problem
        changed = cache not in self._kernels or self._inputs != self._inputs_now(settings)
        changed |= any(param.grad is not grad for param, grad in zip(self.params, self._handed))
        return OPTION_CHANGED if changed else None

    def _step(self, cache: Cache, settings: Settings, scaling: Scaling) -> Step:
        if not self._applied:
            return super()._step(cache, settings, scaling)
        rows = [row for mean, _ in self._applied for row in mean.bucket.rows]
        grads = dict(zip(rows, (grad for mean, _ in self._applied for grad in mean.parts)))
        whole = Step(cache.kernels, [grads[row] for row in range(len(rows))], settings, cache.comm)
        whole.go_on_from([step for _, step in self._applied], rows)
        return whole
