"""One step of some tensors, phase by phase. The optimizers and the hook all run it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dist_mars.algorithm.clip import AGREE, GG, USED, apply_limits, global_norm
from dist_mars.engine.batches import apply_directions, batch_momenta, chunks
from dist_mars.engine.comm import LOCAL, StepComm
from dist_mars.engine.settings import Settings
from dist_mars.kernels.dispatch import Dispatch
from dist_mars.primitives.upload import capturing

PHASES = ("measure", "clip", "apply", "precondition")


class Scaling(NamedTuple):
    """What a GradScaler tells the optimizer that it steps."""

    loss_scale: Tensor | None = None  # None if the gradients are unscaled already
    overflow: Tensor | None = None  # None if there is no scaler


class Statistics(Protocol):
    """Where an optimizer keeps what its steps report."""

    grad_norm: Tensor | None
    _skipped: Tensor


# A CUDA graph holds the addresses of these tables for as long as its optimizer may replay it.
_CAPTURED: weakref.WeakKeyDictionary[Statistics, list] = weakref.WeakKeyDictionary()


@dataclass
class Step:
    """Steps the kernels' tensors on `grads`, in phases between which a caller may stop."""

    kernels: Dispatch
    grads: Sequence[Tensor | None]
    settings: Settings
    comm: StepComm = LOCAL
    scaling: Scaling = field(default_factory=Scaling)
    # During backward an unused parameter arrives as zeros. This says which ones this rank used.
    used: Tensor | None = None
    # The sums over all ranks, if the gradients were measured during backward.
    measured: Tensor | None = None
    # Steps that backward has run through "apply" for each bucket. They leave "precondition" to this
    # one, since a bucket has too few matrices to keep every rank busy.
    applied: Sequence["Step"] = ()

    sums: Tensor = field(init=False)
    wait_for_sums: Callable[[], None] = field(init=False, default_factory=lambda: lambda: None)
    not_skipped: Tensor | None = field(init=False, default=None)  # for each tensor
    has_skipped: Tensor | None = field(init=False, default=None)  # any tensor, in any bucket
    _phases_done: int = field(init=False, default=0)

    @property
    def may_skip(self) -> bool:
        """Whether a tensor that has a gradient might still not be stepped."""
        given = self.used is not None or self.scaling.overflow is not None
        return given or self.settings.skips or any(step.may_skip for step in self.applied[:1])

    def run(self, through: str = PHASES[-1]) -> None:
        """Runs the phases from where it last stopped. The hook stops between them, to overlap."""
        for phase in PHASES[self._phases_done : PHASES.index(through) + 1]:
            if not self.applied or phase in ("measure", "precondition"):
                getattr(self, f"_{phase}")()
            self._phases_done += 1

    def finish(self, statistics: Statistics) -> None:
        """Runs what is left, in as few passes as it can, and records the norm and any skip."""
        s = self.settings
        needs_all_sums = self.comm is not LOCAL or self.may_skip or s.max_grad_norm is not None
        if self._phases_done or needs_all_sums or s.cautious or not s.elementwise:
            self.run()
        else:
            self._bind()
            self.sums = self.kernels.measure_and_apply()
        steps, device = (self, *self.applied), self.sums.device
        for step in steps:
            step.kernels.release()
        if capturing(device):
            _CAPTURED.setdefault(statistics, []).extend((s.kernels, s.comm) for s in steps)
        statistics.grad_norm = global_norm(self.sums.detach(), self.scaling.loss_scale).float()
        masks = [s.not_skipped.view(-1).to(device) for s in steps if s.not_skipped is not None]
        if masks:
            statistics._skipped = statistics._skipped.to(device, non_blocking=self.sums.is_cuda)
            self.has_skipped = ~torch.cat(masks).all()
            statistics._skipped += self.has_skipped  # in place, so a CUDA graph's replays count

    def _bind(self) -> None:
        rules = self.settings.rules
        if capturing(self.kernels.device) and any(getattr(r.lr, "is_cpu", False) for r in rules):
            raise RuntimeError("a CUDA graph would freeze a tensor lr that is on the CPU")
        self.kernels.bind(self.grads, rules, self.may_skip)

    def _measure(self) -> None:
        """Reads the gradients for this rank's table of sums, and starts its all-reduce."""
        if not (self.applied and self.settings.elementwise):
            self._bind()
        if self.measured is not None:
            self.sums = self.measured
            return
        self.sums = self.kernels.measure()
        if self.used is not None:
            self.sums[:, USED] = self.used
        if self.scaling.overflow is not None and self.comm is not LOCAL:
            # Only some ranks' scalers may know of it, and a clip by value hides it from the sums.
            self.sums[:, GG] += torch.where(self.scaling.overflow > 0, torch.inf, 0)
        self.wait_for_sums = self.comm.start_all_reduce(self.sums, GG, USED)

    def _clip(self) -> None:
        """Waits for the full tensors' sums, and adds the global clip and the skips to them."""
        self.wait_for_sums()
        s = self.settings
        if self.may_skip or s.max_grad_norm is not None:
            flags = self.kernels.skip_flags(s.rules)
            self.sums, self.not_skipped = apply_limits(
                self.sums, flags, s.max_grad_norm, *self.scaling
            )

    def _apply(self) -> None:
        """Updates the state, and the weights of the elementwise types."""
        if self.settings.cautious:
            self.kernels.count(self.sums)
            self.comm.start_all_reduce(self.sums, AGREE, AGREE)()
        self.kernels.apply(self.sums)

    def _precondition(self) -> None:
        """Runs Newton-Schulz for the matrix types, and updates their weights."""
        if not self.settings.elementwise:
            with torch.autocast(self.sums.device.type, enabled=False):
                for chunk in chunks(self.kernels, self.settings, self.comm):
                    batches = batch_momenta(self.kernels, self.settings, chunk, self.sums)
                    self.comm.precondition(batches)
                    apply_directions(self.kernels, batches, self.sums, self.may_skip)
                    del batches  # before the next are made
