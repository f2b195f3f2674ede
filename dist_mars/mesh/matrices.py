"""Preconditions sharded matrices: each goes to one rank, and its direction comes back in shards.

The parts of a split matrix and the experts of a stacked weight are assigned one by one. Matrices
that a rank holds in full stay there. Two all-to-alls carry the rest, and one all-reduce row_sq.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor

from dist_mars.algorithm import preconditioners
from dist_mars.algorithm.preconditioners import gain, num_batch_dims, split_parts
from dist_mars.comm.communicator import Communicator, Traffic
from dist_mars.comm.layout import shard_range
from dist_mars.comm.packed import exchange, views_like
from dist_mars.engine.comm import MatrixBatch
from dist_mars.engine.shard import Shard
from dist_mars.mesh.partition import assign, matrix_cost
from dist_mars.mesh.shard import DTensorShard, full_tensor, on_device_type


def precondition_shards(
    batches: Sequence[MatrixBatch], shards: Sequence[Shard], traffic: Traffic
) -> None:
    """Turns the momenta into directions. `shards` has the shard of one member of each batch."""
    by_group: dict[tuple[dist.ProcessGroup, str], list[MatrixParts]] = {}
    for batch, shard in zip(batches, shards):
        p, first = batch.preconditioner, num_batch_dims(batch.preconditioner, batch.shape)
        splits = shard.splits() if isinstance(shard, DTensorShard) else {}
        sharded_dims = {mesh_dim: dim - first for mesh_dim, dim in splits.items() if dim >= first}
        if not sharded_dims:
            preconditioners.precondition(p, batch.values, batch.row_sq, batch.active)
            continue
        assert isinstance(shard, DTensorShard)
        for mesh_dim in sharded_dims if first else ():  # an expert is idle only on all its ranks
            total = on_device_type(batch.active.int(), shard.mesh.device_type)
            Communicator(shard.mesh.get_group(mesh_dim), "matrices", traffic).all_reduce(
                total
            ).wait()
            batch.active.copy_(total)
        (mesh_dim, dim), *more = sharded_dims.items()
        parts = range(len(split_parts(p, batch.shape)))
        # The columns of a flattened tensor are no range of any one of its dimensions.
        flattened = p.split_dim == 1 and len(parts) > 1 and len(batch.shape) - first > 2
        if more or flattened or type(shard.placements[mesh_dim]) is not dtensor.Shard:
            _precondition_everywhere(batch, shard, traffic)
        elif math.prod(batch.values.shape[: first + 1]):  # the same on all ranks of the group
            key = shard.mesh.get_group(mesh_dim), shard.mesh.device_type
            by_group.setdefault(key, []).extend(MatrixParts(batch, dim, part) for part in parts)
    for (group, device_type), all_parts in by_group.items():
        _precondition_on_owners(all_parts, Communicator(group, "matrices", traffic), device_type)


def _precondition_everywhere(batch: MatrixBatch, shard: DTensorShard, traffic: Traffic) -> None:
    """Gathers each matrix on every rank. This is for those that are sharded in two ways."""
    p, first = batch.preconditioner, num_batch_dims(batch.preconditioner, batch.shape)
    shape = preconditioners.row_sq_shape(p, batch.shape)
    rows, experts = shard.with_shape(shape, first), shard.with_shape(batch.shape[:first], first)
    for i, values in enumerate(batch.values):
        momentum = full_tensor(shard.wrap(values)).contiguous()
        traffic.current["matrices"] += momentum.nbytes - values.nbytes
        row_sq = None if batch.row_sq is None else full_tensor(rows.wrap(batch.row_sq[i])).clone()
        active = full_tensor(experts.wrap(batch.active[i].int())) if first else batch.active[i]
        preconditioners.precondition(p, momentum.unsqueeze(0), row_sq, active.to(momentum.device))
        values.copy_(shard.local_shard(momentum))
        if batch.row_sq is not None and row_sq is not None:
            batch.row_sq[i].copy_(rows.local_shard(row_sq))


class MatrixParts:
    """The same part of every matrix in a batch. The ranks shard a matrix's `dim`."""

    def __init__(self, batch: MatrixBatch, dim: int, index: int) -> None:
        p, first = batch.preconditioner, num_batch_dims(batch.preconditioner, batch.shape)
        parts = split_parts(p, batch.shape)
        self.preconditioner, self.part, self.dim = p, parts[index], dim
        self.extra = gain(p, self.part) / gain(p, parts[0])
        self.local, self.active = batch.values.flatten(0, first), batch.active.flatten()
        self.shape = batch.shape[first:]  # of the part, with its columns unflattened
        self._size, self._start = self.shape[dim], 0
        if len(parts) > 1:
            self.shape[p.split_dim] = (self.part.rows, self.part.cols)[p.split_dim]
            if p.split_dim == dim:
                self._start = self.part.start
            else:
                self.local = self.local.narrow(
                    1 + p.split_dim, self.part.start, self.shape[p.split_dim]
                )
        self.row_sq = batch.row_sq
        if self.row_sq is not None:
            by_matrix = self.row_sq.view(len(self.local), -1)
            self.row_sq = by_matrix.narrow(1, self.part.first_neuron, self.part.neurons)

    def overlap(self, ranks: int, rank: int) -> tuple[int, int, int]:
        """Returns the start of `rank`'s piece in its shard and in the part, and its length."""
        start, length = shard_range(self._size, ranks, rank)
        low, high = max(start, self._start), min(start + length, self._start + self.shape[self.dim])
        return (low - start, low - self._start, high - low) if low < high else (0, 0, 0)


def _precondition_on_owners(
    all_parts: Sequence[MatrixParts], comm: Communicator, device_type: str
) -> None:
    ranks, me = comm.group.size(), comm.group.rank()
    like = on_device_type(all_parts[0].local.new_empty(0), device_type)
    work = tuple(
        (len(parts.local), matrix_cost(parts.part.rows, parts.part.cols)) for parts in all_parts
    )
    local: list[list[Tensor]] = [[] for _ in range(ranks)]  # our shards of what each rank owns
    owned: list[list[Tensor]] = [[] for _ in range(ranks)]  # each rank's shards of what we own
    mine = []
    for parts, shares in zip(all_parts, assign(work, ranks)):
        start, _, length = parts.overlap(ranks, me)
        ours = parts.local.narrow(1 + parts.dim, start, length)
        for owner, share in shares.items():
            local[owner] += [ours[share]] if length else []
        if me in shares:
            matrices = ours.new_empty(len(ours[shares[me]]), *parts.shape)
            for rank in range(ranks):
                _, start, length = parts.overlap(ranks, rank)
                owned[rank] += [matrices.narrow(1 + parts.dim, start, length)] if length else []
            mine.append((parts, shares[me], matrices))

    exchange(local, owned, like, comm)
    # Each owner enters its rows among zeros, so that a sum gives every rank all of them.
    new = {parts: torch.zeros_like(parts.row_sq) for parts in all_parts if parts.row_sq is not None}
    for parts, share, matrices in mine:
        row_sq = None if parts.row_sq is None else new[parts][share].copy_(parts.row_sq[share])
        preconditioners.precondition_matrices(
            parts.preconditioner, matrices.flatten(2), row_sq, parts.active[share], parts.extra
        )
    exchange(owned, local, like, comm)
    if new:
        total = on_device_type(torch.cat([t.flatten() for t in new.values()]), device_type)
        comm.all_reduce(total).wait()
        targets = [parts.row_sq for parts in new if parts.row_sq is not None]
        torch._foreach_copy_(targets, views_like(targets, total))
