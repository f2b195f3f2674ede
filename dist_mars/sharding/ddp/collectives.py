"""Chooses how each bucket's gradients and weights travel.

Gradients are reduce-scattered among the ranks of a replica, and then all-reduced between replicas.
Weights are all-gathered inside the replica.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from dist_mars.comm import p2p, packed, quantized, replicated
from dist_mars.comm.all_reduce import Matrix, QuantizedAllReduce, ReplicaGroups, exact_all_reduce
from dist_mars.comm.collective import Collective, Stages
from dist_mars.comm.communicator import Communicator, Traffic
from dist_mars.comm.groups import Subgroups
from dist_mars.comm.layout import BufferLayout
from dist_mars.comm.nodes import Relays
from dist_mars.comm.quantizer import Seed, make_quantizer
from dist_mars.sharding.ddp.options import HookOptions
from dist_mars.sharding.ddp.shard import ParamShard
from dist_mars.sharding.ddp.topology import Topology


class Collectives(NamedTuple):
    reduce_scatter: Collective
    all_reduce: Callable[[Tensor], Stages]  # of the shards that it leaves
    gather_params: Collective
    gather_uncompressed: Collective  # for gradients, and for weights that must arrive unchanged
    in_place: bool  # whether the step may write the model's weights directly


class CollectiveFactory:
    """Makes the process groups that `options` need, and then each bucket's collectives."""

    def __init__(
        self, topology: Topology, traffic: Traffic, options: HookOptions,
        subgroups: Subgroups | None = None,
    ) -> None:  # fmt: skip
        self.options, self._topology, t = options, topology, topology
        self.for_grads = Communicator(t.shard_group, "gradients", traffic)
        self.for_params = Communicator(t.shard_group, "weights", traffic)
        self._between = t.replica_group and Communicator(t.replica_group, "gradients", traffic)
        self._relays = self._replica_groups = None
        if subgroups and options.overlap_gather:
            self.for_params = Communicator(subgroups.get(t.row, "gather"), "weights", traffic)
        if subgroups and options.compress and self._between:
            nodes = t.nodes_of(t.column)
            self._replica_groups = ReplicaGroups(self._between, subgroups, t.column, nodes)
        # A replica's own traffic is compressed only if it leaves a node, or if there is no other.
        spans_nodes = any(len(set(t.nodes_of(row))) > 1 for row in t.grid)
        if options.compress and len(t.row) > 1 and (spans_nodes or not self._between):
            self._relays = Relays(t.nodes_of(t.row), t.shard_group.rank())

    def is_compressed(self, shard: ParamShard) -> bool:
        travels = self._replica_groups or (self._relays and shard.spec.is_split)
        return bool(travels) and quantized.is_compressed(shard.param)

    def kind_of(self, shard: ParamShard) -> Hashable:
        """Returns a key that is equal for tensors that can share a bucket."""
        spec = shard.spec
        return self.is_compressed(shard), p2p.applies(spec), spec.is_split, spec.dtype, spec.device

    def make(
        self, shard: ParamShard, layout: BufferLayout, counters: dict[int, Tensor]
    ) -> Collectives:
        """Returns a bucket's collectives, given one shard and the step counts by plan index."""

        def seeds(*key: int) -> list[Seed]:
            return [Seed(hash((*key, i)) & 0xFFFFFFFF, step) for i, step in counters.items()]

        spec, rank = shard.spec, self._topology.group.rank()
        is_compressed = self.is_compressed(shard)
        reduce = _reduce_scatter(layout, self.for_grads, self.options.reduce_dtype)
        gather = _all_gather(layout, self.for_params)
        is_alone = spec.ranks == 1 and all(each.is_dense for each in layout.specs)
        in_place = (p2p.applies(spec) or is_alone) and not self.options.step_in_backward
        if self._relays and is_compressed and spec.is_split:
            quantizer = make_quantizer(layout, seeds(rank))
            reduce = quantized.ReduceScatter(layout, self.for_grads, quantizer, self._relays)
            # A 16-bit weight travels uncompressed, since `remainder` only fits its exact value.
            if layout.dtype == torch.float32:
                quantizer = make_quantizer(layout, seeds(spec.rank))  # the same in every replica
                gather = quantized.AllGather(layout, self.for_params, quantizer, self._relays)
                in_place = False
        # Seeded by replica and shard, so that ranks with the same unsplit tensor draw equal noise.
        key = self._topology.grid.index(self._topology.row), spec.rank * spec.is_split
        all_reduce = self._all_reduce(layout, seeds(*key) if is_compressed else [])
        return Collectives(
            reduce, all_reduce, gather, _all_gather(layout, self.for_grads), in_place
        )

    def _all_reduce(self, layout: BufferLayout, seeds: list[Seed]) -> Callable[[Tensor], Stages]:
        factor, starts = 1 / len(self._topology.grid), itertools.accumulate([0, *layout.sizes])
        matrices = [
            Matrix(start, spec.in_memory_order(spec.local_shape), seed)
            for spec, start, seed in zip(layout.specs, starts, seeds)
            if spec.local_shape.numel()
        ]
        groups = self._replica_groups if seeds else None
        if groups and matrices:
            collective = QuantizedAllReduce(matrices, layout.zeros(0), groups)
            return functools.partial(collective, factor=factor)
        if groups or not self._between:  # a rank whose shards are empty still keeps in step
            return lambda _: iter([None] * (groups.stages if groups else 0))
        dtype = None if layout.dtype.is_complex else self.options.reduce_dtype
        return functools.partial(exact_all_reduce, comm=self._between, factor=factor, dtype=dtype)


def _reduce_scatter(
    layout: BufferLayout, comm: Communicator, dtype: torch.dtype | None
) -> Collective:
    """Returns an uncompressed reduce-scatter, which sends real tensors as `dtype` if given."""
    spec = layout.specs[0]
    dtype = spec.dtype if dtype is None or spec.dtype.is_complex else dtype
    if p2p.applies(spec) and dtype == spec.dtype:
        return p2p.ReduceScatter(layout, comm)
    return (packed.ReduceScatter if spec.is_split else replicated.AllReduce)(layout, comm, dtype)


def _all_gather(layout: BufferLayout, comm: Communicator) -> Collective:
    if not layout.specs[0].is_split:
        return replicated.Broadcast(layout, comm)
    return (p2p.AllGather if p2p.applies(layout.specs[0]) else packed.AllGather)(layout, comm)
