"""Quantizes the state to 8 bits per element, with a scale for each block. Scriptable.

A second moment keeps the leading bits of its fp32 value. That is a log scale, so it never rounds
to zero. The first moment is stored divided by a power of two near the update's denominator, so
a small denominator cannot magnify its error. quantization.h and triton_state.py do the same.
"""

import torch
from torch import Tensor

from dist_mars.algorithm.precision import bits_of, float_of
from dist_mars.primitives.blocks import block_size, numel


def is_quantized(state: dict[str, Tensor]) -> bool:
    return "exp_avg_codes" in state


def dequantize(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns `state` plus a new fp32 tensor for each quantized buffer."""
    if not is_quantized(state):
        return state
    values = dict(state)
    for key in ["exp_avg_sq", "exp_inf", "max_exp_avg_sq"]:
        if key + "_codes" in state:
            values[key] = _from_log(state[key + "_codes"], state[key + "_scales"])
    m, unit = _from_linear(state["exp_avg_codes"], state["exp_avg_scales"]), _unit(values)
    values["exp_avg"] = m * (m.abs() if unit is None else unit)
    if "last_grad_codes" in state:
        values["last_grad"] = _from_linear(state["last_grad_codes"], state["last_grad_scales"])
    return values


def second_moment_floor(kind: str, beta1: float, beta2: float) -> float:
    """Returns f such that a stored second moment is at least f * m^2, or f * abs(m) for adamax.

    Where a gradient stops and beta1^2 > beta2, m over its denominator grows without bound, and
    would use up its block's range. With other betas the ratio stays under half of this limit.
    """
    if kind == "adamax":
        return 0.25
    slack = max(1 - beta1 * beta1 / max(beta2, 1e-9), (1 - beta1) / 2)
    return min(0.25, (1 - beta2) * slack / (2 * (1 - beta1) ** 2))


def quantize(values: dict[str, Tensor], dim: int, noise: Tensor, floor: float) -> dict[str, Tensor]:
    """Returns `values` with the moments and last_grad quantized. Rows start at dimension `dim`."""
    noise = _noise_by_block(noise, dim)
    result: dict[str, Tensor] = {}
    rounded: dict[str, Tensor] = {}
    for key, value in values.items():
        if key in ["exp_avg_sq", "exp_inf", "max_exp_avg_sq"]:
            if key != "max_exp_avg_sq":
                size = values["exp_avg"].abs()
                value = value.maximum(floor * size if key == "exp_inf" else floor * size * size)
            quantized, scales = _to_log(value, dim, noise)
            result[key + "_codes"], result[key + "_scales"] = quantized, scales
            rounded[key] = _from_log(quantized, scales)
        elif key == "last_grad":
            result.update(quantize_last_grad(value, dim))
        elif key != "exp_avg":
            result[key] = value
    if "exp_avg" in values:
        m, unit = values["exp_avg"], _unit(rounded)
        # Without a second moment, a square root gives small values more of the levels.
        m = m.sign() * m.abs().sqrt() if unit is None else m / unit
        result["exp_avg_codes"], result["exp_avg_scales"] = _to_linear(m, dim, noise & 0xFFFF)
    return result


def quantize_last_grad(g: Tensor, dim: int) -> dict[str, Tensor]:
    """Quantizes to the nearest value. last_grad is overwritten, so its errors cannot add up."""
    quantized, scales = _to_linear(g, dim, torch.full([1], 0x8000, device=g.device))
    return {"last_grad_codes": quantized, "last_grad_scales": scales}


def _noise_by_block(noise: Tensor, dim: int) -> Tensor:
    """Derives each block's noise from its first element's, so kernels hash once per block."""
    rows = noise.flatten(dim)
    within = torch.arange(rows.size(-1), device=noise.device) % block_size()
    each = _spread(rows[..., :: block_size()], rows) + within * 0x61C88647
    return each.reshape(noise.shape) & 0xFFFFFFFF


def _unit(values: dict[str, Tensor]) -> Tensor | None:
    """Returns the power of two that the first moment is stored divided by, if there is one."""
    if "exp_avg_sq" in values:
        return float_of(((bits_of(values["exp_avg_sq"]) >> 1) + 0x1FC00000) & 0x7F800000)
    if "exp_inf" in values:
        return float_of((bits_of(values["exp_inf"]) + 0x800000) & 0x7F800000)
    return None


def _to_linear(x: Tensor, dim: int, noise: Tensor) -> tuple[Tensor, Tensor]:
    # Just short of 127, so that no rounding error can carry a value out of range.
    scales = _in_blocks(x.abs(), dim).amax(-1) * (1 / 126.99)
    fixed = (x * _spread(scales.clamp(min=2.0**-110).reciprocal() * 65536, x)).int()
    return ((fixed + noise) >> 16).to(torch.int8).contiguous(), scales


def _from_linear(quantized: Tensor, scales: Tensor) -> Tensor:
    return quantized * _spread(scales, quantized)


def _to_log(x: Tensor, dim: int, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes on a log scale: a value counts steps of 2^shift down from its block's top.

    The shift is the least that spans the block, up to four steps an octave. What lies lower, more
    than 2^63 below the top, is raised. A scale is the top's bits, with the shift in the last five.
    """
    bits = (bits_of(x).long() & 0xFFFFFFFF).clamp(max=0x7F800000)  # NaN becomes inf
    low, high = torch.aminmax(_in_blocks(bits, dim), dim=-1)
    span = (high - low).clamp(max=1 << 29)
    shift = ((bits_of((span + (span >> 6)).float()) >> 23) - 134).clamp(8, 21).long()
    top, each = (high >> shift) + 1, _spread(shift, x)
    steps = _spread(top, x) - ((bits + (noise >> (32 - each))) >> each)
    return steps.clamp(max=255).to(torch.uint8), ((top << shift) + shift).int()


def _from_log(quantized: Tensor, scales: Tensor) -> Tensor:
    each = _spread(scales, quantized)
    return float_of((each & -32) - (quantized.int() << (each & 31)))


def _in_blocks(x: Tensor, dim: int) -> Tensor:
    """Splits rows into blocks. Padding repeats the last element, so min and max do not change."""
    rows = x.flatten(dim)
    blocks = (rows.size(-1) + block_size() - 1) // block_size()
    at = torch.arange(blocks * block_size(), device=x.device).clamp(max=rows.size(-1) - 1)
    return rows.index_select(-1, at).unflatten(-1, [blocks, block_size()])


def _spread(per_block: Tensor, like: Tensor) -> Tensor:
    """Broadcasts one value per block to the elements of `like`."""
    length = numel(list(like.shape[per_block.dim() - 1 :]))
    return per_block.repeat_interleave(block_size(), -1)[..., :length].reshape(like.shape)
