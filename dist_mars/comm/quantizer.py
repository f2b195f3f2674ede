"""Codes a bucket's shards into slots of bytes, and decodes them: a launch for all its tensors.

A slot holds one rank's shards: each tensor's codes, and then all the scales. An operand is either
the `wholes`, of which each slot takes its rank's shard, or `rows`, which has a row for each slot.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_mars.comm import quantization as wire
from dist_mars.kernels import select
from dist_mars.primitives import library
from dist_mars.primitives.blocks import block_size
from dist_mars.primitives.library import DTYPE_CODES
from dist_mars.primitives.upload import Table, upload

WHOLES, ROWS = 1, 2  # the bits of a launch's mode: which operands it has
CHUNK_BLOCKS = 16  # what one Triton program takes


class Cut(NamedTuple):
    """How the ranks cut a tensor. Its memory is `runs` runs of `total` elements.

    Each rank owns `per` of each run, but the last ones, which own what is left.
    """

    runs: int
    total: int
    per: int
    line: int  # divides `per`. No block spans two lines
    start: int  # of the shard in a row
    key: int  # for the noise


# The table's columns. The last three: where in a slot its codes and scales begin, and its chunks.
COLUMNS = (*Cut._fields, "step", "codes", "scales", "first_chunk")


def _blocks(cut: Cut) -> int:
    return cut.runs * (cut.per // cut.line) * -(-cut.line // block_size())


def _padded(size: int) -> int:
    return -(-size // 16) * 16


def bytes_of(cut: Cut) -> int:
    """In a slot: its codes and its scales."""
    return _padded(cut.runs * cut.per) + 4 * _blocks(cut)


class Codec:
    """The reference, in plain torch. `steps` are the tensors' counters, which seed the noise."""

    def __init__(self, cuts: Sequence[Cut], steps: Sequence[Tensor]) -> None:
        self.cuts, self.steps, self.device = cuts, steps, steps[0].device
        self._places: list[tuple[int, int, int]] = []
        codes, self._chunks = 0, 0
        scales = sum(_padded(cut.runs * cut.per) for cut in cuts)
        for cut in cuts:
            self._places.append((codes, scales, self._chunks))
            codes, scales = codes + _padded(cut.runs * cut.per), scales + 4 * _blocks(cut)
            self._chunks += -(-_blocks(cut) // CHUNK_BLOCKS)
        self.slot_bytes = _padded(scales)

    def encode(
        self, owners: Tensor, wholes: Sequence[Tensor], rows: Tensor | None, out: Tensor
    ) -> None:
        """Codes the operand, or with both `rows - wholes`. `owners` has each slot's rank."""
        mode = WHOLES * bool(wholes) + ROWS * (rows is not None)
        for slot, owner in enumerate(owners.tolist()):
            for i, cut in enumerate(self.cuts):
                old, new = self._operands(i, owner, slot, wholes, rows)
                x = old if new is None else new
                assert x is not None
                if old is not None and new is not None:  # inf - inf would move a skipped weight
                    x = (new - old).masked_fill_(new.view(torch.int32) == old.view(torch.int32), 0)
                blocks = self._in_blocks(cut, x.float())
                noise = wire.noise_for(cut.key + 4 * owner + mode, self.steps[i], blocks.numel())
                new_codes, new_scales = wire.encoded(blocks, noise.view_as(blocks))
                codes, scales = self._fields(i, out[slot])
                codes.copy_(self._in_runs(cut, new_codes))
                scales.copy_(new_scales)

    def decode(
        self,
        owners: Tensor,
        wholes: Sequence[Tensor],
        rows: Tensor | None,
        coded: Tensor,
        factor: float = 1.0,
    ) -> None:
        """Adds up `coded` along its first dimension, adds an operand, and multiplies by `factor`.

        With both operands, it reads `wholes` and writes `rows`.
        """
        for slot, owner in enumerate(owners.tolist()):
            for i, cut in enumerate(self.cuts):
                whole, row = self._operands(i, owner, slot, wholes, rows)
                source, target = row if whole is None else whole, whole if row is None else row
                assert source is not None and target is not None
                total = source.float()
                for part in coded[:, slot]:
                    codes, scales = self._fields(i, part)
                    values = self._in_runs(cut, wire.decoded(self._in_blocks(cut, codes), scales))
                    values = values[:, : source.size(1)]
                    total = torch.where(values == 0, total, total + values)  # keeps -0.0
                target.copy_(total * factor)

    def _operands(
        self, i: int, owner: int, slot: int, wholes: Sequence[Tensor], rows: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        runs, total, per, _, start, _ = self.cuts[i]
        count, whole, row = min(max(total - owner * per, 0), per), None, None
        if wholes:
            whole = wholes[i].as_strided((runs, total), (total, 1))[:, owner * per :][:, :count]
        if rows is not None:
            row = rows[slot, start : start + runs * count].view(runs, count)
        return whole, row

    def _fields(self, i: int, slot: Tensor) -> tuple[Tensor, Tensor]:
        cut, (codes, scales, _) = self.cuts[i], self._places[i]
        return (
            slot[codes : codes + cut.runs * cut.per].view(torch.int8).view(cut.runs, cut.per),
            slot[scales : scales + 4 * _blocks(cut)].view(torch.float32).view(-1, 1),
        )

    def _in_blocks(self, cut: Cut, runs: Tensor) -> Tensor:
        lines = F.pad(runs, (0, cut.per - runs.size(1))).reshape(-1, cut.line)
        return F.pad(lines, (0, -cut.line % block_size())).view(-1, block_size())

    def _in_runs(self, cut: Cut, blocks: Tensor) -> Tensor:
        lines = blocks.view(cut.runs * cut.per // cut.line, -1)
        return lines[:, : cut.line].reshape(cut.runs, cut.per)


class FusedCodec(Codec):
    """The same over a table of addresses, in C++ or in Triton."""

    def __init__(self, cuts: Sequence[Cut], steps: Sequence[Tensor], triton: bool) -> None:
        super().__init__(cuts, steps)
        table = [(*cut, step.data_ptr(), *at) for cut, step, at in zip(cuts, steps, self._places)]
        self._table = upload([n for row in table for n in row], torch.int64, self.device)
        self._addresses = Table(torch.int64, self.device)
        self._launch = _launch_on_cpu
        if triton:
            from dist_mars.comm.triton_quantizer import Launcher

            self._launch = Launcher(self._table, self._chunks)

    def encode(
        self, owners: Tensor, wholes: Sequence[Tensor], rows: Tensor | None, out: Tensor
    ) -> None:
        self._run(owners, wholes, rows, out, -1, 1.0)

    def decode(
        self,
        owners: Tensor,
        wholes: Sequence[Tensor],
        rows: Tensor | None,
        coded: Tensor,
        factor: float = 1.0,
    ) -> None:
        self._run(owners, wholes, rows, coded, len(coded), factor)

    def _run(
        self,
        owners: Tensor,
        wholes: Sequence[Tensor],
        rows: Tensor | None,
        slots: Tensor,
        sources: int,
        factor: float,
    ) -> None:
        if not len(owners):
            return
        addresses = self._addresses.of(list(map(Tensor.data_ptr, wholes))) if wholes else owners
        dtype = (wholes[0] if rows is None else rows).dtype
        mode = WHOLES * bool(wholes) + ROWS * (rows is not None)
        job = Job(
            self._table, owners, addresses, slots if rows is None else rows, slots, len(self.cuts),
            len(owners), 0 if rows is None else rows.size(1), self.slot_bytes, sources, mode,
            DTYPE_CODES[dtype], factor,
        )  # fmt: skip
        self._launch(job)


class Job(NamedTuple):
    """The arguments of wire.cpp."""

    table: Tensor
    owners: Tensor
    wholes: Tensor
    rows: Tensor
    slots: Tensor
    tensors: int
    slot_count: int
    width: int
    slot_bytes: int
    sources: int  # -1 to encode
    mode: int
    dtype: int
    factor: float


def _launch_on_cpu(job: Job) -> None:
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in job[:5])
    numbers = map(ctypes.c_int64, (*job[5:-1], torch.get_num_threads()))
    library.load().mars_wire(*pointers, *numbers, ctypes.c_float(job.factor))


def codec_for(cuts: Sequence[Cut], steps: Sequence[Tensor]) -> Codec:
    kernel = select.choose(steps[0], None, None, False).name
    if not kernel.startswith("fused"):
        return Codec(cuts, steps)
    return FusedCodec(cuts, steps, triton=kernel == "fused-triton")
