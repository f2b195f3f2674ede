"""Chooses each bucket's transports, once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from dist_mars.sharding.bucket import Bucket
from dist_mars.sharding.shard import RowShard
from dist_mars.sharding.transports import coded, p2p, packed, replicated
from dist_mars.sharding.transports.base import Gather, Reduce, Route
from dist_mars.sharding.transports.nodes import Relays


class Sent(NamedTuple):
    """The bytes that a rank sends for a tensor on each transport, as the mean over the ranks."""

    reduce: float
    gather: float
    exact_gather: float


@dataclass
class Router:
    group: dist.ProcessGroup
    # It has the same ranks. If it is not `group`, the weights' hops may run on another thread.
    weights_group: dist.ProcessGroup
    reduce_dtype: torch.dtype | None
    early: bool  # whether the shards are stepped before the model may change
    relays: Relays | None  # None for no compression

    def kind_of(self, shard: RowShard) -> Hashable:
        """Equal for tensors that can share a bucket."""
        ways = self.is_quantized(shard), p2p.applies(shard), shard.dim is None
        return ways, shard.param.dtype, shard.param.device

    def is_quantized(self, shard: RowShard) -> bool:
        return self.relays is not None and coded.applies(shard)

    def _sends_updates(self, shard: RowShard) -> bool:
        # A 16-bit weight's remainder completes the very value that its owner has.
        return self.is_quantized(shard) and shard.param.dtype == torch.float32

    def _dtype_for(self, shard: RowShard) -> torch.dtype:
        """In which its gradient travels, unless that is coded."""
        param = shard.param
        return param.dtype if param.is_complex() else self.reduce_dtype or param.dtype

    def bytes_for(self, shard: RowShard) -> Sent:
        uncut, peers = shard.dim is None, shard.ranks - 1
        unpadded = uncut or p2p.applies(shard)
        count = peers * (shard.param.numel() / shard.ranks if unpadded else shard.room)
        reduce = count * self._dtype_for(shard).itemsize * (2 if uncut else 1)
        exact = count * shard.param.itemsize
        if self.is_quantized(shard):
            reduce = peers * coded.slot_bytes(shard)
        return Sent(reduce, reduce if self._sends_updates(shard) else exact, exact)

    def route_for(self, shards: Sequence[RowShard], rows: Sequence[int]) -> Route:
        shard, param, group = shards[0], shards[0].param, self.group
        relays, direct = self.relays if self.is_quantized(shard) else None, p2p.applies(shard)
        updates, dtype = self._sends_updates(shard), self._dtype_for(shard)
        bucket = Bucket(shards, rows, in_place=direct and not self.early and not updates)
        reduce: Reduce
        if relays:
            reduce = coded.Reduce(bucket, group, relays)
        elif direct and dtype == param.dtype:
            reduce = p2p.Reduce(bucket, group)
        else:
            reduce = (replicated if shard.dim is None else packed).Reduce(bucket, group, dtype)
        exact = (replicated if shard.dim is None else p2p if direct else packed).Gather
        gather: Gather = exact(bucket, self.weights_group)
        if relays and updates:
            gather = coded.Gather(bucket, self.weights_group, relays)
        return Route(bucket, reduce, gather, exact(bucket, group))
