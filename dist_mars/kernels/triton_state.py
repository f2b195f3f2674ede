"""Reads and writes the moments in Triton, as floats or in the 8-bit format of quantization.py.

A buffer is the addresses of its elements and of its scales. `state` comes from `tile_at`.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from dist_mars.kernels.tables import TENSOR_COLUMNS
from dist_mars.kernels.triton_tiles import by_block, spread
from dist_mars.primitives.triton_memory import (
    BF16,
    INT8,
    NARROW,
    bits_of,
    float_of,
    load,
    nearest,
    positions,
    read,
    store,
    write,
)

M, V, MAX_V, LAST = positions(TENSOR_COLUMNS, "m v max_v last")
M_SCALES, V_SCALES, MAX_V_SCALES, LAST_SCALES = positions(
    TENSOR_COLUMNS, "m_scales v_scales max_v_scales last_scales"
)
INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def buffers_of(entry):
    m = tl.load(entry + M), tl.load(entry + M_SCALES)
    v = tl.load(entry + V), tl.load(entry + V_SCALES)
    peak = tl.load(entry + MAX_V), tl.load(entry + MAX_V_SCALES)
    last = tl.load(entry + LAST), tl.load(entry + LAST_SCALES)
    return m, v, peak, last


@triton.jit
def _block_max(x):
    """Returns each block's maximum."""
    return tl.max(tl.max(by_block(x), 0), 1)


@triton.jit
def load_linear(buffer, state, S: tl.constexpr, ACCESS: tl.constexpr):
    at, mask, blocks, inside, _, _ = state
    if S == INT8:
        q = read(buffer[0], at, mask, tl.int8, ACCESS)
        x = q.to(tl.float32) * spread(read(buffer[1], blocks, inside, tl.float32, NARROW))
    else:
        x = load(buffer[0], at, mask, S, ACCESS)
    return x


@triton.jit
def _store_linear(buffer, state, x, noise, S: tl.constexpr, ACCESS: tl.constexpr):
    at, mask, blocks, inside, _, _ = state
    if S == INT8:
        # As integers, so that a NaN wins.
        scale = float_of(_block_max(bits_of(x) & 0x7FFFFFFF)) * (1 / 126.99)
        fixed = (x * spread(65536 / tl.maximum(scale, 2.0**-110))).to(tl.int32)
        write(buffer[0], at, mask, ((fixed + noise) >> 16).to(tl.int8), ACCESS)
        write(buffer[1], blocks, inside, scale, NARROW)
    else:
        store(buffer[0], at, mask, x, noise, S, ACCESS)


@triton.jit
def store_last(buffer, state, g, S: tl.constexpr, ACCESS: tl.constexpr):
    _store_linear(buffer, state, g, nearest(g) if S == BF16 else 0x8000, S, ACCESS)


@triton.jit
def load_second(buffer, state, S: tl.constexpr, ACCESS: tl.constexpr):
    at, mask, blocks, inside, _, _ = state
    if S == INT8:
        q = read(buffer[0], at, mask, tl.uint8, ACCESS).to(tl.int32)
        scale = read(buffer[1], blocks, inside, tl.int32, NARROW)
        v = float_of(spread(scale & -32) - (q << spread(scale & 31)))
    else:
        v = load(buffer[0], at, mask, S, ACCESS)
    return v


@triton.jit
def store_second(buffer, state, v, noise, S: tl.constexpr, ACCESS: tl.constexpr):
    """Stores a second moment. Returns it, as rounded if it is 8-bit, for `store_first`."""
    at, mask, blocks, inside, _, _ = state
    if S == INT8:
        bits = tl.minimum(v.to(tl.uint32, bitcast=True), INFINITY).to(tl.int32)
        high = _block_max(tl.where(mask, bits, 0))
        low = tl.min(tl.min(by_block(tl.where(mask, bits, INFINITY)), 0), 1)
        span = tl.minimum(high - low, 1 << 29)
        shift = (bits_of((span + (span >> 6)).to(tl.float32)) >> 23) - 134
        shift = tl.minimum(tl.maximum(shift, 8), 21)
        top = (high >> shift) + 1
        write(buffer[1], blocks, inside, (top << shift) + shift, NARROW)
        top, shift = spread(top), spread(shift)
        bits += (noise >> (32 - shift).to(tl.uint32)).to(tl.int32)
        q = tl.minimum(top - (bits >> shift), 255)
        write(buffer[0], at, mask, q.to(tl.uint8), ACCESS)
        v = float_of((top - q) << shift)
    else:
        store(buffer[0], at, mask, v, (noise >> 16).to(tl.int32), S, ACCESS)
    return v


@triton.jit
def _unit_bits(v, is_square):
    """Returns the bits of the first moment's unit: a power of two near sqrt(v), or near v."""
    shift, bias = tl.where(is_square, 1, 0), tl.where(is_square, 0x1FC00000, 0x800000)
    return ((bits_of(v) >> shift) + bias) & INFINITY


@triton.jit
def load_moments(m_buffer, v_buffer, state, is_square, S: tl.constexpr, ACCESS: tl.constexpr):
    m, v = load_linear(m_buffer, state, S, ACCESS), load_second(v_buffer, state, S, ACCESS)
    if S == INT8:
        m *= tl.where(v_buffer[0] != 0, float_of(_unit_bits(v, is_square)), tl.abs(m))
    return m, v


@triton.jit
def store_first(
    m_buffer, v_buffer, state, m, v, noise, is_square, S: tl.constexpr, ACCESS: tl.constexpr
):
    if S == INT8:
        if v_buffer[0] != 0:
            m *= float_of(0x7F000000 - _unit_bits(v, is_square))
        else:
            m = tl.where(m < 0, -1.0, 1.0) * tl.sqrt(tl.abs(m))
    _store_linear(m_buffer, state, m, (noise & 0xFFFF).to(tl.int32), S, ACCESS)
