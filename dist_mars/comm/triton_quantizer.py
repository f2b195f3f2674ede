"""wire.cpp in Triton. A program takes a few blocks of one tensor in one slot."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_mars.comm import quantization as code
from dist_mars.comm import quantizer as wire
from dist_mars.primitives.triton_memory import (
    ALIGNED,
    BLOCK,
    F16,
    NARROW,
    WARPS,
    bits_of,
    float_of,
    hashed,
    load,
    nearest,
    on_device,
    positions,
    read,
    store,
    write,
)

RUNS, TOTAL, PER, LINE, START, KEY, STEP, CODES, SCALES, FIRST_CHUNK = positions(
    wire.COLUMNS, " ".join(wire.COLUMNS)
)
WIDTH, BLOCKS = tl.constexpr(len(wire.COLUMNS)), tl.constexpr(wire.CHUNK_BLOCKS)
WHOLES, ROWS, BOTH = map(tl.constexpr, (wire.WHOLES, wire.ROWS, wire.WHOLES + wire.ROWS))
TOP, LEAST_SCALE = tl.constexpr(code.TOP), tl.constexpr(code.LEAST_SCALE)


@triton.jit
def _even(x, ACCESS: tl.constexpr):
    """Changes nothing, but shows the compiler that accesses can be wide."""
    return x // 4 * 4 if ACCESS == ALIGNED else x


@triton.jit
def _locate(entry, owner, width, ACCESS: tl.constexpr):
    """Each block's number, and its elements' places in the whole tensor, the rows and the codes."""
    total, per = _even(tl.load(entry + TOTAL), ACCESS), _even(tl.load(entry + PER), ACCESS)
    line = _even(tl.load(entry + LINE), ACCESS)
    count = _even(tl.minimum(tl.maximum(total - owner * per, 0), per), ACCESS)
    in_run, in_line = (per // line).to(tl.uint32), ((line + BLOCK - 1) // BLOCK).to(tl.uint32)
    numbers = (tl.program_id(0) - tl.load(entry + FIRST_CHUNK)) * BLOCKS + tl.arange(0, BLOCKS)
    lines, column = numbers.to(tl.uint32) // in_line, numbers.to(tl.uint32) % in_line * BLOCK
    run = (lines // in_run).to(tl.int64)
    at = (lines % in_run).to(tl.int64) * line + column.to(tl.int64)
    size = tl.minimum(line - column.to(tl.int64), count - at)
    size = tl.where(run < tl.load(entry + RUNS), tl.maximum(size, 0), 0)
    within = tl.arange(0, BLOCK)[None, :]
    start = tl.program_id(1).to(tl.int64) * width + tl.load(entry + START)
    whole = _even(run * total + owner * per + at, ACCESS)[:, None] + within
    row = _even(start + run * count + at, ACCESS)[:, None] + within
    # Left alone, a thread would take 16 codes in a row, and floats 64 bytes from the next's.
    codes = tl.max_contiguous(_even(run * per + at, ACCESS)[:, None] + within, [1, 4])
    return numbers, size > 0, within < _even(size, ACCESS)[:, None], whole, row, codes


@triton.jit
def _encode(
    entry, owner, operands, slot, sizes, D: tl.constexpr, MODE: tl.constexpr, ACCESS: tl.constexpr
):
    numbers, inside, mask, in_whole, in_row, in_codes = _locate(entry, owner, sizes[0], ACCESS)
    if MODE == WHOLES:
        x = load(operands[0], in_whole, mask, D, ACCESS)
    else:
        x = load(operands[1], in_row, mask, D, ACCESS)
    if MODE == BOTH:
        old = load(operands[0], in_whole, mask, D, ACCESS)
        x = tl.where(bits_of(x) == bits_of(old), 0.0, x - old)
    # As integers, so that a NaN wins.
    scale = float_of(tl.max(bits_of(x) & 0x7FFFFFFF, 1)) * (1 / TOP)
    scale = tl.where(scale < LEAST_SCALE, LEAST_SCALE, scale).to(tl.float32)
    y = tl.abs(x) * (1 / scale)[:, None]
    step = tl.load(tl.load(entry + STEP).to(tl.pointer_type(tl.float32))).to(tl.uint32)
    seed = hashed(hashed((tl.load(entry + KEY) + 4 * owner + MODE).to(tl.uint32)) + step)
    keys = (numbers[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]).to(tl.uint32)
    noise = (hashed(seed + keys) >> 8).to(tl.float32) * 2.0**-24
    low = tl.floor(tl.sqrt(y))
    codes = tl.where(y - low * low > noise * (2 * low + 1), low + 1, low).to(tl.int32)
    codes = tl.where(x < 0, -codes, codes).to(tl.int8)
    write(slot + tl.load(entry + CODES), in_codes, mask, codes, ACCESS)
    write(slot + tl.load(entry + SCALES), numbers, inside, scale, NARROW)


@triton.jit
def _decode(
    entry, owner, operands, slot, sizes, D: tl.constexpr, MODE: tl.constexpr, ACCESS: tl.constexpr
):
    width, sources, stride, factor = sizes
    numbers, inside, mask, in_whole, in_row, in_codes = _locate(entry, owner, width, ACCESS)
    if MODE == ROWS:
        total = load(operands[1], in_row, mask, D, ACCESS)
    else:
        total = load(operands[0], in_whole, mask, D, ACCESS)
    end = slot + sources.to(tl.int64) * stride
    while slot < end:
        codes = read(slot + tl.load(entry + CODES), in_codes, mask, tl.int8, ACCESS).to(tl.float32)
        scale = read(slot + tl.load(entry + SCALES), numbers, inside, tl.float32, NARROW)
        value = codes * tl.abs(codes) * scale[:, None]
        total = tl.where(value == 0, total, total + value)
        slot += stride
    total *= factor
    result = total.to(tl.float16) if D == F16 else total
    if MODE == WHOLES:
        store(operands[0], in_whole, mask, result, nearest(total), D, ACCESS)
    else:
        store(operands[1], in_row, mask, result, nearest(total), D, ACCESS)


# Triton would compile again for each size that is 1, or a multiple of 16.
@triton.jit(do_not_specialize=["rows", "slots", "width", "slot_bytes", "stride", "sources"])
def transcode(
    table, tensor_of, owners, wholes, rows: tl.int64, slots: tl.int64, width: tl.int64,
    slot_bytes: tl.int64, stride: tl.int64, sources: tl.int64, factor,
    ENCODE: tl.constexpr, D: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    i = tl.load(tensor_of + tl.program_id(0)).to(tl.int64)
    entry, owner = table + i * WIDTH, tl.load(owners + tl.program_id(1))
    rows = rows.to(tl.int64)
    whole = rows if MODE == ROWS else tl.load(wholes + i)
    slot = slots.to(tl.int64) + tl.program_id(1).to(tl.int64) * slot_bytes
    lengths = tl.load(entry + TOTAL) | tl.load(entry + LINE) | tl.load(entry + START) | width
    sizes = width, sources, stride, factor
    BODY: tl.constexpr = _encode if ENCODE else _decode
    if (lengths & 3 | (whole | rows) & 15) == 0:
        BODY(entry, owner, (whole, rows), slot, sizes, D, MODE, ALIGNED)
    else:
        BODY(entry, owner, (whole, rows), slot, sizes, D, MODE, NARROW)


class Launcher:
    def __init__(self, table: Tensor, chunks: int) -> None:
        first_chunks = table.view(-1, len(wire.COLUMNS))[:, -1].contiguous()
        each = torch.arange(chunks, device=table.device)
        self._tensor_of = torch.searchsorted(first_chunks, each, right=True, out_int32=True) - 1
        self._launchers: dict[tuple, Any] = {}

    def __call__(self, job: wire.Job) -> None:
        grid, constants = (
            (len(self._tensor_of), job.slot_count, 1),
            (job.sources < 0, job.dtype, job.mode),
        )
        args = (
            job.table, self._tensor_of, job.owners, job.wholes, job.rows.data_ptr(),
            job.slots.data_ptr(), job.width, job.slot_bytes, job.slot_count * job.slot_bytes,
            job.sources, job.factor, *constants,
        )  # fmt: skip
        with on_device(job.table.device):
            if launcher := self._launchers.get((grid, constants)):
                launcher(*args)
            # A fused multiply-add on one rank and not on another would part the replicas.
            elif compiled := transcode[grid](*args, num_warps=WARPS, enable_fp_fusion=False):
                self._launchers[grid, constants] = compiled[grid]
