"""quantizer.cpp in Triton. A program takes a few blocks of one tensor in one chunk."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_mars.comm import quantization, quantizer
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
    positions,
    read,
    store,
    write,
)

RUNS, TOTAL, SHARD, ROW, START, KEY, COUNTER, VALUES, SCALES, FIRST_PROGRAM = positions(
    quantizer.COLUMNS, " ".join(quantizer.COLUMNS)
)
WIDTH, BLOCKS = tl.constexpr(len(quantizer.COLUMNS)), tl.constexpr(quantizer.PROGRAM_BLOCKS)
FULL, BUFFERS, UPDATE = map(tl.constexpr, (quantizer.FULL, quantizer.BUFFERS, quantizer.UPDATE))
TOP, LEAST_SCALE = tl.constexpr(quantization.TOP), tl.constexpr(quantization.LEAST_SCALE)


@triton.jit
def _even(x, ACCESS: tl.constexpr):
    """Returns `x`, in a way that shows the compiler that accesses can be wide."""
    return x // 4 * 4 if ACCESS == ALIGNED else x


@triton.jit
def _locate(entry, owner, width, ACCESS: tl.constexpr):
    """Returns each block's number, and its elements' indices in the tensor, buffer and chunk."""
    total, shard = _even(tl.load(entry + TOTAL), ACCESS), _even(tl.load(entry + SHARD), ACCESS)
    row = _even(tl.load(entry + ROW), ACCESS)
    count = _even(tl.minimum(tl.maximum(total - owner * shard, 0), shard), ACCESS)
    in_run, in_row = (shard // row).to(tl.uint32), ((row + BLOCK - 1) // BLOCK).to(tl.uint32)
    numbers = (tl.program_id(0) - tl.load(entry + FIRST_PROGRAM)) * BLOCKS + tl.arange(0, BLOCKS)
    rows, column = numbers.to(tl.uint32) // in_row, numbers.to(tl.uint32) % in_row * BLOCK
    run = (rows // in_run).to(tl.int64)
    at = (rows % in_run).to(tl.int64) * row + column.to(tl.int64)
    size = tl.minimum(row - column.to(tl.int64), count - at)
    size = tl.where(run < tl.load(entry + RUNS), tl.maximum(size, 0), 0)
    within = tl.arange(0, BLOCK)[None, :]
    start = tl.program_id(1).to(tl.int64) * width + tl.load(entry + START)
    full = _even(run * total + owner * shard + at, ACCESS)[:, None] + within
    buffer = _even(start + run * count + at, ACCESS)[:, None] + within
    # Left alone, a thread would take 16 values in a row, and floats 64 bytes from the next's.
    values = tl.max_contiguous(_even(run * shard + at, ACCESS)[:, None] + within, [1, 4])
    return numbers, size > 0, within < _even(size, ACCESS)[:, None], full, buffer, values


@triton.jit
def _magnitude(weight):
    """Returns the bits of quantization.magnitude."""
    return tl.minimum(tl.maximum(bits_of(weight) & 0x7F800000, 0x3F800000), 0x7E800000)


@triton.jit
def _quantize(
    entry, owner, operands, chunk, sizes, D: tl.constexpr, MODE: tl.constexpr, ACCESS: tl.constexpr
):
    numbers, inside, mask, in_full, in_buffer, in_chunk = _locate(entry, owner, sizes[0], ACCESS)
    if MODE == FULL:
        x = load(operands[0], in_full, mask, D, ACCESS)
    else:
        x = load(operands[1], in_buffer, mask, D, ACCESS)
    if MODE == FULL + BUFFERS:
        old = load(operands[0], in_full, mask, D, ACCESS)
        x = tl.where(bits_of(x) == bits_of(old), 0.0, x - old)
        x *= float_of(0x7F000000 - _magnitude(old))
    # As integers, so that a NaN wins.
    scale = float_of(tl.max(bits_of(x) & 0x7FFFFFFF, 1)) * (1 / TOP)
    scale = tl.where(scale < LEAST_SCALE, LEAST_SCALE, scale).to(tl.float32)
    y = tl.abs(x) * (1 / scale)[:, None]
    counter = tl.load(tl.load(entry + COUNTER).to(tl.pointer_type(tl.float32))).to(tl.uint32)
    seed = hashed(hashed((tl.load(entry + KEY) + 4 * owner + MODE).to(tl.uint32)) + counter)
    keys = (numbers[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]).to(tl.uint32)
    noise = (hashed(seed + keys) >> 8).to(tl.float32) * 2.0**-24
    low = tl.floor(tl.sqrt(y))
    values = tl.where(y - low * low > noise * (2 * low + 1), low + 1, low).to(tl.int32)
    values = tl.where(x < 0, -values, values).to(tl.int8)
    write(chunk + tl.load(entry + VALUES), in_chunk, mask, values, ACCESS)
    write(chunk + tl.load(entry + SCALES), numbers, inside, scale, NARROW)


@triton.jit
def _dequantize(
    entry, owner, operands, chunk, sizes, D: tl.constexpr, MODE: tl.constexpr, ACCESS: tl.constexpr
):
    width, sources, stride, factor = sizes
    numbers, inside, mask, in_full, in_buffer, in_chunk = _locate(entry, owner, width, ACCESS)
    if MODE == BUFFERS:
        total = load(operands[1], in_buffer, mask, D, ACCESS)
    else:
        total = load(operands[0], in_full, mask, D, ACCESS)
    end = chunk + sources.to(tl.int64) * stride
    while chunk < end:
        values = read(chunk + tl.load(entry + VALUES), in_chunk, mask, tl.int8, ACCESS).to(
            tl.float32
        )
        scale = read(chunk + tl.load(entry + SCALES), numbers, inside, tl.float32, NARROW)
        value = values * tl.abs(values) * scale[:, None]
        if MODE == FULL + UPDATE:
            value *= float_of(_magnitude(total))
        total = tl.where(value == 0, total, total + value)
        chunk += stride
    total *= factor
    result = total.to(tl.float16) if D == F16 else total
    if MODE == FULL or MODE == FULL + UPDATE:
        store(operands[0], in_full, mask, result, nearest(total), D, ACCESS)
    else:
        store(operands[1], in_buffer, mask, result, nearest(total), D, ACCESS)


# Triton would compile again for each size that is 1, or a multiple of 16.
@triton.jit(do_not_specialize=["buffers", "chunks", "width", "chunk_bytes", "stride", "sources"])
def convert(
    table, tensor_of, owners, tensors, buffers: tl.int64, chunks: tl.int64, width: tl.int64,
    chunk_bytes: tl.int64, stride: tl.int64, sources: tl.int64, factor,
    QUANTIZE: tl.constexpr, D: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    i = tl.load(tensor_of + tl.program_id(0)).to(tl.int64)
    entry, owner = table + i * WIDTH, tl.load(owners + tl.program_id(1))
    buffers = buffers.to(tl.int64)
    full = buffers if MODE == BUFFERS else tl.load(tensors + i)
    chunk = chunks.to(tl.int64) + tl.program_id(1).to(tl.int64) * chunk_bytes
    lengths = tl.load(entry + TOTAL) | tl.load(entry + ROW) | tl.load(entry + START) | width
    sizes = width, sources, stride, factor
    BODY: tl.constexpr = _quantize if QUANTIZE else _dequantize
    if (lengths & 3 | (full | buffers) & 15) == 0:
        BODY(entry, owner, (full, buffers), chunk, sizes, D, MODE, ALIGNED)
    else:
        BODY(entry, owner, (full, buffers), chunk, sizes, D, MODE, NARROW)


class Launcher:
    def __init__(self, table: Tensor, programs: int) -> None:
        first_programs = table.view(-1, len(quantizer.COLUMNS))[:, -1].contiguous()
        each = torch.arange(programs, device=table.device)
        self._tensor_of = torch.searchsorted(first_programs, each, right=True, out_int32=True) - 1
        self._launchers: dict[tuple, Any] = {}

    def __call__(self, job: quantizer.Job) -> None:
        grid, constants = (
            (len(self._tensor_of), job.chunk_count, 1),
            (job.sources < 0, job.dtype, job.mode),
        )
        args = (
            job.table, self._tensor_of, job.owners, job.tensors, job.buffers.data_ptr(),
            job.chunks.data_ptr(), job.width, job.chunk_bytes, job.chunk_count * job.chunk_bytes,
            job.sources, job.factor, *constants,
        )  # fmt: skip
        with torch.cuda.device_of(job.table):  # Triton launches on the current GPU
            if launcher := self._launchers.get((grid, constants)):
                launcher(*args)
            # A fused multiply-add on one rank and not on another would part the replicas.
            elif compiled := convert[grid](*args, num_warps=WARPS, enable_fp_fusion=False):
                self._launchers[grid, constants] = compiled[grid]
