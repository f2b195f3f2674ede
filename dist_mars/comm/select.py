"""Chooses the exact collectives that suit a layout."""

from collections.abc import Hashable

import torch

from dist_mars.comm import p2p, packed, replicated
from dist_mars.comm.collective import Collective
from dist_mars.comm.communicator import Communicator
from dist_mars.comm.layout import BufferLayout, ShardSpec


def kind_of(spec: ShardSpec) -> Hashable:
    """Returns a key that is equal for tensors that can share a layout."""
    return p2p.applies(spec), spec.is_split, spec.dtype, spec.device


def reduce_scatter(
    layout: BufferLayout, comm: Communicator, dtype: torch.dtype | None = None
) -> Collective:
    """Returns one that sends real tensors as `dtype`, or as they are."""
    spec = layout.specs[0]
    dtype = spec.dtype if dtype is None or spec.dtype.is_complex else dtype
    if p2p.applies(spec) and dtype == spec.dtype:
        return p2p.ReduceScatter(layout, comm)
    return (packed.ReduceScatter if spec.is_split else replicated.AllReduce)(layout, comm, dtype)


def all_gather(layout: BufferLayout, comm: Communicator) -> Collective:
    if not layout.specs[0].is_split:
        return replicated.Broadcast(layout, comm)
    return (p2p.AllGather if p2p.applies(layout.specs[0]) else packed.AllGather)(layout, comm)
