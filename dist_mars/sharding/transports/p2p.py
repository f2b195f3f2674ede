"""On CPUs, large shards go point to point, straight from and into the tensors that hold them.

There a copy costs about as much as the transfer, and packing, gloo's own staging and unpacking
would be three of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.compat import private
from dist_mars.primitives.strides import as_real
from dist_mars.sharding.bucket import Bucket
from dist_mars.sharding.shard import RowShard
from dist_mars.sharding.transports.base import Hops

# For a smaller shard, a message of its own costs more than packing.
SMALLEST_BYTES = 1 << 17
# Keeps our messages apart from the user's own on the same group.
TAG_BASE = 0x4D415253


def applies(shard: RowShard) -> bool:
    """The same on every rank, so it looks at rank 0's shard."""
    large = shard.room * shard.param.element_size() >= SMALLEST_BYTES
    return large and shard.ranks > 1 and shard.param.is_cpu and shard.in_one_piece


class Reduce(NamedTuple):
    bucket: Bucket
    group: dist.ProcessGroup

    def hops(self, grads: list[Tensor], mean: Tensor) -> Hops:
        bucket, group, works = self.bucket, self.group, []
        # The first rank's gradients land in `mean` itself, unless that is of a wider type.
        rows = [mean if mean.dtype == grads[0].dtype else grads[0].new_empty(bucket.width)]
        rows += [grads[0].new_empty(bucket.width) for _ in range(bucket.ranks - 2)]
        for peer, row in zip(_peers(group), rows):
            sent = [shard.rows(grad, peer) for shard, grad in zip(bucket.shards, grads)]
            works += _swap(sent, bucket.split(row), bucket.rows, peer, group)
        yield
        private.wait_for_messages(works, group)
        wide = torch.promote_types(mean.dtype, torch.float32)  # fp16 would overflow
        total = mean.copy_(rows[0]) if mean.dtype == wide else rows[0].to(wide)
        for row in rows[1:]:
            total.add_(row)
        for part, shard, grad in zip(bucket.split(total), bucket.shards, grads):
            part.add_(shard.part_of(grad))
        torch.div(total, bucket.ranks, out=mean)

    def forget(self) -> None:
        pass


class Gather:
    buffered = False

    def __init__(self, bucket: Bucket, group: dist.ProcessGroup) -> None:
        self._bucket, self._group = bucket, group

    def hops(self, row: Tensor, wholes: list[Tensor]) -> Hops:
        bucket, group, works = self._bucket, self._group, []
        own = [shard.part_of(whole) for shard, whole in zip(bucket.shards, wholes)]
        ours = bucket.split(row) if len(row) else own
        for peer in _peers(group):
            theirs = [shard.rows(whole, peer) for shard, whole in zip(bucket.shards, wholes)]
            works += _swap(ours, theirs, bucket.rows, peer, group)
        if len(row):
            torch._foreach_copy_(own, ours)
        yield
        private.wait_for_messages(works, group)

    def forget(self) -> None:
        pass


def _peers(group: dist.ProcessGroup) -> list[int]:
    """Each rank starts with its neighbour, so that not all send to rank 0 first."""
    return [(group.rank() + offset) % group.size() for offset in range(1, group.size())]


def _swap(
    sent: Sequence[Tensor],
    received: Sequence[Tensor],
    tags: Sequence[int],
    peer: int,
    group: dist.ProcessGroup,
) -> list[dist.Work]:
    return [
        start([as_real(shard.as_strided([shard.numel()], [1]))], peer, TAG_BASE + tag)
        for start, shards in ((group.recv, received), (group.send, sent))
        for shard, tag in zip(shards, tags)
        if shard.numel()
    ]
