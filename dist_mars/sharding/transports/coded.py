"""Gradients travel to their owners in 8 bits, and updates come back in 8 bits.

    reduce   1. inside a node, to each shard's relay, which adds them up   2. on to the owner
    gather   1. from the owner to its relay in each other node             2. inside each node

So a node's link carries each shard once. On one node, or with a rank on each, only the hop inside
is left. Every hop is an all-to-all on the one group, with nothing for the ranks that it leaves out.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.comm.quantizer import Codec, Cut, bytes_of, codec_for
from dist_mars.compat import private
from dist_mars.primitives import blocks
from dist_mars.primitives.strides import is_dense
from dist_mars.primitives.upload import upload
from dist_mars.sharding.bucket import Bucket
from dist_mars.sharding.shard import RowShard
from dist_mars.sharding.transports.base import Hops
from dist_mars.sharding.transports.nodes import Relays


def applies(shard: RowShard) -> bool:
    param, cut = shard.param, shard.dim is not None and shard.ranks > 1
    return cut and blocks.is_worth_quantizing(list(param.shape)) and _can_code(param)


def _can_code(param: Tensor) -> bool:
    return param.dtype in (torch.float32, torch.bfloat16, torch.float16) and is_dense(param)


def warn_of_uncoded(params: Sequence[Tensor]) -> None:
    """Of those that are large enough to matter."""
    if left := [
        p for p in params if blocks.is_worth_quantizing(list(p.shape)) and not _can_code(p)
    ]:
        warnings.warn(
            f"compress=True leaves {len(left)} matrices uncompressed, such as one of "
            f"{left[0].dtype} with strides {left[0].stride()}: it takes fp32, bf16 or fp16 "
            "weights without gaps in memory",
            stacklevel=2,
        )


def cut_of(shard: RowShard, start: int, key: int) -> Cut:
    param, dim = shard.param, shard.dim or 0
    total = param.size(dim) * param.stride(dim) if param.size(dim) > 1 else param.numel()
    runs, inner = param.numel() // total, total // param.size(dim)
    # A block that spanned rows would let a frequent token's row set a rare one's scale.
    sizes = [param.size(d) for d in sorted(range(param.dim()), key=param.stride, reverse=True)]
    row, per = math.prod(sizes[blocks.row_dim(sizes) :]), shard.room // runs
    return Cut(runs, total, per, per if inner % row else row, start, key)


def slot_bytes(shard: RowShard) -> int:
    """What one rank's shard takes on the wire."""
    return bytes_of(cut_of(shard, 0, 0))


class Coded:
    def __init__(self, bucket: Bucket, group: dist.ProcessGroup, relays: Relays) -> None:
        self._bucket, self._group, self._relays = bucket, group, relays
        self._duties = relays.duties[relays.rank]
        self._own, self._relayed = self._upload([relays.rank]), self._duties[:-1]

    @cached_property
    def _codec(self) -> Codec:
        bucket, cuts, start = self._bucket, [], 0
        for shard, row in zip(bucket.shards, bucket.rows):
            # The codec adds a small number for the shard and the hop.
            key = hash((self._relays.rank, row)) & 0xFFFFFFFF
            cuts.append(cut_of(shard, start, key))
            start += shard.room
        return codec_for(cuts, bucket.steps)

    def _upload(self, ranks: list[int]) -> Tensor:
        return upload(ranks, torch.int64, self._bucket.weights.device)

    def _slots(self, count: int) -> Tensor:
        return self._bucket.weights.new_empty(count, self._codec.slot_bytes, dtype=torch.uint8)

    def _swap(
        self, sent: Tensor, to: Mapping[int, int], arrived: Tensor, of: Mapping[int, int]
    ) -> dist.Work:
        """`to` and `of` say how many slots go to each rank, and come from it."""
        ranks = range(self._relays.ranks)
        ins, outs = ([counts.get(rank, 0) for rank in ranks] for counts in (of, to))
        return dist.all_to_all_single(arrived, sent, ins, outs, group=self._group, async_op=True)

    def forget(self) -> None:
        pass


class Reduce(Coded):
    def __init__(self, bucket: Bucket, group: dist.ProcessGroup, relays: Relays) -> None:
        super().__init__(bucket, group, relays)
        peers = [rank for rank in relays.local if rank != relays.rank]
        self._to = {peer: len(relays.duties[peer]) for peer in peers}
        self._sent = self._upload([owner for peer in peers for owner in relays.duties[peer]])
        self._added = self._upload(self._duties)

    def hops(self, grads: list[Tensor], mean: Tensor) -> Hops:
        codec, relays, duties = self._codec, self._relays, len(self._duties)
        sent, arrived = self._slots(len(self._sent)), self._slots(len(self._to) * duties)
        codec.encode(self._sent, grads, None, sent)
        work = self._swap(sent, self._to, arrived, dict.fromkeys(self._to, duties))
        yield
        work.wait()
        rows = mean[None] if relays.flat else mean.new_zeros(duties, len(mean))
        arrived = arrived.view(len(self._to), duties, codec.slot_bytes)
        codec.decode(self._added, grads, rows, arrived, 1 / relays.ranks)
        if relays.flat:
            return
        sent, arrived = self._slots(duties - 1), self._slots(len(relays.ours))
        codec.encode(self._added[:-1], [], rows, sent)
        mean.copy_(rows[-1])
        del rows
        work = self._swap(
            sent, dict.fromkeys(self._relayed, 1), arrived, dict.fromkeys(relays.ours, 1)
        )
        yield
        work.wait()
        codec.decode(self._own, [], mean[None], arrived[:, None])


class Gather(Coded):
    """The owner, too, adds the decoded update to its model, so the replicas stay bit-equal."""

    buffered = True

    def __init__(self, bucket: Bucket, group: dist.ProcessGroup, relays: Relays) -> None:
        super().__init__(bucket, group, relays)
        self._of = {rank: len(relays.duties[rank]) for rank in relays.local}
        self._owners = self._upload([owner for rank in self._of for owner in relays.duties[rank]])

    def hops(self, row: Tensor, wholes: list[Tensor]) -> Hops:
        codec, relays, held = self._codec, self._relays, self._slots(len(self._duties))
        codec.encode(self._own, wholes, row[None], held[-1:])
        if relays.flat:
            arrived = self._slots(relays.ranks)
            work = private.all_gather(arrived.view(-1), held.view(-1), self._group)
        else:
            sent, to = held[-1:].repeat(len(relays.ours), 1), dict.fromkeys(relays.ours, 1)
            work = self._swap(sent, to, held[:-1], dict.fromkeys(self._relayed, 1))
            yield
            work.wait()
            sent, arrived = held.repeat(len(self._of), 1), self._slots(relays.ranks)
            work = self._swap(sent, dict.fromkeys(self._of, len(held)), arrived, self._of)
        yield
        work.wait()
        codec.decode(self._owners, wholes, None, arrived[None])
