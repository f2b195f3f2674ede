"""Loads and stores of each dtype for Triton programs. bf16 is handled as bits."""

# mypy: allow-untyped-defs
# Triton reads an annotation as a type of its own, so arguments have none but constexpr.

import torch
import triton
import triton.language as tl

from dist_mars.primitives.blocks import block_size
from dist_mars.primitives.library import DTYPE_IDS

BLOCK, WARPS = tl.constexpr(block_size()), 4
# How a chunk is accessed: wide and unmasked, wide and masked, or an element at a time.
UNMASKED, ALIGNED, NARROW = map(tl.constexpr, range(3))


def positions(columns, names):
    return [tl.constexpr(columns.index(name)) for name in names.split()]


F32, F64, BF16, F16, INT8 = (
    tl.constexpr(DTYPE_IDS[dtype])
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int8)
)


@triton.jit
def _pointers(address, at, TYPE: tl.constexpr, ACCESS: tl.constexpr):
    base = address.to(tl.pointer_type(TYPE))
    if ACCESS != NARROW:  # the caller has checked this promise, which allows 16-byte accesses
        base = tl.multiple_of(base, 16)
    return base + at


@triton.jit
def read(address, at, mask, TYPE: tl.constexpr, ACCESS: tl.constexpr):
    """Loads elements, or zeros if the address is null. A branch would serialise the loads."""
    present = tl.broadcast_to(address, at.shape) != 0
    mask = present if ACCESS == UNMASKED else present & mask
    return tl.load(_pointers(address, at, TYPE, ACCESS), mask=mask, other=0)


@triton.jit
def write(address, at, mask, x, ACCESS: tl.constexpr):
    tl.store(_pointers(address, at, x.dtype, ACCESS), x, mask=None if ACCESS == UNMASKED else mask)


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load(address, at, mask, D: tl.constexpr, ACCESS: tl.constexpr):
    if D == BF16:
        x = float_of(read(address, at, mask, tl.int16, ACCESS).to(tl.int32) << 16)
    elif D == F16:
        x = read(address, at, mask, tl.float16, ACCESS).to(tl.float32)
    elif D == F64:
        x = read(address, at, mask, tl.float64, ACCESS)
    else:
        x = read(address, at, mask, tl.float32, ACCESS)
    return x


@triton.jit
def roundable(x):
    return tl.where(x != x, 0x7FC00000, bits_of(x))


@triton.jit
def store(address, at, mask, x, noise, D: tl.constexpr, ACCESS: tl.constexpr):
    """Stores `x` as dtype D. Rounds bf16 up with the probability that 16 bits of `noise` give."""
    if D == BF16:
        write(address, at, mask, ((roundable(x) + noise) >> 16).to(tl.int16), ACCESS)
    else:
        write(address, at, mask, x, ACCESS)


@triton.jit
def nearest(x):
    """Returns the noise with which `store` rounds to the nearest bf16."""
    return 0x7FFF + ((bits_of(x) >> 16) & 1)


@triton.jit
def hashed(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
