"""fp32 arithmetic on 16-bit storage: master weights and stochastic rounding. Scriptable.

lanes.h and triton_tiles.py do the same bit for bit.
"""

import torch
from torch import Tensor

from dist_mars.primitives.hashing import hashed


def compute_dtype(weight: Tensor) -> torch.dtype:
    return torch.float64 if weight.dtype == torch.float64 else torch.float32


def bits_of(x: Tensor) -> Tensor:
    # TorchScript takes x.view(torch.int32) for a shape; this overload is not ambiguous.
    return torch.ops.aten.view_copy(x, dtype=torch.int32)


def float_of(bits: Tensor) -> Tensor:
    return torch.ops.aten.view_copy(bits, dtype=torch.float32)


def master_weight(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """Returns the fp32 value that a 16-bit weight and its remainder stand for.

    Unlike a master copy, a remainder stays valid when the user overwrites the weights.
    """
    if remainder is None:
        return weight
    if weight.dtype == torch.float16:
        # A remainder that does not round away belongs to a weight that has been replaced.
        master = weight.float() + remainder
        return torch.where(master.half() == weight, master, weight.float())
    # Under a weight that was set to zero or infinity, an old remainder could make a NaN.
    p = weight.float()
    return float_of(bits_of(p) + remainder.int() * (p + p != p))


def split_weight(master: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the nearest weight of `dtype`, and the remainder that it leaves out."""
    if dtype == torch.float16:
        weight = master.half()
        return weight, master - weight.float()
    bits = bits_of(_clear_nan_payload(master))
    high = (bits + 0x8000) & -0x10000
    return float_of(high).to(dtype), (bits - high).short()


def _clear_nan_payload(x: Tensor) -> Tensor:
    """Clears NaN payloads. CUDA sets every payload bit, so rounding would carry into the sign."""
    return torch.where(x.isnan(), float("nan"), x)


def rounding_noise(weight: Tensor, place: list[int], step: Tensor) -> Tensor:
    """Returns 32 random bits per element, hashed from the step and its index in the full tensor."""
    offset, run, gap, outer_run, outer_gap = place
    i = torch.arange(weight.numel(), device=weight.device)
    x = offset + i + torch.div(i, run, rounding_mode="floor") * gap
    x = x + torch.div(i, outer_run, rounding_mode="floor") * outer_gap
    x = hashed(x + step.long() * 0x61C88647)
    return x.as_strided(weight.shape, torch.empty_like(weight).stride())


def round_stochastically(x: Tensor, noise: Tensor) -> Tensor:
    """Rounds to bf16 without bias, using the low 16 bits of `noise`."""
    bits = bits_of(_clear_nan_payload(x)) + (noise & 0xFFFF).int()
    return float_of(bits & -0x10000).to(torch.bfloat16)
