"""Operands and rules as rows of numbers.

The Triton programs take their columns from the names here, and a test holds cpu.cpp to them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dist_mars.algorithm.precision import compute_dtype
from dist_mars.algorithm.quantization import is_quantized
from dist_mars.algorithm.rule import Rule
from dist_mars.algorithm.state import COLUMN_OF
from dist_mars.compat import private
from dist_mars.kernels.base import Operands
from dist_mars.primitives.blocks import block_size
from dist_mars.primitives.library import DTYPE_CODES
from dist_mars.primitives.strides import merged_dims

KINDS = ("adamw", "lion", "adamax", "momentum_only")
ADDRESSES = (
    "weight", "remainder", "m", "v", "max_v", "last", "step",
    "m_scales", "v_scales", "max_v_scales", "last_scales",
)  # fmt: skip
# For 8-bit state, and else 0: a row's length, and how to find an element in a weight that is not
# contiguous, seen as three dimensions.
CODED = ("row", "size1", "size2", "stride0", "stride1", "stride2")
PLACE = ("offset", "run", "gap", "outer_run", "outer_gap")
TENSOR_COLUMNS = (
    *ADDRESSES, *CODED, "size", "span", "whole_size", *PLACE, "rule", "first_chunk",
)  # fmt: skip


def tensor_row(tensor: Operands, first_chunk: int) -> list[int]:
    held = {COLUMN_OF.get(key, key): value for key, value in tensor.state.items()}
    held["weight"] = tensor.weight
    row = {name: _address(held[name]) if name in held else 0 for name in (*ADDRESSES, *CODED)}
    row["size"], row["span"] = tensor.weight.numel(), _span(tensor)
    row["whole_size"] = math.prod(tensor.shape)
    row |= zip(PLACE, tensor.place)
    row["rule"], row["first_chunk"] = tensor.rule, first_chunk
    if is_quantized(tensor.state):
        row["row"] = math.prod(tensor.weight.shape[held["m_scales"].dim() - 1 :])
        if not tensor.weight.is_contiguous():
            sizes, strides = zip(*[(1, 0), (1, 0), *merged_dims(tensor.weight)][-3:])
            row |= zip(CODED[1:], (*sizes[1:], *strides))
    return [row[name] for name in TENSOR_COLUMNS]


def _span(tensor: Operands) -> int:
    """What is cut into chunks: the elements, where every block of 8-bit state counts as full."""
    if is_quantized(tensor.state):
        return tensor.state["exp_avg_scales"].numel() * block_size()
    return tensor.weight.numel()


def tensor_rows(tensors: Sequence[Operands], chunk: int) -> tuple[list[list[int]], int]:
    """The rows, and how many chunks of at most `chunk` elements the tensors make in all."""
    rows, chunks = [], 0
    for tensor in tensors:
        rows.append(tensor_row(tensor, chunks))
        chunks += -(-_span(tensor) // chunk)
    return rows, chunks


def rule_row(rule: Rule) -> list[float]:
    return [KINDS.index(rule.kind) if rule.kind in KINDS else len(KINDS) - 1, *rule[1:]]


def dtype_codes(tensors: Sequence[Operands]) -> tuple[int, int]:
    """Of the weights and the moments. A kernel for 8-bit state takes fp32 state too."""
    coded = any(is_quantized(tensor.state) for tensor in tensors)
    moments = torch.int8 if coded else tensors[0].moments_dtype
    return DTYPE_CODES[tensors[0].weight.dtype], DTYPE_CODES[moments]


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
    addresses = addresses_of(grads)
    if 0 in addresses:
        grads = [g.clone() if g is not None and private.is_implicit_zero(g) else g for g in grads]
        addresses = [-1 if grad is None else _address(grad) for grad in grads]
    return grads, addresses, dtype


def addresses_of(tensors: Sequence[Tensor | None]) -> list[int]:
    return [-1 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _address(tensor: Tensor) -> int:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(f"the memory of a tensor of shape {tuple(tensor.shape)} has been freed")
    return tensor.data_ptr()
