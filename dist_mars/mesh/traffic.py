"""The bytes that a rank sends, as the mean over the ranks."""

import math

from dist_mars.algorithm.preconditioners import Preconditioner, row_sq_shape, stack_dims
from dist_mars.engine.shard import Shard
from dist_mars.mesh.shard import DTensorShard

DIRECTION_BYTES = 2  # bf16


def all_reduce_bytes(size: float, ranks: int) -> float:
    return 2 * size * (ranks - 1) / ranks


def matrix_bytes(p: Preconditioner, shard: Shard) -> float:
    """For a tensor of a matrix type: its momentum to an owner, and the direction back."""
    if not isinstance(shard, DTensorShard):
        return 0
    shape = list(shard.param.shape)
    sizes = [(shard.mesh.size(axis), dim) for axis, dim in shard.splits().items()]
    cuts = [size for size, dim in sizes if dim >= stack_dims(p, shape)]
    # Those ranks that hold other matrices of a stack take no part.
    share = math.prod(cuts) / math.prod(size for size, _ in sizes)
    size = shard.param.numel() * DIRECTION_BYTES * share
    if len(cuts) > 1:  # every rank gathers it
        return size * (1 - 1 / math.prod(cuts))
    rows = 4 * math.prod(row_sq_shape(p, shape)) * share if p.kind == "normuon" else 0
    return sum(all_reduce_bytes(size / ranks + rows, ranks) for ranks in cuts)
