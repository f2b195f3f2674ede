"""Preconditions sharded matrices: each goes to one rank, and its direction comes back in shards.

The parts of a split matrix and the experts of a stack are dealt out one by one, and those that a
rank holds whole stay there. Two all-to-alls carry everything, and one all-reduce all of row_sq.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor

from dist_mars.algorithm import preconditioners
from dist_mars.algorithm.preconditioners import gain, parts_of, stack_dims
from dist_mars.engine.comm import Stack
from dist_mars.engine.shard import Shard
from dist_mars.mesh.partition import deal, matrix_cost, shard_range
from dist_mars.mesh.shard import DTensorShard, on_device_type, whole


class Link(NamedTuple):
    group: dist.ProcessGroup
    device_type: str  # of the tensors that it carries


def precondition_shards(stacks: Sequence[Stack], shards: Sequence[Shard]) -> None:
    """`shards` has one member's of each stack."""
    travelling: dict[Link, list[Pile]] = {}
    for stack, shard in zip(stacks, shards):
        p, first = stack.preconditioner, stack_dims(stack.preconditioner, stack.shape)
        splits = shard.splits() if isinstance(shard, DTensorShard) else {}
        cuts = {mesh_dim: dim - first for mesh_dim, dim in splits.items() if dim >= first}
        if not cuts:
            preconditioners.precondition(p, stack.values, stack.row_sq)
            continue
        assert isinstance(shard, DTensorShard)
        (mesh_dim, dim), *more = cuts.items()
        parts = range(len(parts_of(p, stack.shape)))
        # The columns of a flattened tensor are no range of any one of its dimensions.
        flattened = p.split_dim == 1 and len(parts) > 1 and len(stack.shape) - first > 2
        if more or flattened or type(shard.placements[mesh_dim]) is not dtensor.Shard:
            _on_every_rank(stack, shard)
        elif math.prod(stack.values.shape[: first + 1]):  # the same on all ranks of the link
            link = Link(shard.mesh.get_group(mesh_dim), shard.mesh.device_type)
            travelling.setdefault(link, []).extend(Pile(stack, dim, part) for part in parts)
    for link, piles in travelling.items():
        _on_owners(piles, link)


def _on_every_rank(stack: Stack, shard: DTensorShard) -> None:
    """For matrices that are cut in two ways at once."""
    p = stack.preconditioner
    shape = preconditioners.row_sq_shape(p, stack.shape)
    rows = shard.beside(shape, stack_dims(p, stack.shape))
    for i, values in enumerate(stack.values):
        momentum = whole(shard.wrap(values)).contiguous()
        row_sq = None if stack.row_sq is None else whole(rows.wrap(stack.row_sq[i])).clone()
        preconditioners.precondition(p, momentum.unsqueeze(0), row_sq)
        values.copy_(shard.part_of(momentum))
        if stack.row_sq is not None and row_sq is not None:
            stack.row_sq[i].copy_(rows.part_of(row_sq))


class Pile:
    """The same part of every matrix in a stack. The ranks cut a matrix's dimension `dim`."""

    def __init__(self, stack: Stack, dim: int, index: int) -> None:
        p, first = stack.preconditioner, stack_dims(stack.preconditioner, stack.shape)
        parts = parts_of(p, stack.shape)
        self.preconditioner, self.part, self.dim = p, parts[index], dim
        self.extra = gain(p, self.part) / gain(p, parts[0])
        self.held = stack.values.flatten(0, first)
        self.shape = stack.shape[first:]  # of the part, with its columns unflattened
        self._size, self._start = self.shape[dim], 0
        if len(parts) > 1:
            self.shape[p.split_dim] = (self.part.rows, self.part.cols)[p.split_dim]
            if p.split_dim == dim:
                self._start = self.part.start
            else:
                self.held = self.held.narrow(
                    1 + p.split_dim, self.part.start, self.shape[p.split_dim]
                )
        self.row_sq = stack.row_sq
        if self.row_sq is not None:
            all_parts = self.row_sq.view(len(self.held), -1)
            self.row_sq = all_parts.narrow(1, self.part.first_neuron, self.part.neurons)

    def overlap(self, ranks: int, rank: int) -> tuple[int, int, int]:
        """`rank`'s piece of the part: its start in that shard and in the part, and its length."""
        start, length = shard_range(self._size, ranks, rank)
        low, high = max(start, self._start), min(start + length, self._start + self.shape[self.dim])
        return (low - start, low - self._start, high - low) if low < high else (0, 0, 0)


def _on_owners(piles: Sequence[Pile], link: Link) -> None:
    ranks, me = link.group.size(), link.group.rank()
    work = tuple((len(pile.held), matrix_cost(pile.part.rows, pile.part.cols)) for pile in piles)
    held: list[list[Tensor]] = [[] for _ in range(ranks)]  # our shards of what each rank owns
    owned: list[list[Tensor]] = [[] for _ in range(ranks)]  # each rank's shards of what we own
    mine = []
    for pile, shares in zip(piles, deal(work, ranks)):
        start, _, length = pile.overlap(ranks, me)
        ours = pile.held.narrow(1 + pile.dim, start, length)
        for owner, share in shares.items():
            held[owner] += [ours[share]] if length else []
        if me in shares:
            matrices = ours.new_empty(len(ours[shares[me]]), *pile.shape)
            for rank in range(ranks):
                _, start, length = pile.overlap(ranks, rank)
                owned[rank] += [matrices.narrow(1 + pile.dim, start, length)] if length else []
            mine.append((pile, shares[me], matrices))

    _exchange(held, owned, piles[0].held, link)
    # Each owner enters its rows among zeros, so that a sum gives every rank all of them.
    new = {pile: torch.zeros_like(pile.row_sq) for pile in piles if pile.row_sq is not None}
    for pile, share, matrices in mine:
        row_sq = None if pile.row_sq is None else new[pile][share].copy_(pile.row_sq[share])
        preconditioners.on_matrices(pile.preconditioner, matrices.flatten(2), row_sq, pile.extra)
    _exchange(owned, held, piles[0].held, link)
    if new:
        total = on_device_type(torch.cat([t.flatten() for t in new.values()]), link.device_type)
        dist.all_reduce(total, group=link.group)
        targets = [pile.row_sq for pile in new if pile.row_sq is not None]
        torch._foreach_copy_(targets, _views_like(targets, total))


def _exchange(
    sent: list[list[Tensor]], received: list[list[Tensor]], like: Tensor, link: Link
) -> None:
    """One all-to-all. Both lists have a list of tensors for each rank."""
    sizes_out, sizes_in = ([sum(t.numel() for t in ts) for ts in side] for side in (sent, received))
    sources, targets = ([t for ts in side for t in ts] for side in (sent, received))
    packed = like.new_empty(sum(sizes_out))
    if sources:
        torch._foreach_copy_(_views_like(sources, packed), sources)
    packed = on_device_type(packed, link.device_type)
    arrived = packed.new_empty(sum(sizes_in))
    dist.all_to_all_single(arrived, packed, sizes_in, sizes_out, group=link.group)
    if targets:
        torch._foreach_copy_(targets, _views_like(targets, arrived))


def _views_like(tensors: list[Tensor], flat: Tensor) -> list[Tensor]:
    pieces = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors)]
