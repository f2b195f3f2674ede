"""update.py's functions as Triton programs over the tables of tables.py.

A program takes one chunk of one tensor, so a launch covers any number of tensors.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from dist_mars.algorithm import clip
from dist_mars.algorithm.rule import Rule
from dist_mars.kernels.tables import KINDS, TENSOR_COLUMNS
from dist_mars.kernels.triton_state import (
    buffers_of,
    load_linear,
    load_moments,
    load_second,
    store_first,
    store_last,
    store_second,
)
from dist_mars.kernels.triton_tiles import (
    CHUNK,
    FIRST_CHUNK,
    PART,
    SPAN,
    STEP,
    TENSOR_WIDTH,
    TILE,
    by_block,
    load_master,
    locate,
    noise_at,
    noise_constants,
    on_chunk,
    shape_of,
    store_master,
    tile_at,
    tile_size,
)
from dist_mars.primitives.triton_memory import (
    BF16,
    BLOCK,
    F32,
    F64,
    INT8,
    load,
    nearest,
    positions,
    store,
)

ADAMW, ADAMAX, MOMENTUM_ONLY = positions(KINDS, "adamw adamax momentum_only")
RULE, FULL_SIZE = positions(TENSOR_COLUMNS, "rule full_size")
KIND, CORRECT_FIRST, CAUTION, SIGN, K, CLIP, BETA1, BETA2, EPS, L2, DECAY, LR = positions(
    Rule._fields, "kind correct_first_step caution sign k clip beta1 beta2 eps l2 decay lr"
)
CAUTIOUS_DECAY, GRAD_SHARE, FLOOR = positions(Rule._fields, "cautious_decay grad_share floor")
GG, GL, LL, USED, SCALE, AGREE = map(
    tl.constexpr, (clip.GG, clip.GL, clip.LL, clip.USED, clip.SCALE, clip.AGREE)
)
RULE_WIDTH = tl.constexpr(len(Rule._fields))
SUMS_WIDTH, NO_GRADIENT = tl.constexpr(clip.COLUMNS), tl.constexpr(clip.no_gradient())
# Columns of the factors that `prepare` works out.
ACTIVE, G_FACTOR, K_NOW, C_FACTOR, GAIN, UNBIAS2, T, FACTORS_WIDTH = map(tl.constexpr, range(8))


@triton.jit
def _sum_parts(x, S: tl.constexpr):
    """Adds up the parts of each 8-bit block, to save registers."""
    return tl.sum(by_block(x), 0) if S == INT8 else x


@triton.jit
def _measure_chunk(
    entry, begin, end, args, W: tl.constexpr, G: tl.constexpr, S: tl.constexpr, ACCESS: tl.constexpr
):
    # fp64 throughout: with a large k the clip's norm is a small difference of these sums, which
    # fp32 loses even within a tile, and fp32 squares overflow.
    grad, out = args
    shape, last_buffer = shape_of(entry, begin, ACCESS), buffers_of(entry)[3]
    N: tl.constexpr = tile_size(G, S, ACCESS)
    gg = tl.zeros([N // BLOCK, PART] if S == INT8 else [N], tl.float64)
    gl, ll = gg, gg
    for tile in range(CHUNK // N):
        start = begin + tile * N
        if start < end:
            at, mask, state = tile_at(entry, shape, start, N, S, ACCESS)
            g = load(grad, at, mask, G, ACCESS).to(tl.float64)
            last = load_linear(last_buffer, state, S, ACCESS).to(tl.float64)
            gg += _sum_parts(g * g, S)
            gl += _sum_parts(g * last, S)
            ll += _sum_parts(last * last, S)
    tl.store(out, tl.sum(gg))
    tl.store(out + 1, tl.sum(gl))
    tl.store(out + 2, tl.sum(ll))


@triton.jit
def measure(table, grads, owners, partials, G: tl.constexpr, S: tl.constexpr):
    _, entry, grad = locate(table, grads, owners)
    out = partials + tl.program_id(0).to(tl.int64) * 3
    if grad != -1:
        on_chunk(_measure_chunk, entry, grad, (grad, out), F32, G, S)


@triton.jit
def add_up(table, grads, partials, sums, COUNTS: tl.constexpr):
    """Adds up the partial sums of a tensor's chunks in a fixed order. One program per tensor."""
    i = tl.program_id(0).to(tl.int64)
    entry, totals = table + i * TENSOR_WIDTH, sums + i * SUMS_WIDTH
    if tl.load(grads + i) != -1:
        first = tl.load(entry + FIRST_CHUNK)
        end = first + (tl.load(entry + SPAN) + CHUNK - 1) // CHUNK
        for column in tl.static_range(1 if COUNTS else 3):
            total, start = tl.zeros([TILE], tl.float64), first
            while start < end:
                chunks = start + tl.arange(0, TILE)
                total += tl.load(partials + chunks * 3 + column, mask=chunks < end, other=0)
                start += TILE
            tl.store(totals + (AGREE if COUNTS else column), tl.sum(total))
        if not COUNTS:
            tl.store(totals + USED, 1.0)
            tl.store(totals + SCALE, 1.0)


