"""One step of some tensors, phase by phase. Every optimizer here, and DDP's hook, takes this."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dist_mars.algorithm.clip import AGREE, GG, USED, apply_limits, global_norm
from dist_mars.engine.batches import move_along_stacks, stack_momenta, turns
from dist_mars.engine.comm import ALONE, Comm
from dist_mars.engine.settings import Settings
from dist_mars.kernels.dispatch import Dispatch
from dist_mars.primitives.upload import capturing, upload

PHASES = ("measure", "reduce", "apply", "precondition")


class Scaling(NamedTuple):
    """What a GradScaler tells the optimizer that it steps."""

    loss_scale: Tensor | None = None  # None if the gradients are unscaled already
    overflow: Tensor | None = None  # None if there is no scaler


class Tally(Protocol):
    """Where an optimizer keeps what its steps report."""

    grad_norm: Tensor | None
    _skipped: Tensor


# A CUDA graph holds the addresses of these tables for as long as its optimizer may replay it.
_CAPTURED: weakref.WeakKeyDictionary[Tally, list] = weakref.WeakKeyDictionary()


@dataclass
class Step:
    kernels: Dispatch
    grads: Sequence[Tensor | None]
    settings: Settings
    comm: Comm = ALONE
    scaling: Scaling = field(default_factory=Scaling)
    # During backward an unused parameter arrives as zeros; this says which ones this rank used.
    used: Tensor | None = None

    sums: Tensor = field(init=False)
    wait_for_sums: Callable[[], None] = field(init=False)
    kept: Tensor | None = field(init=False, default=None)  # false for what is skipped
    _parts: Sequence["Step"] = field(init=False, default=())
    _done: int = field(init=False, default=0)

    @property
    def may_skip(self) -> bool:
        """Whether a tensor that has a gradient might still not be stepped."""
        given = self.used is not None or self.scaling.overflow is not None
        return given or self.settings.skips

    def run(self, through: str = PHASES[-1]) -> None:
        """Goes on from where it last stopped. The hook stops between phases, to overlap them."""
        for phase in PHASES[self._done : PHASES.index(through) + 1]:
            getattr(self, f"_{phase}")()
            self._done += 1

    def finish(self, tally: Tally) -> None:
        """Runs what is left, in as few passes as it can, and notes the norm and any skip."""
        s = self.settings
        coupled = self.comm is not ALONE or self.may_skip or s.max_grad_norm is not None
        if self._done or coupled or s.cautious or not s.elementwise:
            self.run()
        else:
            self._bind()
            self.sums = self.kernels.measure_and_apply()
        steps, device = (self, *self._parts), self.sums.device
        for step in steps:
            step.kernels.release()
        if capturing(device):
            _CAPTURED.setdefault(tally, []).extend((step.kernels, step.comm) for step in steps)
        tally.grad_norm = global_norm(self.sums.detach(), self.scaling.loss_scale).float()
        if kept := [step.kept.view(-1).to(device) for step in steps if step.kept is not None]:
            tally._skipped = tally._skipped.to(device, non_blocking=self.sums.is_cuda)
            tally._skipped += ~torch.cat(kept).all()  # in place, so a captured graph counts on

    def go_on_from(self, parts: Sequence["Step"], rows: Sequence[int]) -> None:
        """`parts` have been applied to these rows. Each has too few matrices for all the ranks."""
        self._parts, self._done, device = parts, PHASES.index("apply") + 1, self.kernels.device
        self.sums = torch.cat([part.sums.to(device) for part in parts])
        if not self.settings.elementwise:
            order = sorted(range(len(rows)), key=rows.__getitem__)
            self.sums = self.sums[upload(order, torch.int64, device)]
            self.used = None if parts[0].used is None else self.sums[:, USED]
            self._bind()

    def _bind(self) -> None:
        rules = self.settings.rules
        if capturing(self.kernels.device) and any(getattr(r.lr, "is_cpu", False) for r in rules):
            raise RuntimeError("a CUDA graph would freeze a tensor lr that is on the CPU")
        self.kernels.bind(self.grads, rules, self.may_skip)

    def _measure(self) -> None:
        """Reads the gradients once, for this rank's table of sums, and sends that off."""
        self._bind()
        self.sums = self.kernels.measure()
        if self.used is not None:
            self.sums[:, USED] = self.used
        self.wait_for_sums = self.comm.start_reduce(self.sums, GG, USED)

    def _reduce(self) -> None:
        """Waits for the sums of whole tensors, and enters the global clip and the skips."""
        self.wait_for_sums()
        s = self.settings
        if self.may_skip or s.max_grad_norm is not None:
            flags = self.kernels.skip_flags(s.rules)
            self.sums, self.kept = apply_limits(self.sums, flags, s.max_grad_norm, *self.scaling)

    def _apply(self) -> None:
        """Updates the state, and the weights of the elementwise types."""
        if self.settings.cautious:
            self.kernels.count(self.sums)
            self.comm.start_reduce(self.sums, AGREE, AGREE)()
        self.kernels.apply(self.sums)

    def _precondition(self) -> None:
        """Moves the weights of the matrix types."""
        if not self.settings.elementwise:
            with torch.autocast(self.sums.device.type, enabled=False):
                for turn in turns(self.kernels, self.settings, self.comm):
                    stacks = stack_momenta(self.kernels, self.settings, turn, self.sums)
                    self.comm.precondition(stacks)
                    move_along_stacks(self.kernels, stacks, self.sums, self.may_skip)
                    del stacks  # before the next are made
