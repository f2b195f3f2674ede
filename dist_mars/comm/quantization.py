"""The 8-bit format in which tensors travel. quantizer.cpp and triton_quantizer.py do the same.

A quantized value q stands for q * |q| * scale, with a scale for each block. A trained model has
columns that dwarf their neighbours. A linear format would leave those neighbours little but noise,
which Newton-Schulz then blows up.
"""

import torch
from torch import Tensor

from dist_mars.primitives.hashing import hashed

TOP = 16128.9  # just short of 127 ** 2, so that no rounding error can carry a value out of range
LEAST_SCALE = 2.0**-120  # whose reciprocal is finite


def rounding_noise(key: int, counter: Tensor, count: int) -> Tensor:
    """Returns uniform numbers below 1, which follow from `key` and `counter` alone."""
    seed = hashed(hashed(counter.new_full((), key, dtype=torch.int64)) + counter.long())
    return (hashed(seed + torch.arange(count, device=counter.device)) >> 8).float() * 2.0**-24


def magnitude(weight: Tensor) -> Tensor:
    """Returns the power of two, 1 or more, in units of which a weight's update is quantized.

    Otherwise the decay of one huge weight, such as a mask's, would set its whole block's scale.
    """
    return (weight.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(1, 2.0**126)


def quantize(blocks: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 values and scales. A block with an inf or a NaN dequantizes to NaN."""
    scales = (blocks.abs().amax(-1, keepdim=True) * (1 / TOP)).clamp(min=LEAST_SCALE)
    y = (blocks.abs() * scales.reciprocal()).nan_to_num(0)
    low = y.sqrt().floor()
    # Rounds between the two neighbouring values, not their roots, or the noise would be biased.
    values = low + (y - low * low > noise * (2 * low + 1))
    return values.copysign(blocks).to(torch.int8), scales


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * values.float().abs() * scales
