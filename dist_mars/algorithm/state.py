"""Declares the state's buffers once, for allocation, loading and the kernels. Scriptable."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_mars.algorithm.preconditioners import make_preconditioner, num_batch_dims, row_sq_shape
from dist_mars.algorithm.rule import PLACEHOLDER_RULE, Rule
from dist_mars.options import Options
from dist_mars.primitives.blocks import is_worth_quantizing, scales_shape


class Buffer(NamedTuple):
    """The description of one tensor in a parameter's state."""

    key: str
    dtype: torch.dtype
    needed: bool
    column: str  # of the fused kernels' table; empty if they never read it
    starts_as_weight: bool = False  # or else as zeros
    must_be_stored: bool = True
    # None for the weight's shape, strides and sharding. Else it is contiguous, and sharded like
    # the weight only in its first `sharded_dims` dimensions.
    shape: list[int] | None = None
    sharded_dims: int = 0
    grad_share: float = 0.0  # `momentum` is exp_avg - grad_share * last_grad


def _declare(
    weight: torch.dtype, rule: Rule, moments: torch.dtype, exact: bool, rows: tuple[list[int], int]
) -> list[Buffer]:
    is_16_bit = weight in [torch.bfloat16, torch.float16]
    full = torch.float32 if is_16_bit else weight
    remainder = torch.int16 if weight == torch.bfloat16 else torch.float32
    return [
        Buffer("exp_avg", moments, not rule.single_buffer, "m"),
        Buffer("momentum", moments, rule.single_buffer, "m", grad_share=rule.grad_share),
        Buffer("exp_avg_sq", moments, rule.kind == "adamw", "v"),
        Buffer("exp_inf", moments, rule.kind == "adamax", "v"),
        Buffer("max_exp_avg_sq", moments, rule.amsgrad, "max_v"),
        Buffer("last_grad", moments, rule.corrected and not exact, "last"),
        Buffer("row_sq", full, rule.kind == "normuon", "", shape=rows[0], sharded_dims=rows[1]),
        Buffer("remainder", remainder, is_16_bit, "remainder", must_be_stored=False),
        Buffer("prev_param", weight, exact, "", starts_as_weight=True),
    ]


def _as_stored(b: Buffer, shape: list[int]) -> list[Buffer]:
    """Splits an 8-bit buffer into values and scales. New keys stop DCP from casting them."""
    if b.dtype != torch.int8:
        return [b]
    signed, blocks = b.column in ["m", "last"], scales_shape(shape)
    values, scales = (torch.int8, torch.float32) if signed else (torch.uint8, torch.int32)
    column = b.column + "_scales"
    return [
        Buffer(
            b.key + "_codes", values, True, b.column, False, True, shape, len(shape), b.grad_share
        ),
        Buffer(b.key + "_scales", scales, True, column, False, True, blocks, len(blocks)),
    ]


def _moments_dtype(param: Tensor, state_dtype: torch.dtype | None) -> torch.dtype:
    supported = param.dtype in [torch.float32, torch.bfloat16, torch.float16]
    if state_dtype is None:
        return torch.float32 if supported else param.dtype
    if not supported:
        raise ValueError("state_dtype needs fp32, bf16 or fp16 weights")
    if state_dtype == torch.int8 and not is_worth_quantizing(list(param.shape)):
        return torch.float32
    return state_dtype


def needed_buffers(param: Tensor, rule: Rule, o: Options, exact: bool) -> list[Buffer]:
    shape, p = list(param.shape), make_preconditioner(o)
    rows = (
        (row_sq_shape(p, shape), num_batch_dims(p, shape)) if rule.kind == "normuon" else (shape, 0)
    )
    needed: list[Buffer] = []
    for buffer in _declare(param.dtype, rule, _moments_dtype(param, o.state_dtype), exact, rows):
        if buffer.needed:
            needed += _as_stored(buffer, shape)
    return needed


_ALL = [
    stored
    for moments in (torch.float32, torch.int8)
    for buffer in _declare(torch.float32, PLACEHOLDER_RULE, moments, False, ([], 0))
    for stored in _as_stored(buffer, [1, 1])
]
COLUMN_OF = {buffer.key: buffer.column for buffer in _ALL}
QUANTIZED_DTYPES = {b.key: b.dtype for b in _ALL if b.key.endswith(("_codes", "_scales"))}

SINGLE_BUFFER_KEYS = frozenset(key for key in COLUMN_OF if key.startswith("momentum"))
FIRST_MOMENTS = [key for key, column in COLUMN_OF.items() if column == "m"]


def kernel_key(key: str) -> str:
    """Returns the kernels' key for a buffer. They treat `momentum` as `exp_avg`."""
    return key.replace("momentum", "exp_avg")


def second_moment_keys() -> list[str]:
    return ["exp_avg_sq", "exp_inf"]


def unquantized_key(key: str) -> str:
    """Returns the key that a quantized buffer has when it is not quantized."""
    return key.removesuffix("_codes").removesuffix("_scales")


def new_step(weight: Tensor) -> Tensor:
    """Returns a step counter on the weight's device, so a GPU can skip a step without a sync."""
    return torch.zeros((), dtype=torch.float32, device=weight.device)
