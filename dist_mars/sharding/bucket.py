"""Tensors that travel together. Each rank's shards of them make a row.

          tensor A     tensor B
rank 0  [ rows 0-1 | rows 0-2 ]
rank 1  [ rows 2-3 | rows 3-4 ]      a short or missing shard leaves a gap
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_mars.sharding import layout
from dist_mars.sharding.shard import RowShard


class Copies:
    """Strided ones are kept apart: one would take all of them off the multi-tensor path."""

    def __init__(self) -> None:
        self._batches: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}

    def add(self, target: Tensor, source: Tensor, shard: RowShard) -> None:
        targets, sources = self._batches.setdefault(shard.in_one_piece, ([], []))
        targets.append(target)
        sources.append(source)

    def run(self) -> None:
        for targets, sources in self._batches.values():
            torch._foreach_copy_(targets, sources)


class Bucket:
    """Shards of one dtype, at `rows` of the table. Unless `in_place`, `weights` is stepped."""

    def __init__(self, shards: Sequence[RowShard], rows: Sequence[int], in_place: bool) -> None:
        # Sizes that would leave the next shard unaligned go last.
        order = sorted(range(len(shards)), key=lambda i: shards[i].room % layout.ALIGNMENT > 0)
        self.shards, self.rows = [shards[i] for i in order], [rows[i] for i in order]
        self.params = [shard.param for shard in self.shards]
        # Unlike detach(), this has its own version: a late write must not spoil a saved weight.
        self.wholes = [param.data for param in self.params]
        self.ranks = shards[0].ranks
        self.steps: list[Tensor] = []  # the tensors' counters, once they have state
        rooms = [shard.room for shard in self.shards]
        self.width = layout.aligned(sum(rooms))  # of a row
        self.rooms = [*rooms, self.width - sum(rooms)]
        self.weights = self.params[0].new_zeros(0 if in_place else self.width)
        self._fetches = Copies()
        for shard, weight in zip(self.shards, () if in_place else self.split(self.weights)):
            shard.weight = weight
            self._fetches.add(weight, shard.model_rows, shard)

    def split(self, row: Tensor) -> list[Tensor]:
        """This rank's row, as a tensor for each shard."""
        parts = row.split_with_sizes(self.rooms)
        return [s.laid_out(part, s.model_rows.shape) for s, part in zip(self.shards, parts)]

    def fetch_weights(self) -> None:
        self._fetches.run()
