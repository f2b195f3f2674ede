"""Point-to-point collectives for large shards on CPUs, straight from and into the tensors.

There a copy costs about as much as the transfer. Packing, gloo's own staging and unpacking would
be three copies, and make the hook in `dist-mars bench iteration` a quarter slower.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.comm.collective import Collective, Stages
from dist_mars.comm.communicator import Communicator
from dist_mars.comm.layout import ShardSpec
from dist_mars.compat import private

# For a smaller shard, a message of its own costs more than packing.
SMALLEST_BYTES = 1 << 17
# Keeps our messages apart from the user's own on the same group. They match in the order sent.
TAG = 0x4D415253


def applies(spec: ShardSpec) -> bool:
    large = spec.padded_numel * spec.dtype.itemsize >= SMALLEST_BYTES
    return large and spec.ranks > 1 and spec.device.type == "cpu" and spec.is_contiguous


class ReduceScatter(Collective):
    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        layout, works = self.layout, []
        received = [buffer, *(torch.empty_like(buffer) for _ in range(layout.ranks - 2))]
        for peer, target in zip(_peers(self.comm), received):
            sent = [spec.shard(full, peer) for spec, full in zip(layout.specs, tensors)]
            works += _exchange(sent, layout.split(target), peer, self.comm)
        yield
        private.wait_for_messages(works, self.comm.group)
        total = buffer.to(torch.promote_types(buffer.dtype, torch.float32))  # fp16 would overflow
        for other in received[1:]:
            total.add_(other)
        for shard, spec, full in zip(layout.split(total), layout.specs, tensors):
            shard.add_(spec.shard(full))
        torch.div(total, layout.ranks, out=buffer)


class AllGather(Collective):
    """Sends the buffer's shards to every peer, or the tensors' own if the buffer is empty."""

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        specs, works = self.layout.specs, []
        own = [spec.shard(full) for spec, full in zip(specs, tensors)]
        sent = self.layout.split(buffer) if len(buffer) else own
        for peer in _peers(self.comm):
            theirs = [spec.shard(full, peer) for spec, full in zip(specs, tensors)]
            works += _exchange(sent, theirs, peer, self.comm)
        if len(buffer):
            torch._foreach_copy_(own, sent)
        yield
        private.wait_for_messages(works, self.comm.group)


def _peers(comm: Communicator) -> list[int]:
    """Lists the other ranks from the next one on, so that not all send to rank 0 first."""
    rank, ranks = comm.group.rank(), comm.group.size()
    return [(rank + offset) % ranks for offset in range(1, ranks)]


def _exchange(
    sent: Sequence[Tensor], received: Sequence[Tensor], peer: int, comm: Communicator
) -> list[dist.Work]:
    return [
        start(shard.as_strided([shard.numel()], [1]), peer, TAG)
        for start, shards in ((comm.recv, received), (comm.send, sent))
        for shard in shards
        if shard.numel()
    ]