@triton.jit
def _power(beta, t):
    return tl.where(beta > 0, tl.exp(t * tl.log(tl.where(beta > 0, beta, 1.0))), 0.0)


@triton.jit
def prepare(table, grads, rules, sums, factors, ADVANCE: tl.constexpr):
    """Computes the factors that all of a tensor's elements share. One program per tensor."""
    i = tl.program_id(0).to(tl.int64)
    entry, totals = table + i * TENSOR_WIDTH, sums + i * SUMS_WIDTH
    out, numel = factors + i * FACTORS_WIDTH, tl.load(entry + FULL_SIZE)
    rule = rules + tl.load(entry + RULE) * RULE_WIDTH
    step = tl.load(entry + STEP).to(tl.pointer_type(tl.float32))
    t = tl.load(step).to(tl.float64) + 1
    active = (tl.load(grads + i) != -1) & (tl.load(totals + USED) > 0)

    scale = tl.load(totals + SCALE) * tl.load(rule + SIGN)
    k = tl.where((t > 1) | (tl.load(rule + CORRECT_FIRST) != 0), tl.load(rule + K), 0.0)
    # Divides twice, because a literal is fp32, in which NO_GRADIENT's square would underflow.
    unknown = tl.load(totals + LL) / NO_GRADIENT / NO_GRADIENT == numel.to(tl.float64)
    k = tl.where(unknown, 0.0, k)
    a, limit = scale * (1 + k), tl.load(rule + CLIP)
    norm_squared = a * a * tl.load(totals + GG) - 2 * a * k * tl.load(totals + GL)
    excess = (norm_squared + k * k * tl.load(totals + LL)) / (limit * limit)
    unclipped = (excess < 1) | (limit == float("inf"))
    agreeing = tl.load(totals + AGREE) / tl.maximum(numel, 1).to(tl.float64)
    # In thousandths, because a literal 1e-3 would be rounded to fp32.
    mean = tl.where(tl.load(rule + CAUTION) != 0, tl.maximum(agreeing * 1000, 1.0) / 1000, 1.0)

    tl.store(out + ACTIVE, active.to(tl.float64))
    tl.store(out + G_FACTOR, scale)
    tl.store(out + K_NOW, k)
    tl.store(out + C_FACTOR, 1 / tl.sqrt(tl.where(unclipped, 1.0, excess)))
    tl.store(out + GAIN, 1 / (1 - _power(tl.load(rule + BETA1), t)) / mean)
    tl.store(out + UNBIAS2, 1 / (1 - _power(tl.load(rule + BETA2), t)))
    tl.store(out + T, t)
    if ADVANCE:
        tl.store(step, t.to(tl.float32), mask=active)


@triton.jit
def _momentum_constants(rule, f, real: tl.constexpr):
    beta1, l2 = tl.load(rule + BETA1), tl.load(rule + L2).to(real)
    k, clip = tl.load(f + K_NOW).to(real), tl.load(f + C_FACTOR).to(real)
    return k, clip, l2, beta1.to(real), (1 - beta1).to(real)


@triton.jit
def _momentum(p, g, last, m, corrected, k, clip, l2, beta1, rest1):
    c = tl.where(corrected, (g + k * (g - last)) * clip, g * (1 + k))
    c = tl.where(l2 != 0, c + l2 * p, c)
    return c, beta1 * m + rest1 * c


