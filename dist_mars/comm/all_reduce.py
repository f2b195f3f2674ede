"""Averages a flat buffer between replicas, with its matrices in 8 bits.

Each matrix is cut into a chunk for each replica. An all-to-all takes the chunks to their owners,
which add them up in fp32 and quantize the sums. An all-gather brings those back. Every replica
uses the dequantized sums, a chunk's owner too, so all end with the same bits.

Replicas that share a node add up their buffers first. The first of them then owns their chunks,
and is the only one to use the network.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dist_mars.comm.collective import Stages, wait_later
from dist_mars.comm.communicator import Communicator
from dist_mars.comm.groups import Subgroups
from dist_mars.comm.layout import BufferLayout, ShardSpec
from dist_mars.comm.nodes import ranks_by_node
from dist_mars.comm.quantizer import Seed, make_quantizer
from dist_mars.primitives.blocks import block_size, row_dim
from dist_mars.primitives.upload import upload


class ReplicaGroups:
    """The groups of an all-reduce. `ranks` are `comm`'s, as ranks of the subgroups' parent."""

    def __init__(
        self, comm: Communicator, subgroups: Subgroups, ranks: Sequence[int],
        nodes: Sequence[Hashable],
    ) -> None:  # fmt: skip
        me, members = comm.group.rank(), ranks_by_node(nodes)
        if len(members) == 1:  # there is no network, so compression was asked for inside the node
            members = [[rank] for rank in members[0]]
        self.node = next(i for i, own in enumerate(members) if me in own)
        self.counts = list(map(len, members))  # of the replicas in each node
        self.everyone, self.share_nodes = comm, len(members) < len(ranks)
        self.stages = 4 if self.share_nodes else 2
        self.inside: Communicator | None = None
        self.across: Communicator | None = comm
        if len(own := members[self.node]) > 1:
            self.inside = replace(comm, group=subgroups.get([ranks[r] for r in own], "node"))
        if me != own[0]:
            self.across = None
        elif self.share_nodes:
            firsts = [ranks[each[0]] for each in members]
            self.across = replace(comm, group=subgroups.get(firsts, "across"))


class Matrix(NamedTuple):
    """Where a tensor lies in the buffer."""

    start: int
    shape: Sequence[int]  # with its dimensions in the order of memory
    seed: Seed


class QuantizedAllReduce:
    """Sums the `matrices` of buffers that have the dtype and device of `like`."""

    def __init__(self, matrices: Sequence[Matrix], like: Tensor, groups: ReplicaGroups) -> None:
        self._groups, self._replicas = groups, sum(groups.counts)
        specs = []
        for matrix in matrices:
            shape = _as_rows(matrix.shape, self._replicas)
            specs.append(ShardSpec(like.new_empty(shape, device="meta"), 0, self._replicas, 0))
        self._slices = [slice(m.start, m.start + s.shape.numel()) for m, s in zip(matrices, specs)]
        layout = BufferLayout(specs)
        layout.device = like.device
        self._quantizer = make_quantizer(layout, [matrix.seed for matrix in matrices])
        self._owners = upload(range(self._replicas), torch.int64, like.device)

    def __call__(self, buffer: Tensor, factor: float) -> Stages:
        """Replaces the matrices with `factor` times their sum. Other elements become undefined.

        A rank yields also for a stage that it sits out, which keeps all ranks' stages in one order.
        """
        groups, tensors = self._groups, [buffer[where] for where in self._slices]
        chunks = self._quantizer.empty(self._replicas)
        if groups.share_nodes:
            buffer, factor = buffer.mul_(factor), 1.0  # first, or fp16 could overflow
            yield from wait_later(groups.inside and groups.inside.all_reduce(buffer))
        if groups.across:
            yield from self._sum_between_nodes(tensors, chunks, factor, groups.across)
        else:
            yield from (None, None)
        if groups.share_nodes:
            yield from wait_later(groups.inside and groups.inside.broadcast(chunks))
        torch._foreach_zero_(tensors)
        self._quantizer.dequantize(self._owners, tensors, None, chunks[None])

    def _sum_between_nodes(
        self, tensors: list[Tensor], chunks: Tensor, factor: float, comm: Communicator
    ) -> Stages:
        """Leaves the quantized sums in `chunks`."""
        quantizer, counts, node = self._quantizer, self._groups.counts, self._groups.node
        own = slice(sum(counts[:node]), sum(counts[: node + 1]))
        for others in slice(own.start), slice(own.stop, None):
            quantizer.quantize(self._owners[others], tensors, None, chunks[others])
        chunks[own].zero_()  # ours are added exactly, but an empty send would cost NCCL more
        received, each = quantizer.empty(len(counts), counts[node]), [counts[node]] * len(counts)
        yield from wait_later(comm.all_to_all(received.flatten(0, 1), chunks, each, counts))
        quantizer.dequantize(self._owners[own], tensors, None, received, factor)
        quantizer.quantize(self._owners[own], tensors, None, sums := received[0])
        if counts == each:
            work = comm.all_gather(chunks, sums)
        else:
            work = comm.all_to_all(chunks, sums.repeat(len(counts), 1), counts, each)
        yield from wait_later(work)


def _as_rows(shape: Sequence[int], replicas: int) -> tuple[int, int]:
    """Returns the shape with which a chunk has the fewest bytes. No block may span two rows."""
    numel, row = torch.Size(shape).numel(), torch.Size(shape[row_dim(list(shape)) :]).numel()

    def chunk_bytes(width: int) -> int:
        return -(-numel // (width * replicas)) * (width + 4 * -(-width // block_size()))

    width = min([row, *(n for n in range(block_size(), 15, -1) if row % n == 0)], key=chunk_bytes)
    return numel // width, width


def exact_all_reduce(
    buffer: Tensor, comm: Communicator, factor: float, dtype: torch.dtype | None = None
) -> Stages:
    """Replaces `buffer` with `factor` times its sum. It travels as `dtype`, or as it is."""
    total = buffer.mul_(factor).to(dtype or buffer.dtype)
    yield from wait_later(comm.all_reduce(total))
    buffer.copy_(total)
