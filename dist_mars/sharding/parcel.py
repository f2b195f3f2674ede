"""Tensors that travel together, packed in a buffer that has one row for each rank.

      tensor A     tensor B
rank 0  [ rows 0-1 | rows 0-2 ]
rank 1  [ rows 2-3 | rows 3-4 ]      a short or missing block leaves a gap
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from dist_mars.mesh.blocks import block
from dist_mars.mesh.share import MeshShare
from dist_mars.sharding import layout


class RowShare(MeshShare):
    """This rank's rows of a replicated parameter."""

    def __init__(self, param: Tensor, mesh: DeviceMesh) -> None:
        self.ranks, self.rank = mesh.size(), mesh.get_local_rank()
        self.dim = layout.shard_dim(param.shape, self.ranks)
        placement = Replicate() if self.dim is None else Shard(self.dim)
        super().__init__(param, self.rows(param.detach(), self.rank), mesh, [placement])
        self.model_rows = self.weight
        # What every block takes up in a row of the buffer.
        self.room = layout.aligned(math.prod(layout.shard_shape(param.shape, self.ranks, 0)))

    def rows(self, whole: Tensor, rank: int) -> Tensor:
        if self.dim is None:
            return whole
        return whole.narrow(self.dim, *block(whole.size(self.dim), self.ranks, rank))

    def part_of(self, whole: Tensor) -> Tensor:
        return super().part_of(whole) if isinstance(whole, DTensor) else self.rows(whole, self.rank)

    def block_in(self, row: Tensor, shape: Sequence[int]) -> Tensor:
        """The start of the last dimension of `row` as a block, laid out like the parameter."""
        strides = layout.dense_strides(shape, self.param.stride())
        return row.as_strided((*row.shape[:-1], *shape), (*row.stride()[:-1], *strides))

    def pairs(self, whole: Tensor, columns: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of `whole` and of the buffer: all the full blocks, then a short one."""
        if self.dim is None:
            yield whole.expand(self.ranks), columns[:, 0]
        elif whole.numel():
            size = whole.size(self.dim)
            rows = block(size, self.ranks, 0)[1]
            full, rest = divmod(size, rows)
            blocks = whole.narrow(self.dim, 0, full * rows).unflatten(self.dim, (full, rows))
            blocks = blocks.movedim(self.dim, 0)
            yield blocks, self.block_in(columns[:full], blocks.shape[1:])
            if rest:
                short = whole.narrow(self.dim, full * rows, rest)
                yield short, self.block_in(columns[full], short.shape)


class Parcel:
    """Shares of one dtype. `direct` says that direct.py can carry them.

    They are stepped in a copy, `weights`, unless they are direct and may be stepped `in_place`.
    """

    def __init__(
        self, shares: Sequence[RowShare], rows: Sequence[int], direct: bool, in_place: bool
    ) -> None:
        self.shares = shares
        self.direct = direct
        self.rows = rows  # of the shares, in the plan
        self.ranks = shares[0].ranks
        self._rooms = [share.room for share in shares]
        self.width = sum(self._rooms)  # of a buffer's row
        self.in_place = direct and in_place
        self.weights = shares[0].weight.new_zeros(0 if self.in_place else self.width)
        if not self.in_place:
            for share, weight in zip(shares, self.blocks(self.weights)):
                share.weight = weight

    def blocks(self, row: Tensor) -> list[Tensor]:
        """This rank's row of a buffer, as a block for each share."""
        return [
            share.block_in(part, share.weight.shape)
            for share, part in zip(self.shares, row.split_with_sizes(self._rooms))
        ]

    def fetch_weights(self) -> None:
        if not self.in_place:
            shares = self.shares
            torch._foreach_copy_([s.weight for s in shares], [s.model_rows for s in shares])

    def pack_gradients(self, grads: Sequence[Tensor], buffer: Tensor) -> None:
        """Divides by the number of ranks on the way, as DDP does, so that fp16 cannot overflow."""
        for share, grad, columns in zip(self.shares, grads, self._columns(buffer)):
            for whole, packed in share.pairs(grad, columns):
                torch.mul(whole, 1 / self.ranks, out=packed)

    def unpack_weights(self, buffer: Tensor) -> None:
        for share, columns in zip(self.shares, self._columns(buffer)):
            if share.dim is None:
                share.param.copy_(columns[0, 0])
            else:
                for whole, packed in share.pairs(share.param.detach(), columns):
                    whole.copy_(packed)

    def _columns(self, buffer: Tensor) -> Sequence[Tensor]:
        return buffer.view(self.ranks, self.width).split_with_sizes(self._rooms, dim=1)
