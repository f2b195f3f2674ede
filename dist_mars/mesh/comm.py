"""The collectives of a step over shards on a mesh."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.algorithm.clip import COLUMNS, USED
from dist_mars.engine.comm import ALONE, Comm, Stack
from dist_mars.engine.shard import Shard
from dist_mars.mesh.matrices import Link, precondition_shards
from dist_mars.mesh.shard import DTensorShard, on_device_type
from dist_mars.primitives.upload import upload


def comm_of(shards: Sequence[Shard]) -> Comm:
    return MeshComm(shards) if any(shard.spread for shard in shards) else ALONE


class Axis(NamedTuple):
    """One dimension of a mesh, and the rows of the table whose tensors live on it."""

    link: Link
    rows: Tensor | None  # None for all
    repeated: Tensor | None  # the entries that a lower rank also holds, if there are any


class MeshComm(Comm):
    """One all-reduce for each mesh dimension, however many tensors there are."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        found: dict[Link, dict[int, bool]] = {}
        for row, shard in enumerate(shards):
            if isinstance(shard, DTensorShard):
                for dim, group in enumerate(shard.mesh.get_all_groups()):
                    link = Link(group, shard.mesh.device_type)
                    found.setdefault(link, {})[row] = dim not in shard.splits()
        device = shards[0].weight.device
        self._axes = []
        for link, replicated in found.items():
            rows = upload(list(replicated), torch.int64, device)
            flags = [flag and c != USED for flag in replicated.values() for c in range(COLUMNS)]
            mask = upload(flags, torch.bool, device).view(-1, COLUMNS)
            everything, repeats = len(rows) == len(shards), link.group.rank() > 0 and any(flags)
            self._axes.append(Axis(link, None if everything else rows, mask if repeats else None))

    def start_reduce(self, sums: Tensor, first: int, last: int) -> Callable[[], None]:
        columns = slice(first, last + 1)

        def start(axis: Axis) -> Callable[[], None]:
            entries = slice(None) if axis.rows is None else axis.rows, columns
            part = sums[entries].clone(memory_format=torch.contiguous_format)
            if axis.repeated is not None:
                part.masked_fill_(axis.repeated[:, columns], 0)
            part = on_device_type(part, axis.link.device_type)
            work = dist.all_reduce(part, group=axis.link.group, async_op=True)

            def wait() -> None:
                work.wait()
                sums[entries] = part.to(sums.device)

            return wait

        for axis in self._axes[:-1]:
            start(axis)()
        return start(self._axes[-1])

    def team(self, row: int) -> tuple[Hashable, int]:
        shard = self._shards[row]
        if not isinstance(shard, DTensorShard):
            return None, 1
        return shard.mesh, math.prod(map(shard.mesh.size, shard.splits()))

    def precondition(self, stacks: Sequence[Stack]) -> None:
        precondition_shards(stacks, [self._shards[stack.rows[0]] for stack in stacks])
