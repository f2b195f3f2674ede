"""One step of one batch: its inputs, and what passes from measure to apply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dist_mars.batch import Batch
from dist_mars.kernels import reference
from dist_mars.kernels.upload import upload
from dist_mars.limits import apply_limits
from dist_mars.peers import ALONE, Peers
from dist_mars.rule import Rule, orthogonalizes


@dataclass
class Step:
    batch: Batch
    grads: Sequence[Tensor | None]
    rules: Sequence[Rule]
    peers: Peers = ALONE
    max_grad_norm: float | None = None
    # Under DDP's hook an unused parameter arrives as zeros; this says which ones this rank used.
    used: Tensor | None = None
    loss_scale: Tensor | None = None
    overflow: Tensor | None = None

    # Set by the engine's `measure`.
    sums: Tensor = field(init=False)
    wait: Callable[[], None] = field(init=False)
    # Set by `settle_limits`: whether anything is skipped.
    skipping: Tensor | None = field(init=False, default=None)

    def may_skip(self) -> bool:
        """Whether a tensor that has a gradient might still not be stepped."""
        given = self.used is not None or self.overflow is not None
        return given or any(rule.skip_nonfinite for rule in self.rules)

    def is_local(self) -> bool:
        """Whether each tensor's first sums are all that its update depends on."""
        return (
            self.peers is ALONE
            and self.max_grad_norm is None
            and not self.may_skip()
            and not any(rule.caution or orthogonalizes(rule.kind) for rule in self.rules)
        )

    def settle_limits(self) -> Tensor:
        """Enters the global clip and the skips in the table, and returns the global norm."""
        device = self.sums.device
        flags = [self.rules[slot.rule].skip_nonfinite for slot in self.batch.slots]
        self.sums, norm, self.skipping = apply_limits(
            self.sums,
            upload(flags, torch.bool, device),
            self.max_grad_norm,
            None if self.loss_scale is None else self.loss_scale.to(device).reshape(()),
            None if self.overflow is None else self.overflow.to(device).reshape(()),
        )
        return norm

    def move_matrices(self) -> None:
        """Moves the weights that the kernels left for Newton-Schulz."""
        rows, momenta = [], []
        for i, (slot, grad) in enumerate(zip(self.batch.slots, self.batch.grads)):
            rule = self.rules[slot.rule]
            if orthogonalizes(rule.kind) and grad is not None and 0 not in slot.shape:
                rows.append(i)
                momenta.append(reference.unorthogonalized(slot.state, grad, rule))
        with torch.autocast(self.sums.device.type, enabled=False):
            directions = self.peers.orthogonalize(rows, momenta)
        for i, direction in zip(rows, directions):
            slot = self.batch.slots[i]
            rule, sums = self.rules[slot.rule], self.sums[i].to(slot.weight.device)
            reference.move_along(slot.weight, slot.state, rule, direction, list(slot.shape), sums)
