"""On CPUs, large blocks go point to point, straight from and into the tensors that hold them.

There a copy costs about as much as the transfer, and packing, gloo's own staging and unpacking
would be three of them.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.kernels.select import is_dense
from dist_mars.sharding.parcel import Parcel, RowShare
from dist_mars.state import as_real

# For a smaller block, a message of its own costs more than packing.
SMALLEST_BYTES = 1 << 17
# Keeps our messages apart from the user's own on the same group.
TAG_BASE = 0x4D415253


def applies(share: RowShare) -> bool:
    """The same on every rank, so it looks at rank 0's block."""
    param, first = share.param, share.rows(share.param, 0)
    large = first.nbytes >= SMALLEST_BYTES and share.dim is not None and share.ranks > 1
    return large and param.is_cpu and is_dense(param) and is_dense(first)


def send_gradients(
    parcel: Parcel, grads: Sequence[Tensor], arrived: Tensor, group: dist.ProcessGroup
) -> list[dist.Work]:
    """`arrived` gets a row from each other rank. The gradients are laid out like the weights."""
    works = []
    for peer, row in zip(_peers(group), arrived):
        sent = [share.rows(grad, peer) for share, grad in zip(parcel.shares, grads)]
        works += _swap(sent, parcel.blocks(row), parcel.rows, peer, group)
    return works


def send_weights(parcel: Parcel, group: dist.ProcessGroup) -> list[dist.Work]:
    works, ours = [], [share.weight for share in parcel.shares]
    for peer in _peers(group):
        theirs = [share.rows(share.param.detach(), peer) for share in parcel.shares]
        works += _swap(ours, theirs, parcel.rows, peer, group)
    if parcel.in_place:  # gloo writes behind autograd's back, maybe on a rank that has no rows
        torch.autograd.graph.increment_version([share.param for share in parcel.shares])
    else:
        for share in parcel.shares:
            share.model_rows.copy_(share.weight)
    return works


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
        start([as_real(block.as_strided([block.numel()], [1]))], peer, TAG_BASE + tag)
        for start, blocks in ((group.recv, received), (group.send, sent))
        for block, tag in zip(blocks, tags)
        if block.numel()
    ]
