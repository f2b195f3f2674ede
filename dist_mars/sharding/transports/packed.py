"""One collective for a bucket, through a buffer that has a row for each rank.

Views are made once, so that packing and unpacking take a few operations whatever a bucket holds.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.compat import private
from dist_mars.primitives.strides import as_real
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
        self.forget()

    def forget(self) -> None:
        self._wholes: list[Tensor] = []
        self._views: list[Tensor] = []
        self._copies = Copies()

    def _is_new(self, wholes: list[Tensor]) -> bool:
        """The views of whole tensors are kept, for as long as the same ones come again."""
        if self._wholes and all(map(operator.is_, wholes, self._wholes)):
            return False
        self.forget()
        self._wholes = wholes
        return True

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

    def hops(self, grads: list[Tensor], mean: Tensor) -> Hops:
        ranks, group, sent = self._bucket.ranks, self._group, self.pack(grads)
        if has_reduce_scatter(group, mean.device):
            # ReduceOp.AVG would round 1 / ranks to bf16, and rule out NVSwitch's own reduction.
            # Only fp16 must be divided first; a shard is quicker to divide than the bucket.
            first = self._dtype == torch.float16
            sent = (sent.div_(ranks) if first else sent).to(self._dtype)
            arrived = mean if mean.dtype == sent.dtype else sent.new_empty(len(mean))
            work = private.reduce_scatter(as_real(arrived), as_real(sent), dist.ReduceOp.SUM, group)
            yield
            work.wait()
            wide = torch.promote_types(arrived.dtype, mean.dtype)
            torch.div(arrived.to(wide), 1 if first else ranks, out=mean)
        else:
            sent = sent.to(self._dtype)
            arrived = torch.empty_like(sent)
            work = dist.all_to_all_single(as_real(arrived), as_real(sent), None, None, group, True)
            yield
            work.wait()
            wide = torch.promote_types(mean.dtype, torch.float32)
            torch.div(arrived.view(ranks, -1).sum(0, dtype=wide), ranks, out=mean)

    def pack(self, grads: list[Tensor]) -> Tensor:
        buffer = self._scratch.new_empty(self._bucket.ranks, self._bucket.width)
        with self._staging():
            if self._is_new(grads):
                self._view(grads)
            self._copies.run()
            if self._views:
                private.chunk_cat(self._views, buffer)
        return buffer.view(-1)

    def _view(self, grads: list[Tensor]) -> None:
        chunks = []
        for shard, grad, stage in zip(self._bucket.shards, grads, self._stages):
            chunks.append(shard.as_rows(grad) if shard.in_one_piece else stage)
            for whole, staged in () if shard.in_one_piece else shard.pairs(grad, stage):
                self._copies.add(staged, whole, shard)
        self._views = [chunk for chunk in (*chunks, self._padding) if chunk.numel()]


class Gather(Staged):
    buffered = True

    def __init__(self, bucket: Bucket, group: dist.ProcessGroup) -> None:
        super().__init__(bucket, group, [shard.even for shard in bucket.shards])

    def hops(self, row: Tensor, wholes: list[Tensor]) -> Hops:
        buffer = row.new_empty(self._bucket.ranks * len(row))
        work = private.all_gather(as_real(buffer), as_real(row), self._group)
        yield
        work.wait()
        self.unpack(buffer, wholes)

    def unpack(self, buffer: Tensor, wholes: list[Tensor]) -> None:
        with self._staging():
            if self._is_new(wholes):
                self._view(wholes)
            rows = buffer.view(self._bucket.ranks, self._bucket.width)
            torch.split_with_sizes_copy(rows, self._bucket.rooms, dim=1, out=self._views)
            self._copies.run()

    def _view(self, wholes: list[Tensor]) -> None:
        for shard, whole, stage in zip(self._bucket.shards, wholes, self._stages):
            self._views.append(
                shard.as_rows(whole).view(shard.ranks, shard.room) if shard.even else stage
            )
            for pair in () if shard.even else shard.pairs(whole, stage):
                self._copies.add(*pair, shard)
        self._views.append(self._padding)
