"""Any mix of slots, handed to the kernels that suit them and seen as one table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_mars.kernels import select
from dist_mars.kernels.base import AGREE, Slot
from dist_mars.kernels.upload import refuse_set_up_under_capture, upload
from dist_mars.rule import Rule
from dist_mars.share import same_layout
from dist_mars.state import as_real

SPARSE = "MARS does not support sparse gradients; use nn.Embedding(sparse=False) or SparseAdam"


class Batch:
    """Has the methods of a Kernel. The table's rows are in the order of `slots` on every rank."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.device = slots[0].weight.device
        refuse_set_up_under_capture(self.device)
        self.grads: Sequence[Tensor | None] = ()
        self._weights = [slot.weight for slot in slots]
        self._forms = [_form(weight.detach()) for weight in self._weights]
        alike: dict[tuple, list[int]] = {}
        for i, slot in enumerate(slots):
            kernel = select.choose(slot.weight, slot.foreach, slot.fused)
            key = kernel, slot.weight.device, slot.weight.dtype, slot.state["exp_avg"].dtype
            alike.setdefault(key, []).append(i)
        self._kernels = [key[0]([slots[i] for i in rows]) for key, rows in alike.items()]
        self._members = list(alike.values())
        self._rows = [upload(rows, torch.int64, self.device) for rows in self._members]

    def bind(self, grads: Sequence[Tensor | None], rules: Sequence[Rule], guarded: bool) -> None:
        # The kernels trust addresses, so every gradient is checked at every step.
        self.grads = [
            grad if grad is None or _form(grad) == form else _like(grad, weight)
            for grad, form, weight in zip(grads, self._forms, self._weights)
        ]
        for kernel, members in zip(self._kernels, self._members):
            kernel.bind([self.grads[i] for i in members], rules, guarded)

    def release(self) -> None:
        """Ends a step."""
        if not torch.is_grad_enabled():
            # A fused kernel writes behind autograd's back; a stale graph must still raise.
            moved = [w for w, grad in zip(self._weights, self.grads) if grad is not None]
            torch.autograd.graph.increment_version(moved)
        self.grads = ()
        for kernel in self._kernels:
            kernel.release()

    def measure(self) -> Tensor:
        parts = [kernel.measure().to(self.device) for kernel in self._kernels]
        if len(parts) == 1:
            return parts[0]
        table = torch.cat(parts)
        return table.index_copy(0, torch.cat(self._rows), table)

    def count(self, sums: Tensor) -> None:
        for kernel, rows in zip(self._kernels, self._rows):
            part = sums.detach()[rows].to(kernel.device)
            kernel.count(part)
            sums[:, AGREE].index_copy_(0, rows, part[:, AGREE].to(self.device))

    def apply(self, sums: Tensor) -> None:
        for kernel, rows in zip(self._kernels, self._rows):
            kernel.apply(sums[rows].to(kernel.device))

    def measure_and_apply(self) -> None:
        for kernel in self._kernels:
            kernel.measure_and_apply()


def _form(tensor: Tensor) -> tuple | None:
    if tensor.layout is not torch.strided or tensor.is_neg():
        return None
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _like(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad` with its elements in the order of `weight`'s, copied if need be."""
    if grad.layout is not torch.strided:
        raise RuntimeError(SPARSE)
    grad = as_real(grad.resolve_conj()).resolve_neg()
    if grad.shape != weight.shape or grad.device != weight.device:
        raise ValueError(
            f"got a gradient of shape {tuple(grad.shape)} on {grad.device} "
            f"for a weight of shape {tuple(weight.shape)} on {weight.device}"
        )
    if same_layout(grad, weight) and type(grad) is Tensor:
        return grad
    return torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
