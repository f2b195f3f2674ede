"""One collective for a bucket, through a buffer that has a row for each rank.

Views are made once, so that packing and unpacking take a few operations whatever a bucket holds.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.algorithm.state import as_real
from dist_mars.compat import private
from dist_mars.sharding.bucket import Bucket, Copies
from dist_mars.sharding.transports.base import Hops


def has_reduce_scatter(group: dist.ProcessGroup, device: torch.device) -> bool:
    """gloo's moves twice the bytes of an all-to-all."""
    return f"{device.type}:gloo" not in dist.get_backend_config(group)


class Staged:
    """What cannot be copied `straight` passes through a stage of (ranks, room)."""

    def __init__(self, bucket: Bucket, group: dist.ProcessGroup, straight: list[bool]) -> None:
        self._bucket, self._group, ranks = bucket, group, bucket.ranks
        rooms = [0 if flag else shard.room for shard, flag in zip(bucket.shards, straight)]
        self._scratch = bucket.weights.new_empty(ranks * sum(rooms))
        parts = self._scratch.split_with_sizes([ranks * room for room in rooms])
        self._stages = [part.view(ranks, room) for part, room in zip(parts, rooms)]
        self._scratch.untyped_storage().resize_(0)
        self._padding = bucket.weights.new_zeros(ranks, bucket.rooms[-1])

    @contextmanager
    def _staging(self) -> Iterator[None]:
        """The stages have memory only in here. Their views outlive it, as FSDP2's do."""
        self._scratch.untyped_storage().resize_(self._scratch.nbytes)
        yield
        self._scratch.untyped_storage().resize_(0)


class Reduce(Staged):
    def __init__(self, bucket: Bucket, group: dist.ProcessGroup, dtype: torch.dtype) -> None:
        super().__init__(bucket, group, [shard.in_one_piece for shard in bucket.shards])
        self._dtype = dtype
        self.forget()

    def hops(self, grads: list[Tensor], mean: Tensor) -> Hops:
        ranks, group, sent = self._bucket.ranks, self._group, self.pack(grads).to(self._dtype)
        if has_reduce_scatter(group, mean.device):
            arrived = mean if mean.dtype == sent.dtype else sent.new_empty(len(mean))
            # AVG divides first, so fp16 cannot overflow. FSDP2 found NCCL's wrong on a single rank.
            op = dist.ReduceOp.AVG if ranks > 1 else dist.ReduceOp.SUM
            work = private.reduce_scatter(as_real(arrived), as_real(sent), op, group)
        else:
            arrived = torch.empty_like(sent)
            work = dist.all_to_all_single(as_real(arrived), as_real(sent), None, None, group, True)
        yield
        work.wait()
        if len(arrived) > len(mean):
            wide = torch.promote_types(mean.dtype, torch.float32)
            torch.div(arrived.view(ranks, -1).sum(0, dtype=wide), ranks, out=mean)
        elif arrived is not mean:
            mean.copy_(arrived)

    def pack(self, grads: list[Tensor]) -> Tensor:
        """A new buffer. The views of `grads` are kept, for as long as the same ones come again."""
        buffer = self._scratch.new_empty(self._bucket.ranks, self._bucket.width)
        with self._staging():
            if not self._grads or not all(map(operator.is_, grads, self._grads)):
                self._view(grads)
            self._copies.run()
            if self._chunks:
                private.chunk_cat(self._chunks, buffer)
        return buffer.view(-1)

    def forget(self) -> None:
        self._grads: list[Tensor] = []
        self._chunks: list[Tensor] = []
        self._copies = Copies()

    def _view(self, grads: list[Tensor]) -> None:
        self._grads, self._copies, chunks = grads, Copies(), []
        for shard, grad, stage in zip(self._bucket.shards, grads, self._stages):
            chunks.append(shard.as_rows(grad) if shard.in_one_piece else stage)
            for whole, staged in () if shard.in_one_piece else shard.pairs(grad, stage):
                self._copies.add(staged, whole, shard)
        self._chunks = [chunk for chunk in (*chunks, self._padding) if chunk.numel()]


class Gather(Staged):
    buffered = True

    def __init__(self, bucket: Bucket, group: dist.ProcessGroup) -> None:
        super().__init__(bucket, group, [shard.even for shard in bucket.shards])

    def hops(self) -> Hops:
        ours = self._bucket.weights
        buffer = ours.new_empty(self._bucket.ranks * len(ours))
        work = private.all_gather(as_real(buffer), as_real(ours), self._group)
        yield
        work.wait()
        self.unpack(buffer)

    def unpack(self, buffer: Tensor) -> None:
        with self._staging():
            outs, copies = self._views
            rows = buffer.view(self._bucket.ranks, self._bucket.width)
            torch.split_with_sizes_copy(rows, self._bucket.rooms, dim=1, out=outs)
            copies.run()

    @cached_property
    def _views(self) -> tuple[list[Tensor], Copies]:
        outs, copies = [], Copies()
        for shard, stage in zip(self._bucket.shards, self._stages):
            weight = shard.param.detach()
            outs.append(
                shard.as_rows(weight).view(shard.ranks, shard.room) if shard.even else stage
            )
            if shard.dim is None:  # every rank has stepped it; rank 0's counts
                copies.add(weight, stage[0, 0], shard)
            elif not shard.even:
                for pair in shard.pairs(weight, stage):
                    copies.add(*pair, shard)
        return [*outs, self._padding], copies
