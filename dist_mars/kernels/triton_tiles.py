"""Locates a Triton program's elements, and reads and writes weights.

W, G and S are the dtype ids of weights, gradients and moments. bf16 is handled as bits, as in
precision.py.
"""

# mypy: allow-untyped-defs
# Triton reads an annotation as a type of its own, so arguments have none but constexpr.

import triton
import triton.language as tl

from dist_mars.kernels.tables import PLACE, TENSOR_COLUMNS
from dist_mars.primitives.triton_memory import (
    ALIGNED,
    BF16,
    BLOCK,
    F16,
    F32,
    INT8,
    NARROW,
    UNMASKED,
    bits_of,
    float_of,
    hashed,
    load,
    positions,
    read,
    roundable,
    store,
    write,
)

# Four elements a thread in small programs did best on an H200: larger ones lose to the registers.
TILE = tl.constexpr(512)
CHUNK = tl.constexpr(8 * 1024)
# The tile where accesses are masked and narrow, which takes more registers for each element.
TAIL = tl.constexpr(128)
# 8-bit state takes more elements a thread, which share the work on their block's scales.
INT8_TILE, PART = tl.constexpr(2048), tl.constexpr(32)
INT8_REGISTERS = 168  # three programs then share an SM; at 128, values spill
WEIGHT, REMAINDER, STEP, SIZE, SPAN, FIRST_CHUNK = positions(
    TENSOR_COLUMNS, "weight remainder step size span first_chunk"
)
OFFSET, RUN, GAP, OUTER_RUN, OUTER_GAP = positions(TENSOR_COLUMNS, " ".join(PLACE))
ROW, SIZE1, SIZE2, STRIDE0, STRIDE1, STRIDE2 = positions(
    TENSOR_COLUMNS, "row size1 size2 stride0 stride1 stride2"
)
TENSOR_WIDTH = tl.constexpr(len(TENSOR_COLUMNS))


@triton.jit
def locate(table, grads, owners):
    """Returns this program's tensor: its index, its table entry and its gradient's address."""
    i = tl.load(owners + tl.program_id(0).to(tl.int64)).to(tl.int64)
    return i, table + i * TENSOR_WIDTH, tl.load(grads + i)


@triton.jit
def on_chunk(
    BODY: tl.constexpr, entry, addresses, args, W: tl.constexpr, G: tl.constexpr, S: tl.constexpr
):
    """Runs BODY with the widest access that this chunk, and the other `addresses`, allow."""
    begin = (tl.program_id(0).to(tl.int64) - tl.load(entry + FIRST_CHUNK)) * CHUNK
    end = tl.minimum(begin + CHUNK, tl.load(entry + SPAN))
    for column in tl.static_range(STEP):
        addresses |= tl.load(entry + column)
    aligned, full = (addresses & 15) == 0, begin + CHUNK <= tl.load(entry + SIZE)
    # Small tensors keep fp32 state, and share the launch of the 8-bit ones.
    PLAIN: tl.constexpr = F32 if S == INT8 else S
    if S == INT8 and tl.load(entry + ROW) != 0:
        row, aligned = tl.load(entry + ROW), aligned & (tl.load(entry + SIZE2) == 0)
        if aligned & full & (row % BLOCK == 0):
            BODY(entry, begin, end, args, W, G, INT8, UNMASKED)
        elif aligned & (row % 4 == 0):
            BODY(entry, begin, end, args, W, G, INT8, ALIGNED)
        else:
            BODY(entry, begin, end, args, W, G, INT8, NARROW)
    elif aligned & full:
        BODY(entry, begin, end, args, W, G, PLAIN, UNMASKED)
    else:
        BODY(entry, begin, end, args, W, G, PLAIN, NARROW)


