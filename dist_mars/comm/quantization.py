"""The 8-bit code in which gradients and updates travel. wire.cpp and triton_wire.py do the same.

A code q stands for q * |q| * scale, with a scale for each block, as in the matrix types' 8-bit
momentum. A trained model has columns that dwarf their neighbours, and a linear code would leave
those little but noise, which Newton-Schulz then blows up.
"""

import torch
from torch import Tensor

from dist_mars.primitives.hashing import hashed

TOP = 16128.9  # just short of 127 ** 2, so that no rounding error can carry a code out of range
LEAST_SCALE = 2.0**-120  # whose reciprocal is finite


def noise_for(key: int, step: Tensor, count: int) -> Tensor:
    """Uniform numbers below 1, from the tensor's stored step, so that a resume draws them again."""
    seed = hashed(hashed(step.new_full((), key, dtype=torch.int64)) + step.long())
    return (hashed(seed + torch.arange(count, device=step.device)) >> 8).float() * 2.0**-24


def encoded(blocks: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales. A block with an inf or a NaN has such a scale, and decodes to NaN."""
    scales = (blocks.abs().amax(-1, keepdim=True) * (1 / TOP)).clamp(min=LEAST_SCALE)
    y = (blocks.abs() * scales.reciprocal()).nan_to_num(0)
    low = y.sqrt().floor()
    # Between the two neighbouring values, not their roots, or the noise would be biased.
    codes = low + (y - low * low > noise * (2 * low + 1))
    return codes.copysign(blocks).to(torch.int8), scales


def decoded(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float() * codes.float().abs() * scales
