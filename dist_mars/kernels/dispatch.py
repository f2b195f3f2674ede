"""Hands each tensor to the kernel that suits it, and joins the kernels' tables of sums."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from dist_mars.algorithm.clip import AGREE
from dist_mars.algorithm.quantization import is_quantized
from dist_mars.algorithm.rule import Rule
from dist_mars.compat import private
from dist_mars.kernels import select
from dist_mars.kernels.base import Kernel, Operands
from dist_mars.primitives.strides import as_real, same_layout
from dist_mars.primitives.upload import Table, check_not_capturing, upload

SPARSE = "MARS does not support sparse gradients; use nn.Embedding(sparse=False) or SparseAdam"


class Dispatch:
    """A Kernel-like front for any mix of tensors. The table follows the order of `tensors`."""

    def __init__(self, tensors: Sequence[Operands]) -> None:
        self.tensors = tensors
        self.device = tensors[0].weight.device
        check_not_capturing(self.device)
        self.grads: Sequence[Tensor | None] = ()
        self._weights = [tensor.weight for tensor in tensors]
        self._forms = [_form(weight.detach()) for weight in self._weights]
        self._forms_unchanged: Callable[..., bool] = lambda *grads: False
        self._skip_flags = Table(torch.bool, self.device)
        alike: dict[tuple, list[int]] = {}
        for i, tensor in enumerate(tensors):
            kernel = select.choose(
                tensor.weight, tensor.foreach, tensor.fused, is_quantized(tensor.state)
            )
            key = kernel, tensor.weight.device, tensor.weight.dtype, tensor.moments_dtype
            alike.setdefault(key, []).append(i)
        self._kernels = [key[0]([tensors[i] for i in group]) for key, group in alike.items()]
        self._members = list(alike.values())
        self._indices = [upload(group, torch.int64, self.device) for group in self._members]

    def bind(self, grads: Sequence[Tensor | None], rules: Sequence[Rule], guarded: bool) -> None:
        # The kernels trust addresses, so every gradient is checked at every step.
        self.grads = grads
        if not self._forms_unchanged(*grads):
            self.grads = [
                grad if grad is None or _form(grad) == form else _match_layout(grad, weight)
                for grad, form, weight in zip(grads, self._forms, self._weights)
            ]
            self._forms_unchanged = private.form_check(self.grads)
        for kernel, members in zip(self._kernels, self._members):
            own = self.grads if len(members) == len(grads) else [self.grads[i] for i in members]
            kernel.bind(own, rules, guarded)

    def skip_flags(self, rules: Sequence[Rule]) -> Tensor:
        """Returns each tensor's skip_nonfinite."""
        return self._skip_flags.of([rules[tensor.rule].skip_nonfinite for tensor in self.tensors])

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
        return self._join([kernel.measure() for kernel in self._kernels])

    def count(self, sums: Tensor) -> None:
        for kernel, indices in zip(self._kernels, self._indices):
            part = sums.detach()[indices].to(kernel.device)
            kernel.count(part)
            sums[:, AGREE].index_copy_(0, indices, part[:, AGREE].to(self.device))

    def apply(self, sums: Tensor) -> None:
        for kernel, _, part in self._split(sums):
            kernel.apply(part)

    def write_momenta(self, targets: Sequence[Tensor | None], sums: Tensor) -> None:
        for kernel, members, part in self._split(sums):
            kernel.write_momenta([targets[i] for i in members], part)

    def move(self, directions: Sequence[Tensor | None], gains: list[float], sums: Tensor) -> None:
        for kernel, members, part in self._split(sums):
            kernel.move([directions[i] for i in members], [gains[i] for i in members], part)

    def _split(self, sums: Tensor) -> Iterator[tuple[Kernel, list[int], Tensor]]:
        """Yields each kernel, the indices of its tensors, and their entries of the table."""
        for kernel, members, index in zip(self._kernels, self._members, self._indices):
            part = sums if len(self._kernels) == 1 else sums[index].to(kernel.device)
            yield kernel, members, part

    def measure_and_apply(self) -> Tensor:
        return self._join([kernel.measure_and_apply() for kernel in self._kernels])

    def _join(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        table = torch.cat([part.to(self.device) for part in parts])
        return table.index_copy(0, torch.cat(self._indices), table)


def _form(tensor: Tensor) -> tuple | None:
    if tensor.layout is not torch.strided or tensor.is_neg():
        return None
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _match_layout(grad: Tensor, weight: Tensor) -> Tensor:
    """Returns `grad` in the memory layout of `weight`, copying only if it must."""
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
