"""Slots and rules as rows of numbers, in the order that cpu.cpp and the Triton programs read."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dist_mars import compat
from dist_mars.kernels.base import Slot
from dist_mars.kernels.precision import compute_dtype
from dist_mars.rule import Rule

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
KIND_CODES = {"adamw": 0, "lion": 1, "adamax": 2, "shampoo": 3, "muon": 3}


def slot_row(slot: Slot, first_chunk: int) -> list[int]:
    def address(name: str) -> int:
        return _address(slot.state[name]) if name in slot.state else 0

    return [
        _address(slot.weight),
        address("remainder"),
        address("exp_avg"),
        address("exp_avg_sq") or address("exp_inf"),
        address("max_exp_avg_sq"),
        address("last_grad"),
        address("step"),
        slot.weight.numel(),
        math.prod(slot.shape),
        *slot.place,
        slot.rule,
        first_chunk,
    ]


def slot_rows(slots: Sequence[Slot], chunk: int) -> tuple[list[list[int]], int]:
    """The rows, and how many chunks of at most `chunk` elements the slots make in all."""
    rows, chunks = [], 0
    for slot in slots:
        rows.append(slot_row(slot, chunks))
        chunks += -(-slot.weight.numel() // chunk)
    return rows, chunks


def rule_row(rule: Rule) -> list[float]:
    return [KIND_CODES[rule.kind], *rule[1:]]


def dtype_codes(slot: Slot, grad_dtype: torch.dtype) -> tuple[int, int, int]:
    """Of the weight, the gradient and the moments."""
    dtypes = slot.weight.dtype, grad_dtype, slot.state["exp_avg"].dtype
    return DTYPE_CODES[dtypes[0]], DTYPE_CODES[dtypes[1]], DTYPE_CODES[dtypes[2]]


def readable(
    grads: Sequence[Tensor | None], weight: Tensor
) -> tuple[Sequence[Tensor | None], list[int], torch.dtype]:
    """The gradients as a fused kernel reads them, their addresses (-1 for None), and their type.

    That is the weights' type, or else that of the arithmetic.
    """
    dtype = weight.dtype
    if not {grad.dtype for grad in grads if grad is not None} <= {dtype}:
        dtype = compute_dtype(weight)
        grads = [None if grad is None else grad.to(dtype) for grad in grads]
    addresses = [-1 if grad is None else grad.data_ptr() for grad in grads]
    if 0 in addresses:
        grads = [g.clone() if g is not None and compat.is_implicit_zero(g) else g for g in grads]
        addresses = [-1 if grad is None else _address(grad) for grad in grads]
    return grads, addresses, dtype


def _address(tensor: Tensor) -> int:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(f"the memory of a tensor of shape {tuple(tensor.shape)} has been freed")
    return tensor.data_ptr()
