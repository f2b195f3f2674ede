"""Quantizes the shards of several tensors into chunks of bytes, and back, in one launch.

A chunk holds one rank's shards: each tensor's int8 values, and then all the scales. The other side
is the full `tensors`, or `buffers`, which has a flat buffer of shards for each chunk.
"""

import ctypes
import functools
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_mars.comm import quantization
from dist_mars.comm.layout import BufferLayout, ShardSpec
from dist_mars.primitives import library
from dist_mars.primitives.blocks import block_size, row_dim
from dist_mars.primitives.upload import Table, upload

# The bits of a launch's mode: which operands it has, and whether it dequantizes an update.
FULL, BUFFERS, UPDATE = 1, 2, 4
PROGRAM_BLOCKS = 16  # how many blocks one Triton program takes


class BlockLayout(NamedTuple):
    """Where a tensor's blocks lie. Its memory is `runs` runs of `total` elements each."""

    runs: int
    total: int
    shard: int  # how many elements of a run each rank owns; the last ranks own what is left
    row: int  # divides `shard`. No block spans two rows
    start: int  # of the shard in a buffer
    key: int  # for the noise

    @classmethod
    def of(cls, spec: ShardSpec, start: int, key: int) -> "BlockLayout":
        numel, size = math.prod(spec.shape), spec.shape[spec.dim or 0]
        total = size * spec.strides[spec.dim or 0] if size > 1 else numel
        runs = numel // total
        # A block that spanned rows would let a frequent token's row set a rare one's scale.
        sizes = spec.in_memory_order(spec.shape)
        row, shard = math.prod(sizes[row_dim(sizes) :]), spec.padded_numel // runs
        return cls(runs, total, shard, shard if total // size % row else row, start, key)

    @property
    def blocks(self) -> int:
        return self.runs * (self.shard // self.row) * -(-self.row // block_size())


# The fused kernels' table. `values` and `scales` are offsets in a chunk.
COLUMNS = (*BlockLayout._fields, "counter", "values", "scales", "first_program")


class Seed(NamedTuple):
    """What a tensor's rounding noise follows from, so that a resumed run draws the same."""

    key: int  # differs between tensors and ranks
    counter: Tensor  # an fp32 scalar on the tensor's device, which its owner advances


def _padded(size: int) -> int:
    return -(-size // 16) * 16


class Quantizer:
    """The reference, in plain torch. In its methods, `owners` has each chunk's rank."""

    def __init__(self, layout: BufferLayout, seeds: Sequence[Seed]) -> None:
        self.device, self.counters = layout.device, [seed.counter for seed in seeds]
        self.layouts: list[BlockLayout] = []
        self._offsets: list[tuple[int, int, int]] = []
        start = values = self._programs = 0
        scales = sum(_padded(spec.padded_numel) for spec in layout.specs)
        for spec, seed in zip(layout.specs, seeds):
            self.layouts.append(own := BlockLayout.of(spec, start, seed.key))
            self._offsets.append((values, scales, self._programs))
            start, values = start + spec.padded_numel, values + _padded(spec.padded_numel)
            scales += 4 * own.blocks
            self._programs += -(-own.blocks // PROGRAM_BLOCKS)
        self.chunk_bytes = _padded(scales)

    def empty(self, *shape: int) -> Tensor:
        """Allocates that many chunks."""
        return torch.empty(*shape, self.chunk_bytes, dtype=torch.uint8, device=self.device)

    def quantize(
        self, owners: Tensor, tensors: Sequence[Tensor], buffers: Tensor | None, out: Tensor
    ) -> None:
        """Quantizes the operand that is given, or with both the update `buffers - tensors`."""
        mode = FULL * bool(tensors) + BUFFERS * (buffers is not None)
        for chunk, owner in enumerate(owners.tolist()):
            for i, layout in enumerate(self.layouts):
                old, new = self._operands(i, owner, chunk, tensors, buffers)
                x = old if new is None else new
                assert x is not None
                if old is not None and new is not None:  # inf - inf would move a skipped weight
                    x = (new - old).masked_fill_(new.view(torch.int32) == old.view(torch.int32), 0)
                    x /= quantization.magnitude(old)
                blocks, key = self._as_blocks(layout, x.float()), layout.key + 4 * owner + mode
                noise = quantization.rounding_noise(key, self.counters[i], blocks.numel())
                new_values, new_scales = quantization.quantize(blocks, noise.view_as(blocks))
                values, scales = self._fields(i, out[chunk])
                values.copy_(self._as_runs(layout, new_values))
                scales.copy_(new_scales)

    def dequantize(
        self, owners: Tensor, tensors: Sequence[Tensor], buffers: Tensor | None, chunks: Tensor,
        factor: float = 1.0, is_update: bool = False,
    ) -> None:  # fmt: skip
        """Sums `chunks` over its first dimension, adds that to the operand, and scales by `factor`.

        With both operands, it reads `tensors` and writes `buffers`.
        """
        for chunk, owner in enumerate(owners.tolist()):
            for i, layout in enumerate(self.layouts):
                full, flat = self._operands(i, owner, chunk, tensors, buffers)
                source, target = flat if full is None else full, full if flat is None else flat
                assert source is not None and target is not None
                total = source.float()
                for data in chunks[:, chunk]:
                    values, scales = self._fields(i, data)
                    x = quantization.dequantize(self._as_blocks(layout, values), scales)
                    x = self._as_runs(layout, x)[:, : source.size(1)]
                    x = x * quantization.magnitude(source) if is_update else x
                    total = torch.where(x == 0, total, total + x)  # keeps -0.0
                target.copy_(total * factor)

    def _operands(
        self, i: int, owner: int, chunk: int, tensors: Sequence[Tensor], buffers: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        runs, total, shard, _, start, _ = self.layouts[i]
        count, full, flat = min(max(total - owner * shard, 0), shard), None, None
        if tensors:
            full = tensors[i].as_strided((runs, total), (total, 1))[:, owner * shard :][:, :count]
        if buffers is not None:
            flat = buffers[chunk, start : start + runs * count].view(runs, count)
        return full, flat

    def _fields(self, i: int, chunk: Tensor) -> tuple[Tensor, Tensor]:
        layout, (values, scales, _) = self.layouts[i], self._offsets[i]
        return (
            chunk[values:][: layout.runs * layout.shard].view(torch.int8).view(layout.runs, -1),
            chunk[scales:][: 4 * layout.blocks].view(torch.float32).view(-1, 1),
        )

    def _as_blocks(self, layout: BlockLayout, runs: Tensor) -> Tensor:
        rows = F.pad(runs, (0, layout.shard - runs.size(1))).reshape(-1, layout.row)
        return F.pad(rows, (0, -layout.row % block_size())).view(-1, block_size())

    def _as_runs(self, layout: BlockLayout, blocks: Tensor) -> Tensor:
        rows = blocks.view(layout.runs * layout.shard // layout.row, -1)
        return rows[:, : layout.row].reshape(layout.runs, layout.shard)


class FusedQuantizer(Quantizer):
    """Does the same over a table of addresses, in C++ or in Triton."""

    def __init__(self, layout: BufferLayout, seeds: Sequence[Seed], triton: bool) -> None:
        super().__init__(layout, seeds)
        entries = zip(self.layouts, self.counters, self._offsets)
        table = [n for own, counter, at in entries for n in (*own, counter.data_ptr(), *at)]
        self._table = upload(table, torch.int64, self.device)
        self._addresses = Table(torch.int64, self.device)
        self._launch = _launch_on_cpu
        if triton:
            from dist_mars.comm.triton_quantizer import Launcher

            self._launch = Launcher(self._table, self._programs)

    def quantize(
        self, owners: Tensor, tensors: Sequence[Tensor], buffers: Tensor | None, out: Tensor
    ) -> None:
        self._run(owners, tensors, buffers, out, -1, 1.0, False)

    def dequantize(
        self, owners: Tensor, tensors: Sequence[Tensor], buffers: Tensor | None, chunks: Tensor,
        factor: float = 1.0, is_update: bool = False,
    ) -> None:  # fmt: skip
        self._run(owners, tensors, buffers, chunks, len(chunks), factor, is_update)

    def _run(
        self, owners: Tensor, tensors: Sequence[Tensor], buffers: Tensor | None, chunks: Tensor,
        sources: int, factor: float, is_update: bool,
    ) -> None:  # fmt: skip
        if not len(owners):
            return
        addresses = self._addresses.of(list(map(Tensor.data_ptr, tensors))) if tensors else owners
        dtype = (tensors[0] if buffers is None else buffers).dtype
        mode = FULL * bool(tensors) + BUFFERS * (buffers is not None) + UPDATE * is_update
        job = Job(
            self._table, owners, addresses, chunks if buffers is None else buffers, chunks,
            len(self.layouts), len(owners), 0 if buffers is None else buffers.size(1),
            self.chunk_bytes, sources, mode, library.DTYPE_IDS[dtype], factor,
        )  # fmt: skip
        self._launch(job)


class Job(NamedTuple):
    """The arguments of a fused kernel's launch."""

    table: Tensor
    owners: Tensor
    tensors: Tensor
    buffers: Tensor
    chunks: Tensor
    tensor_count: int
    chunk_count: int
    width: int
    chunk_bytes: int
    sources: int  # -1 to quantize
    mode: int
    dtype: int
    factor: float


def _launch_on_cpu(job: Job) -> None:
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in job[:5])
    numbers = map(ctypes.c_int64, (*job[5:-1], torch.get_num_threads()))
    library.load().mars_quantize(*pointers, *numbers, ctypes.c_float(job.factor))


def make_quantizer(layout: BufferLayout, seeds: Sequence[Seed]) -> Quantizer:
    """Returns the fastest one that works on the layout's device."""
    if _has_fused_kernel(layout.device):
        return FusedQuantizer(layout, seeds, triton=layout.device.type == "cuda")
    return Quantizer(layout, seeds)


@functools.cache
def _has_fused_kernel(device: torch.device) -> bool:
    if device.type not in ("cpu", "cuda"):
        return False
    tensor = torch.zeros(1, block_size(), dtype=torch.float32, device=device)
    try:  # Triton compiles at the first launch
        layout = BufferLayout([ShardSpec(tensor, 0, 1, 0)])
        trial = FusedQuantizer(layout, [Seed(0, tensor[0, 0])], triton=device.type == "cuda")
        trial.quantize(upload([0], torch.int64, device), [tensor], None, trial.empty(1))
    except Exception as error:  # a missing or broken toolchain fails in many ways
        warnings.warn(f"compression falls back to a slower kernel: {error}", stacklevel=2)
        return False
    return True
