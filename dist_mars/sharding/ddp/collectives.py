"""Chooses how each bucket's gradients and weights travel."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dist_mars.comm import p2p, quantized, select
from dist_mars.comm.collective import Collective
from dist_mars.comm.communicator import Communicator
from dist_mars.comm.layout import BufferLayout
from dist_mars.comm.nodes import Relays
from dist_mars.comm.quantizer import Seed, make_quantizer
from dist_mars.primitives.blocks import is_worth_quantizing
from dist_mars.sharding.ddp.options import HookOptions
from dist_mars.sharding.ddp.shard import ParamShard


class Collectives(NamedTuple):
    reduce: Collective  # of the gradients
    gather_params: Collective
    gather_exact: Collective  # for gradients, and for weights that must arrive unchanged
    in_place: bool  # whether the step may write the model's weights directly


@dataclass
class CollectiveFactory:
    options: HookOptions
    for_grads: Communicator
    for_params: Communicator  # the same ranks; with overlap_gather, in a group of their own
    relays: Relays | None = None  # None for no compression

    def is_quantized(self, shard: ParamShard) -> bool:
        param, is_sharded = shard.param, shard.spec.dim is not None and shard.spec.ranks > 1
        is_large = is_worth_quantizing(list(param.shape))
        return bool(self.relays) and is_sharded and is_large and quantized.can_quantize(param)

    def kind_of(self, shard: ParamShard) -> Hashable:
        """Returns a key that is equal for tensors that can share a bucket."""
        return self.is_quantized(shard), select.kind_of(shard.spec)

    def make(self, shard: ParamShard, layout: BufferLayout, seeds: Sequence[Seed]) -> Collectives:
        """Returns the collectives for a bucket of tensors of `shard`'s kind."""
        gather = select.all_gather(layout, self.for_params)
        in_place = p2p.applies(shard.spec) and not self.options.step_in_backward
        if self.relays and self.is_quantized(shard):
            quantizer = make_quantizer(layout, seeds)
            reduce: Collective = quantized.ReduceScatter(
                layout, self.for_grads, quantizer, self.relays
            )
            # A 16-bit weight must travel exactly: its remainder completes its owner's very value.
            if layout.dtype == torch.float32:
                gather = quantized.AllGather(layout, self.for_params, quantizer, self.relays)
                in_place = False
        else:
            reduce = select.reduce_scatter(layout, self.for_grads, self.options.reduce_dtype)
        return Collectives(reduce, gather, select.all_gather(layout, self.for_grads), in_place)


def warn_of_uncompressed(params: Sequence[Tensor]) -> None:
    large = (param for param in params if is_worth_quantizing(list(param.shape)))
    if left := [param for param in large if not quantized.can_quantize(param)]:
        warnings.warn(
            f"compress=True leaves {len(left)} matrices uncompressed, such as one of "
            f"{left[0].dtype} with strides {left[0].stride()}: it takes fp32, bf16 or fp16 "
            "weights without gaps in memory",
            stacklevel=2,
        )
