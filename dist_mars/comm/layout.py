"""Describes how tensors are sharded, and where their shards lie in a flat buffer.

          tensor A   tensor B
rank 0  [ rows 0-1 | rows 0-2 ]
rank 1  [ rows 2-3 | rows 3-4 ]      a short or missing shard is padded
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dist_mars.primitives.strides import is_dense

# Shards start at multiples of this many elements, which lets kernels use 16-byte accesses.
ALIGNMENT = 8


def shard_range(size: int, ranks: int, rank: int) -> tuple[int, int]:
    """Returns the start and length of `rank`'s part of `size`, as DTensor's Shard has them."""
    longest = -(-size // ranks)
    start = min(rank * longest, size)
    return start, min(longest, size - start)


class ShardSpec:
    """Says how tensors that look like `like` are sharded. `dim=None` replicates them."""

    def __init__(self, like: Tensor, dim: int | None, ranks: int, rank: int) -> None:
        self.dim, self.ranks, self.rank = dim, ranks, rank
        self.is_split = dim is not None and ranks > 1
        self.shape, self.strides = like.shape, like.stride()
        self.dtype, self.device, self.is_dense = like.dtype, like.device, is_dense(like)
        first = self.shard(like, 0)
        self.local_shape, self.padded_numel = self.shard(like).shape, first.numel()
        # Whether the shards follow each other in memory, and whether they are then of one size.
        self.is_contiguous = dim is not None and self.is_dense and is_dense(first)
        self.is_even = self.is_contiguous and self.padded_numel * ranks == like.numel()

    def shard(self, full: Tensor, rank: int | None = None) -> Tensor:
        """Returns a view of this rank's shard of `full`, or of another rank's."""
        if self.dim is None:
            return full
        rank = self.rank if rank is None else rank
        return full.narrow(self.dim, *shard_range(full.size(self.dim), self.ranks, rank))

    def in_memory_order(self, shape: Sequence[int]) -> list[int]:
        """Sorts the sizes of the tensor, or of a shard, from the outermost dimension inwards."""
        order = sorted(range(len(shape)), key=self.strides.__getitem__, reverse=True)
        return [shape[dim] for dim in order]

    def as_matrix(self, full: Tensor) -> Tensor:
        """Views `full` as a matrix that is sharded by its rows. The shards must be contiguous."""
        rows = full.size(self.dim or 0)
        length = full.numel() // max(rows, 1)
        return full.as_strided((rows, length), (length, 1))

    def unflatten(self, flat: Tensor, shape: Sequence[int]) -> Tensor:
        """Views the start of `flat`'s last dimension as a shard in the tensor's memory format."""
        strides, stride = [0] * len(shape), 1
        for dim in sorted(reversed(range(len(shape))), key=self.strides.__getitem__):
            strides[dim] = stride
            stride *= max(shape[dim], 1)
        return flat.as_strided((*flat.shape[:-1], *shape), (*flat.stride()[:-1], *strides))

    def matching_views(self, full: Tensor, stacked: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields views of `full`, each with its place in a tensor of (ranks, padded_numel)."""
        assert self.dim is not None
        if self.is_contiguous:
            yield self.as_matrix(full).view(-1), stacked.view(-1)[: full.numel()]
        elif full.numel():  # all the shards of full length, then a short one
            size = full.size(self.dim)
            length = shard_range(size, self.ranks, 0)[1]
            count, rest = divmod(size, length)
            shards = full.narrow(self.dim, 0, count * length).unflatten(self.dim, (count, length))
            shards = shards.movedim(self.dim, 0)
            yield shards, self.unflatten(stacked[:count], shards.shape[1:])
            if rest:
                short = full.narrow(self.dim, count * length, rest)
                yield short, self.unflatten(stacked[count], short.shape)


class BufferLayout:
    """Places one rank's shards of several tensors, which share a dtype, in one flat buffer."""

    def __init__(self, specs: Sequence[ShardSpec]) -> None:
        self.specs, self.ranks = specs, specs[0].ranks
        self.dtype, self.device = specs[0].dtype, specs[0].device
        sizes = [spec.padded_numel for spec in specs]
        self.sizes = [*sizes, -sum(sizes) % ALIGNMENT]  # the last one is padding
        self.numel = sum(self.sizes)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def split(self, buffer: Tensor) -> list[Tensor]:
        """Views this rank's buffer as a shard of each tensor."""
        pieces = buffer.split_with_sizes(self.sizes)
        return [spec.unflatten(piece, spec.local_shape) for spec, piece in zip(self.specs, pieces)]


class Copies:
    """A list of copies that run as multi-tensor operations."""

    def __init__(self) -> None:
        self._batches: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}

    def add(self, target: Tensor, source: Tensor, spec: ShardSpec) -> None:
        # A single strided copy would take all the others off torch's fast path.
        targets, sources = self._batches.setdefault(spec.is_contiguous, ([], []))
        targets.append(target)
        sources.append(source)

    def run(self) -> None:
        for targets, sources in self._batches.values():
            torch._foreach_copy_(targets, sources)
