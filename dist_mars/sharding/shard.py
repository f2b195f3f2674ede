"""This rank's rows of a replicated parameter, and where each rank's lie in a bucket's buffer."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

from dist_mars.mesh.partition import shard_range
from dist_mars.mesh.shard import DTensorShard
from dist_mars.primitives.strides import is_dense
from dist_mars.sharding import layout


class RowShard(DTensorShard):
    def __init__(self, param: Tensor, mesh: DeviceMesh, coded: bool = False) -> None:
        self.ranks, self.rank = mesh.size(), mesh.get_local_rank()
        self.dim = dim = layout.shard_dim(param.shape, self.ranks, coded)
        placement = dtensor.Replicate() if dim is None else dtensor.Shard(dim)
        super().__init__(param, self.rows(param.detach(), self.rank), mesh, [placement])
        self.model_rows = self.weight
        # What every rank's shard takes up in a row of the buffer.
        self.room = self.rows(param.detach(), 0).numel()
        # Whether the shards follow each other in memory, and whether they are then of one size.
        self.in_one_piece = dim is not None and is_dense(param) and is_dense(self.rows(param, 0))
        self.even = self.in_one_piece and self.room * self.ranks == param.numel()

    def rows(self, whole: Tensor, rank: int) -> Tensor:
        if self.dim is None:
            return whole
        return whole.narrow(self.dim, *shard_range(whole.size(self.dim), self.ranks, rank))

    def part_of(self, whole: Tensor) -> Tensor:
        if isinstance(whole, dtensor.DTensor):
            return super().part_of(whole)
        return self.rows(whole, self.rank)

    def as_rows(self, whole: Tensor) -> Tensor:
        """For a shard in one piece: `whole`'s memory as a contiguous matrix, cut by its rows."""
        rows = whole.size(self.dim or 0)
        length = whole.numel() // max(rows, 1)
        return whole.as_strided((rows, length), (length, 1))

    def laid_out(self, row: Tensor, shape: Sequence[int]) -> Tensor:
        """The start of the last dimension of `row` as a shard, laid out like the parameter."""
        strides = layout.dense_strides(shape, self.param.stride())
        return row.as_strided((*row.shape[:-1], *shape), (*row.stride()[:-1], *strides))

    def pairs(self, whole: Tensor, stage: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of `whole` and of a (ranks, room) tensor."""
        assert self.dim is not None
        if self.in_one_piece:
            yield self.as_rows(whole).view(-1), stage.view(-1)[: whole.numel()]
        elif whole.numel():  # all the full shards, then a short one
            size = whole.size(self.dim)
            rows = shard_range(size, self.ranks, 0)[1]
            full, rest = divmod(size, rows)
            shards = whole.narrow(self.dim, 0, full * rows).unflatten(self.dim, (full, rows))
            shards = shards.movedim(self.dim, 0)
            yield shards, self.laid_out(stage[:full], shards.shape[1:])
            if rest:
                short = whole.narrow(self.dim, full * rows, rest)
                yield short, self.laid_out(stage[full], short.shape)