@triton.jit
def _count_chunk(
    entry, begin, end, args, W: tl.constexpr, G: tl.constexpr, S: tl.constexpr, ACCESS: tl.constexpr
):
    grad, rule, f, out = args
    real: tl.constexpr = tl.float64 if W == F64 else tl.float32
    shape, is_square = shape_of(entry, begin, ACCESS), tl.load(rule + KIND) == ADAMW
    m_buffer, v_buffer, _, last_buffer = buffers_of(entry)
    k, clip, l2, beta1, rest1 = _momentum_constants(rule, f, real)
    N: tl.constexpr = tile_size(W, S, ACCESS)
    agree, start = tl.zeros([N // BLOCK, PART] if S == INT8 else [N], tl.int32), begin
    while start < end:
        at, mask, state = tile_at(entry, shape, start, N, S, ACCESS)
        start += N
        g = load(grad, at, mask, G, ACCESS) * tl.load(f + G_FACTOR).to(real)
        p = load_master(entry, at, mask, W, ACCESS) if l2 != 0 else g  # only L2 decay needs it
        m = load_moments(m_buffer, v_buffer, state, is_square, S, ACCESS)[0]
        last = load_linear(last_buffer, state, S, ACCESS)
        m = _momentum(p, g, last, m, last_buffer[0] != 0, k, clip, l2, beta1, rest1)[1]
        agree += _sum_parts((m * g > 0).to(tl.int32), S)
    tl.store(out, tl.sum(agree).to(tl.float64))


@triton.jit
def count(
    table, grads, owners, rules, factors, partials,
    W: tl.constexpr, G: tl.constexpr, S: tl.constexpr,
):  # fmt: skip
    i, entry, grad = locate(table, grads, owners)
    rule, f = rules + tl.load(entry + RULE) * RULE_WIDTH, factors + i * FACTORS_WIDTH
    out = partials + tl.program_id(0).to(tl.int64) * 3
    if (tl.load(f + ACTIVE) != 0) & (tl.load(rule + CAUTION) != 0):
        on_chunk(_count_chunk, entry, grad, (grad, rule, f, out), W, G, S)
    else:
        tl.store(out, 0.0)


@triton.jit
def _move_constants(rule, real: tl.constexpr):
    lr, decay = tl.load(rule + LR).to(real), tl.load(rule + DECAY).to(real)
    return lr, decay, tl.where(tl.load(rule + CAUTIOUS_DECAY) != 0, 0.0, decay)


@triton.jit
def _descend(p, u, lr, decay, decay_against):
    return p - lr * (u + tl.where(u * p < 0, decay_against, decay) * tl.where(p - p == 0, p, 0.0))


@triton.jit
def _floor(v, least, S: tl.constexpr):
    """Raises an 8-bit second moment to its floor. See second_moment_floor in quantization.py."""
    return tl.maximum(v, least, propagate_nan=tl.PropagateNan.ALL) if S == INT8 else v


@triton.jit
def _apply_chunk(
    entry, begin, end, args, W: tl.constexpr, G: tl.constexpr, S: tl.constexpr, ACCESS: tl.constexpr
):
    grad, buffers, kind, caution, seeds, scale, grad_share, first, second, moving = args
    m_buffer, v_buffer, peak_buffer, last_buffer = buffers
    k, clip, l2, beta1, rest1 = first
    beta2, rest2, gain, unbias2, eps, floor = second
    lr, decay, decay_against = moving
    shape = shape_of(entry, begin, ACCESS)
    N: tl.constexpr = tile_size(W, S, ACCESS)
    start = begin
    while start < end:
        at, mask, state = tile_at(entry, shape, start, N, S, ACCESS)
        start += N
        p, g = load_master(entry, at, mask, W, ACCESS), load(grad, at, mask, G, ACCESS) * scale
        last = load_linear(last_buffer, state, S, ACCESS)
        m, v = load_moments(m_buffer, v_buffer, state, kind == ADAMW, S, ACCESS)
        noise = noise_at(entry, seeds, state) if S >= BF16 else tl.cast(0, tl.uint32)
        c, m = _momentum(p, g, last, m, last_buffer[0] != 0, k, clip, l2, beta1, rest1)
        if last_buffer[0] != 0:
            store_last(last_buffer, state, g, S, ACCESS)

        u = m
        if caution:
            u *= (m * g > 0).to(m.dtype)
        if kind == ADAMW:
            new_v = beta2 * v + rest2 * c * c
            v = store_second(v_buffer, state, _floor(new_v, floor * m * m, S), noise, S, ACCESS)
            if peak_buffer[0] != 0:
                peak = load_second(peak_buffer, state, S, ACCESS)
                new_v = tl.maximum(peak, new_v, propagate_nan=tl.PropagateNan.ALL)
                store_second(peak_buffer, state, new_v, noise, S, ACCESS)
            u = u * gain / (tl.sqrt(new_v * unbias2) + eps)
        elif kind == ADAMAX:
            new_v = tl.maximum(beta2 * v, tl.abs(c) + eps, propagate_nan=tl.PropagateNan.ALL)
            v = _floor(new_v, floor * tl.abs(m), S)
            v = store_second(v_buffer, state, v, noise, S, ACCESS)
            u = u * gain / new_v
        else:
            m = tl.where(grad_share != 0, m - grad_share * g, m)
            u = (u > 0).to(m.dtype) - (u < 0).to(m.dtype)
        store_first(m_buffer, v_buffer, state, m, v, noise, kind == ADAMW, S, ACCESS)
        if kind != MOMENTUM_ONLY:
            store_master(entry, at, mask, _descend(p, u, lr, decay, decay_against), W, ACCESS)


@triton.jit
def apply(table, grads, owners, rules, factors, W: tl.constexpr, G: tl.constexpr, S: tl.constexpr):
    i, entry, grad = locate(table, grads, owners)
    rule, f = rules + tl.load(entry + RULE) * RULE_WIDTH, factors + i * FACTORS_WIDTH
    if tl.load(f + ACTIVE) != 0:
        # The scalars come first: after a store, the compiler would have to load them again.
        real: tl.constexpr = tl.float64 if W == F64 else tl.float32
        beta2, rest2 = tl.load(rule + BETA2).to(real), (1 - tl.load(rule + BETA2)).to(real)
        scale, gain = tl.load(f + G_FACTOR).to(real), tl.load(f + GAIN).to(real)
        grad_share, eps = tl.load(rule + GRAD_SHARE).to(real), tl.load(rule + EPS).to(real)
        unbias2, floor = tl.load(f + UNBIAS2).to(real), tl.load(rule + FLOOR).to(real)
        second = beta2, rest2, gain, unbias2, eps, floor
        first, moving = _momentum_constants(rule, f, real), _move_constants(rule, real)
        kind, caution = tl.load(rule + KIND).to(tl.int32), tl.load(rule + CAUTION) != 0
        seeds = noise_constants(entry, tl.load(f + T))
        args = (
            grad,
            buffers_of(entry),
            kind,
            caution,
            seeds,
            scale,
            grad_share,
            first,
            second,
            moving,
        )
        on_chunk(_apply_chunk, entry, grad, args, W, G, S)


@triton.jit
def _write_momenta_chunk(
    entry, begin, end, args, W: tl.constexpr, G: tl.constexpr, S: tl.constexpr, ACCESS: tl.constexpr
):
    grad, rule, scale, out = args
    shape, buffers = shape_of(entry, begin, ACCESS), buffers_of(entry)
    caution, sign = tl.load(rule + CAUTION) != 0, tl.load(rule + SIGN).to(tl.float32)
    grad_share, scale = tl.load(rule + GRAD_SHARE).to(tl.float32), scale.to(tl.float32) * sign
    N: tl.constexpr = tile_size(BF16, S, ACCESS) if S == INT8 else 2 * TILE
    start = begin
    while start < end:
        at, mask, state = tile_at(entry, shape, start, N, S, ACCESS)
        start += N
        m = load_moments(buffers[0], buffers[1], state, False, S, ACCESS)[0].to(tl.float32)
        if grad_share != 0:
            m += grad_share * (load(grad, at, mask, G, ACCESS).to(tl.float32) * scale)
        if caution:
            m *= (tl.where(m < 0, -sign, sign) * load(grad, at, mask, G, ACCESS) > 0).to(tl.float32)
        store(out, at, mask, m, nearest(m), BF16, ACCESS)


@triton.jit
def write_momenta(table, grads, owners, rules, targets, sums, G: tl.constexpr, S: tl.constexpr):
    i, entry, grad = locate(table, grads, owners)
    rule, out = rules + tl.load(entry + RULE) * RULE_WIDTH, tl.load(targets + i)
    if out != -1:
        args = grad, rule, tl.load(sums + i * SUMS_WIDTH + SCALE), out
        on_chunk(_write_momenta_chunk, entry, grad | out, args, F32, G, S)


@triton.jit
def _move_chunk(
    entry, begin, end, args, W: tl.constexpr, G: tl.constexpr, S: tl.constexpr, ACCESS: tl.constexpr
):
    direction, rule, gain = args
    real: tl.constexpr = tl.float64 if W == F64 else tl.float32
    lr, decay, decay_against = _move_constants(rule, real)
    shape, start = shape_of(entry, begin, ACCESS), begin
    while start < end:
        at, mask, _ = tile_at(entry, shape, start, 2 * TILE, S, ACCESS)
        start += 2 * TILE
        p = load_master(entry, at, mask, W, ACCESS)
        u = load(direction, at, mask, G, ACCESS).to(real) * gain.to(real)
        store_master(entry, at, mask, _descend(p, u, lr, decay, decay_against), W, ACCESS)


@triton.jit
def move(table, grads, owners, rules, directions, gains, sums, W: tl.constexpr):
    i, entry, _ = locate(table, grads, owners)
    rule, direction = rules + tl.load(entry + RULE) * RULE_WIDTH, tl.load(directions + i)
    if (direction != -1) & (tl.load(sums + i * SUMS_WIDTH + USED) > 0):
        # This reads no moments, so it walks the weight in memory order, even with 8-bit state.
        on_chunk(_move_chunk, entry, direction, (direction, rule, tl.load(gains + i)), W, BF16, F32)
