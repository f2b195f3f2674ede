"""The collectives of a step whose tensors are sharded over a mesh."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dist_mars.algorithm.clip import COLUMNS, USED
from dist_mars.comm.communicator import Communicator, Traffic
from dist_mars.engine.comm import MatrixBatch, StepComm
from dist_mars.engine.shard import Shard
from dist_mars.mesh.matrices import precondition_shards
from dist_mars.mesh.shard import DTensorShard, on_device_type
from dist_mars.primitives.upload import upload


class _MeshDim(NamedTuple):
    """One dimension of a mesh, and which of the step's tensors are on it."""

    comm: Communicator
    device_type: str
    indices: Tensor | None  # None for all
    repeated: Tensor | None  # a mask of the sums that a lower rank also has, if there are any


class MeshStepComm(StepComm):
    """Takes one all-reduce for each mesh dimension, however many tensors there are."""

    def __init__(self, shards: Sequence[Shard], traffic: Traffic) -> None:
        self._shards, self._traffic = shards, traffic
        found: dict[tuple, dict[int, bool]] = {}
        for i, shard in enumerate(shards):
            if isinstance(shard, DTensorShard):
                for group, is_repeated in shard.groups_for_sums():
                    found.setdefault((group, shard.mesh.device_type), {})[i] = is_repeated
        device, self._dims = shards[0].weight.device, []
        for (group, device_type), replicated in found.items():
            flags = [flag and c != USED for flag in replicated.values() for c in range(COLUMNS)]
            indices = repeated = None
            if len(replicated) < len(shards):
                indices = upload(list(replicated), torch.int64, device)
            if any(flags):
                repeated = upload(flags, torch.bool, device).view(-1, COLUMNS)
            comm = Communicator(group, "sums", traffic)
            self._dims.append(_MeshDim(comm, device_type, indices, repeated))

    def start_all_reduce(self, sums: Tensor, first: int, last: int) -> Callable[[], None]:
        columns = slice(first, last + 1)

        def start(dim: _MeshDim) -> Callable[[], None]:
            entries = slice(None) if dim.indices is None else dim.indices, columns
            message = sums[entries].clone(memory_format=torch.contiguous_format)
            if dim.repeated is not None:
                message.masked_fill_(dim.repeated[:, columns], 0)
            message = on_device_type(message, dim.device_type)
            work = dim.comm.all_reduce(message)

            def wait() -> None:
                work.wait()
                sums[entries] = message.to(sums.device)

            return wait

        for dim in self._dims[:-1]:
            start(dim)()
        return start(self._dims[-1])

    def group_of(self, index: int) -> tuple[Hashable, int]:
        shard = self._shards[index]
        if not isinstance(shard, DTensorShard):
            return None, 1
        return shard.mesh, math.prod(map(shard.mesh.size, shard.splits()))

    def precondition(self, batches: Sequence[MatrixBatch]) -> None:
        shards = [self._shards[batch.indices[0]] for batch in batches]
        precondition_shards(batches, shards, self._traffic)
