"""A reduce-scatter and an all-gather that send 8-bit values.

    reduce-scatter   1. inside a node, to each shard's relay, which adds them up   2. to the owner
    all-gather       1. from the owner to its relay in each other node             2. inside a node

So a node's link carries each shard once. On one node, or with one rank on each, only the stage
inside is left.
"""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dist_mars.comm.collective import Collective, Stages, wait_later
from dist_mars.comm.communicator import Communicator
from dist_mars.comm.layout import BufferLayout
from dist_mars.comm.nodes import Relays
from dist_mars.comm.quantizer import Quantizer
from dist_mars.primitives.blocks import is_worth_quantizing
from dist_mars.primitives.strides import is_dense
from dist_mars.primitives.upload import upload


def can_quantize(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float32, torch.bfloat16, torch.float16) and is_dense(tensor)


def is_compressed(param: Tensor) -> bool:
    """Returns whether compression sends this tensor in 8 bits."""
    return is_worth_quantizing(list(param.shape)) and can_quantize(param)


def warn_of_uncompressed(params: Sequence[Tensor]) -> None:
    large = (param for param in params if is_worth_quantizing(list(param.shape)))
    if left := [param for param in large if not can_quantize(param)]:
        warnings.warn(
            f"compress=True leaves {len(left)} matrices uncompressed, such as one of "
            f"{left[0].dtype} with strides {left[0].stride()}: it takes fp32, bf16 or fp16 "
            "weights without gaps in memory",
            stacklevel=2,
        )


class _Quantized(Collective):
    def __init__(
        self, layout: BufferLayout, comm: Communicator, quantizer: Quantizer, relays: Relays
    ) -> None:
        super().__init__(layout, comm)
        self._quantizer, self._relays, self._served = quantizer, relays, relays.served[relays.rank]
        self._own, self._relayed = self._upload([relays.rank]), self._served[:-1]

    def _upload(self, ranks: Sequence[int]) -> Tensor:
        return upload(ranks, torch.int64, self.layout.device)

    def _exchange(
        self, sent: Tensor, to: Mapping[int, int], received: Tensor, of: Mapping[int, int]
    ) -> Stages:
        """Runs an all-to-all. `to` and `of` count the chunks for each rank, and from it."""
        ranks = range(self._relays.ranks)
        ins, outs = ([counts.get(rank, 0) for rank in ranks] for counts in (of, to))
        return wait_later(self.comm.all_to_all(received, sent, ins, outs))


class ReduceScatter(_Quantized):
    def __init__(
        self, layout: BufferLayout, comm: Communicator, quantizer: Quantizer, relays: Relays
    ) -> None:
        super().__init__(layout, comm, quantizer, relays)
        peers = [rank for rank in relays.local if rank != relays.rank]
        self._to = {peer: len(relays.served[peer]) for peer in peers}
        self._sent = self._upload([owner for peer in peers for owner in relays.served[peer]])
        self._added = self._upload(self._served)

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        quantizer, relays, served = self._quantizer, self._relays, len(self._served)
        sent, received = quantizer.empty(len(self._sent)), quantizer.empty(len(self._to), served)
        quantizer.quantize(self._sent, tensors, None, sent)
        yield from self._exchange(
            sent, self._to, received.flatten(0, 1), dict.fromkeys(self._to, served)
        )
        sums = buffer[None] if relays.flat else buffer.new_zeros(served, len(buffer))
        quantizer.dequantize(self._added, tensors, sums, received, 1 / relays.ranks)
        if relays.flat:
            return
        sent, received = quantizer.empty(served - 1), quantizer.empty(len(relays.ours))
        quantizer.quantize(self._added[:-1], [], sums, sent)
        buffer.copy_(sums[-1])
        del sums
        yield from self._exchange(
            sent, dict.fromkeys(self._relayed, 1), received, dict.fromkeys(relays.ours, 1)
        )
        quantizer.dequantize(self._own, [], buffer[None], received[:, None])


class AllGather(_Quantized):
    """Sends `buffer - tensors`. Its owner adds the quantized update too, so all ranks agree."""

    def __init__(
        self, layout: BufferLayout, comm: Communicator, quantizer: Quantizer, relays: Relays
    ) -> None:
        super().__init__(layout, comm, quantizer, relays)
        self._of = {rank: len(relays.served[rank]) for rank in relays.local}
        self._owners = self._upload([owner for rank in self._of for owner in relays.served[rank]])

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        quantizer, relays = self._quantizer, self._relays
        own, received = quantizer.empty(len(self._served)), quantizer.empty(relays.ranks)
        quantizer.quantize(self._own, tensors, buffer[None], own[-1:])
        if relays.flat:
            yield from wait_later(self.comm.all_gather(received, own))
        else:
            sent, to = own[-1:].repeat(len(relays.ours), 1), dict.fromkeys(relays.ours, 1)
            yield from self._exchange(sent, to, own[:-1], dict.fromkeys(self._relayed, 1))
            sent = own.repeat(len(self._of), 1)
            yield from self._exchange(sent, dict.fromkeys(self._of, len(own)), received, self._of)
        quantizer.dequantize(self._owners, tensors, None, received[None], is_update=True)