@triton.jit
def shape_of(entry, begin, ACCESS: tl.constexpr):
    """Loads what `tile_at` needs, once. After each store the compiler would load it again."""
    size, row = tl.load(entry + SIZE), tl.load(entry + ROW)
    if ACCESS == ALIGNED:  # changes nothing, but shows the compiler that accesses can be wide
        size, row = size // 4 * 4, row // 4 * 4
    in_row = tl.maximum((row + BLOCK - 1) // BLOCK, 1)
    return size, row, in_row, begin // BLOCK // in_row, tl.load(entry + SPAN) // BLOCK


@triton.constexpr_function
def tile_size(widest, state, access):
    """Returns the elements per tile, given the widest dtype read besides the state's."""
    if state == INT8:
        return TILE if access == NARROW else INT8_TILE
    return TAIL if access == NARROW else 2 * TILE if min(widest, state) >= BF16 else TILE


@triton.jit
def _column(entry, COLUMN: tl.constexpr):
    return tl.load(entry + COLUMN).to(tl.uint32)


@triton.jit
def tile_at(entry, shape, start, N: tl.constexpr, S: tl.constexpr, ACCESS: tl.constexpr):
    """Returns a tile of N elements: their indices in the weight, mask, and location in the state.

    With 8-bit state, `start` counts each block as full. The tile's lines are then the first part
    of every block, then the second, and so on, so that a thread holds some of each part of a block.
    """
    size, row, in_row, first_row, blocks_in_all = shape
    if S == INT8:
        lines = tl.arange(0, N // PART)[:, None]
        block = (start.to(tl.uint64) // BLOCK).to(tl.int64)
        blocks = block + lines % (N // BLOCK)
        first, length = blocks * BLOCK, BLOCK
        if ACCESS != UNMASKED:
            # Counted from the chunk's first row, so that the division is one of 32 bits.
            rows = first_row + (blocks - first_row * in_row).to(tl.uint32) // in_row.to(tl.uint32)
            first -= rows * (in_row * BLOCK - row)
            length = (tl.minimum((rows + 1) * row, size) - first).to(tl.int32)
        within = lines // (N // BLOCK) * PART + tl.arange(0, PART)[None, :]
        # Otherwise a thread takes 16 adjacent bytes, and its float loads would not coalesce.
        at = tl.max_contiguous(first + within, [1, 4])
        mask = tl.full([1, 1], 1, tl.int1) if ACCESS == UNMASKED else within < length
        scales = block + tl.arange(0, N // BLOCK)
        state = at, mask, scales, scales < blocks_in_all, first, within
        if ACCESS == NARROW and tl.load(entry + SIZE2) != 0:
            size1, size2 = _column(entry, SIZE1), _column(entry, SIZE2)
            i = at.to(tl.uint32)
            outer = i // size2 // size1 * _column(entry, STRIDE0)
            outer += i // size2 % size1 * _column(entry, STRIDE1)
            at = (outer + i % size2 * _column(entry, STRIDE2)).to(tl.int64)
    else:
        at = tl.multiple_of(start, N) + tl.arange(0, N)
        mask = at < size
        state = at, mask, at, mask, at, 0
    return at, mask, state


@triton.jit
def by_block(x):
    """Reshapes a tile of 8-bit state to (parts, blocks, elements)."""
    return tl.reshape(x, [BLOCK // PART, x.numel // BLOCK, PART])


@triton.jit
def spread(per_block):
    """Broadcasts one value per block to a tile."""
    each = tl.broadcast_to(per_block[None, :, None], [BLOCK // PART, per_block.shape[0], PART])
    return tl.reshape(each, [each.numel // PART, PART])


@triton.jit
def load_master(entry, at, mask, W: tl.constexpr, ACCESS: tl.constexpr):
    p = load(tl.load(entry + WEIGHT), at, mask, W, ACCESS)
    if W == BF16:
        low = read(tl.load(entry + REMAINDER), at, mask, tl.int16, ACCESS).to(tl.int32)
        p = float_of(bits_of(p) + tl.where(p + p != p, low, 0))
    if W == F16:
        master = p + read(tl.load(entry + REMAINDER), at, mask, tl.float32, ACCESS)
        p = tl.where(master.to(tl.float16).to(tl.float32) == p, master, p)
    return p


@triton.jit
def store_master(entry, at, mask, p, W: tl.constexpr, ACCESS: tl.constexpr):
    weight, remainder = tl.load(entry + WEIGHT), tl.load(entry + REMAINDER)
    if W == BF16:
        store(weight, at, mask, p, 0x8000, BF16, ACCESS)
        write(remainder, at, mask, roundable(p).to(tl.int16), ACCESS)
    elif W == F16:
        write(weight, at, mask, p.to(tl.float16), ACCESS)
        write(remainder, at, mask, p - p.to(tl.float16).to(tl.float32), ACCESS)
    else:
        write(weight, at, mask, p, ACCESS)


@triton.jit
def noise_constants(entry, t):
    seed = (tl.load(entry + OFFSET) + t.to(tl.int64) * 0x61C88647).to(tl.uint32)
    return seed, tl.load(entry + RUN) < tl.load(entry + SIZE)


@triton.jit
def noise_at(entry, constants, state):
    seed, has_gaps = constants
    first, within = state[4], state[5]
    x = seed + first.to(tl.uint32)
    if has_gaps:  # spares most shards the 64-bit division
        x += (first // tl.load(entry + RUN) * tl.load(entry + GAP)).to(tl.uint32)
        x += (first // tl.load(entry + OUTER_RUN) * tl.load(entry + OUTER_GAP)).to(tl.uint32)
    return hashed(x) + tl.cast(within, tl.uint32) * 0x61C88647
