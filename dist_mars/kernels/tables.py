"""Flattens operands and rules into the tables of numbers that the fused kernels read.

The Triton programs take their columns from the names here, and a test checks cpu.cpp's structs.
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
from dist_mars.primitives.library import DTYPE_IDS
from dist_mars.primitives.strides import merged_dims

KINDS = ("adamw", "lion", "adamax", "momentum_only")
ADDRESSES = (
    "weight", "remainder", "m", "v", "max_v", "last", "step",
    "m_scales", "v_scales", "max_v_scales", "last_scales",
)  # fmt: skip
# For 8-bit state, and else 0: a row's length, and how to find an element in a weight that is not
# contiguous, seen as three dimensions.
LAYOUT = ("row", "size1", "size2", "stride0", "stride1", "stride2")
PLACE = ("offset", "run", "gap", "outer_run", "outer_gap")
TENSOR_COLUMNS = (*ADDRESSES, *LAYOUT, "size", "span", "full_size", *PLACE, "rule", "first_chunk")


def _tensor_entry(tensor: Operands, first_chunk: int) -> list[int]:
    buffers = {COLUMN_OF.get(key, key): value for key, value in tensor.state.items()}
    buffers["weight"] = tensor.weight
    entry = {key: _address(buffers[key]) if key in buffers else 0 for key in (*ADDRESSES, *LAYOUT)}
    entry["size"], entry["span"] = tensor.weight.numel(), _span(tensor)
    entry["full_size"] = math.prod(tensor.shape)
    entry |= zip(PLACE, tensor.place)
    entry["rule"], entry["first_chunk"] = tensor.rule, first_chunk
    if is_quantized(tensor.state):
        entry["row"] = math.prod(tensor.weight.shape[buffers["m_scales"].dim() - 1 :])
        if not tensor.weight.is_contiguous():
            sizes, strides = zip(*[(1, 0), (1, 0), *merged_dims(tensor.weight)][-3:])
            entry |= zip(LAYOUT[1:], (*sizes[1:], *strides))
    return [entry[name] for name in TENSOR_COLUMNS]


def _span(tensor: Operands) -> int:
    """Returns the length that is cut into chunks: numel, with 8-bit blocks padded to full size."""
    if is_quantized(tensor.state):
        return tensor.state["exp_avg_scales"].numel() * block_size()
    return tensor.weight.numel()


def tensor_table(tensors: Sequence[Operands], chunk: int) -> tuple[list[int], int]:
    """Returns the flat table, and the total number of chunks of at most `chunk` elements."""
    table, chunks = [], 0
    for tensor in tensors:
        table += _tensor_entry(tensor, chunks)
        chunks += -(-_span(tensor) // chunk)
    return table, chunks


def rule_table(rules: Sequence[Rule]) -> list[float]:
    kinds = [KINDS.index(rule.kind if rule.kind in KINDS else "momentum_only") for rule in rules]
    return [float(x) for kind, rule in zip(kinds, rules) for x in (kind, *rule[1:])]


def dtype_ids(tensors: Sequence[Operands]) -> tuple[int, int]:
    """Returns the dtype ids of weights and moments. A kernel for 8-bit state also takes fp32."""
    quantized = any(is_quantized(tensor.state) for tensor in tensors)
    moments = torch.int8 if quantized else tensors[0].moments_dtype
    return DTYPE_IDS[tensors[0].weight.dtype], DTYPE_IDS[moments]


def prepare_grads(
    grads: Sequence[Tensor | None], weight: Tensor
) -> tuple[Sequence[Tensor | None], list[int], torch.dtype]:
    """Returns the gradients for a fused kernel, their addresses (-1 for None), and their dtype.

    The dtype is the weights' if every gradient has it, and otherwise the compute dtype.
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
