"""Chooses each bucket's transports, once."""

from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist

from dist_mars.sharding.bucket import Bucket
from dist_mars.sharding.shard import RowShard
from dist_mars.sharding.transports import p2p, packed
from dist_mars.sharding.transports.base import Reduce, Route


def kind_of(shard: RowShard) -> Hashable:
    """Equal for tensors that can share a bucket."""
    return p2p.applies(shard), shard.param.dtype, shard.param.device


def route_for(
    shards: Sequence[RowShard],
    rows: Sequence[int],
    group: dist.ProcessGroup,
    weights_group: dist.ProcessGroup,
    reduce_dtype: torch.dtype | None,
    early: bool,
) -> Route:
    """`early` says that the shards are stepped before the model may change.

    The weights travel on `weights_group`, which has the same ranks. If it is not `group`, their
    hops may run on another thread, and must use no other group.
    """
    param, direct = shards[0].param, p2p.applies(shards[0])
    bucket = Bucket(shards, rows, in_place=direct and not early)
    dtype = param.dtype if reduce_dtype is None or param.is_complex() else reduce_dtype
    reduce: Reduce
    if direct and dtype == param.dtype:
        reduce = p2p.Reduce(bucket, group)
    else:
        reduce = packed.Reduce(bucket, group, dtype)
    gather = p2p.Gather if direct else packed.Gather
    return Route(bucket, reduce, gather(bucket, weights_group), gather(bucket, group))
