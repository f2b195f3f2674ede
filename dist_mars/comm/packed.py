"""Collectives that pack all their tensors into one message, of shape (ranks, layout.numel).

Views are made once, so that packing and unpacking take a few operations for any number of tensors.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dist_mars.comm.collective import Collective, Stages, wait_later
from dist_mars.comm.communicator import Communicator
from dist_mars.comm.layout import BufferLayout, Copies
from dist_mars.compat import private


class _Packed(Collective):
    """Copies the tensors that are not `direct` through staging tensors of (ranks, padded_numel)."""

    def __init__(self, layout: BufferLayout, comm: Communicator, direct: list[bool]) -> None:
        super().__init__(layout, comm)
        sizes = [0 if flag else spec.padded_numel for spec, flag in zip(layout.specs, direct)]
        self._scratch = layout.zeros(layout.ranks * sum(sizes))
        pieces = self._scratch.split_with_sizes([layout.ranks * size for size in sizes])
        self._staging = [piece.view(layout.ranks, size) for piece, size in zip(pieces, sizes)]
        self._scratch.untyped_storage().resize_(0)
        self._padding = layout.zeros(layout.ranks, layout.sizes[-1])
        self.release()

    def release(self) -> None:
        self._tensors: list[Tensor] = []
        self._views: list[Tensor] = []
        self._copies = Copies()

    def _make_views(self, tensors: list[Tensor]) -> None:
        raise NotImplementedError

    @contextmanager
    def _viewing(self, tensors: list[Tensor]) -> Iterator[None]:
        """Makes the views valid for `tensors`. The staging tensors have memory only in here."""
        self._scratch.untyped_storage().resize_(self._scratch.nbytes)
        if not self._tensors or not all(map(operator.is_, tensors, self._tensors)):
            self.release()
            self._tensors = tensors
            self._make_views(tensors)
        yield
        self._scratch.untyped_storage().resize_(0)


class ReduceScatter(_Packed):
    """Sends the tensors as `dtype`."""

    def __init__(self, layout: BufferLayout, comm: Communicator, dtype: torch.dtype) -> None:
        super().__init__(layout, comm, [spec.is_contiguous for spec in layout.specs])
        self._dtype = dtype

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        ranks, sent = self.layout.ranks, self.pack(tensors)
        if self.comm.is_gloo(buffer.device):  # whose reduce-scatter moves twice the bytes
            sent = sent.to(self._dtype)
            received = torch.empty_like(sent)
            yield from wait_later(self.comm.all_to_all(received, sent))
            wide = torch.promote_types(buffer.dtype, torch.float32)
            torch.div(received.view(ranks, -1).sum(0, dtype=wide), ranks, out=buffer)
        else:
            # ReduceOp.AVG would round 1 / ranks to bf16, and rule out NVSwitch's own reduction.
            # Only fp16 must be divided first; a shard is quicker to divide than the message.
            first = self._dtype == torch.float16
            sent = (sent.div_(ranks) if first else sent).to(self._dtype)
            received = buffer if buffer.dtype == sent.dtype else sent.new_empty(len(buffer))
            yield from wait_later(self.comm.reduce_scatter(received, sent))
            wide = torch.promote_types(received.dtype, buffer.dtype)
            torch.div(received.to(wide), 1 if first else ranks, out=buffer)

    def pack(self, tensors: list[Tensor]) -> Tensor:
        message = self._scratch.new_empty(self.layout.ranks, self.layout.numel)
        with self._viewing(tensors):
            self._copies.run()
            if self._views:
                private.chunk_cat(self._views, message)
        return message.view(-1)

    def _make_views(self, tensors: list[Tensor]) -> None:
        views = []
        for spec, full, staging in zip(self.layout.specs, tensors, self._staging):
            views.append(spec.as_matrix(full) if spec.is_contiguous else staging)
            for source, target in () if spec.is_contiguous else spec.matching_views(full, staging):
                self._copies.add(target, source, spec)
        self._views = [view for view in (*views, self._padding) if view.numel()]


class AllGather(_Packed):
    def __init__(self, layout: BufferLayout, comm: Communicator) -> None:
        super().__init__(layout, comm, [spec.is_even for spec in layout.specs])

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        message = buffer.new_empty(self.layout.ranks, len(buffer))
        yield from wait_later(self.comm.all_gather(message, buffer))
        self.unpack(message, tensors)

    def unpack(self, message: Tensor, tensors: list[Tensor]) -> None:
        with self._viewing(tensors):
            torch.split_with_sizes_copy(message, self.layout.sizes, dim=1, out=self._views)
            self._copies.run()

    def _make_views(self, tensors: list[Tensor]) -> None:
        for spec, full, staging in zip(self.layout.specs, tensors, self._staging):
            stacked = spec.ranks, spec.padded_numel
            self._views.append(spec.as_matrix(full).view(stacked) if spec.is_even else staging)
            for pair in () if spec.is_even else spec.matching_views(full, staging):
                self._copies.add(*pair, spec)
        self._views.append(self._padding)


def exchange(
    sent: list[list[Tensor]], received: list[list[Tensor]], like: Tensor, comm: Communicator
) -> None:
    """Runs one all-to-all, given a list of tensors for each rank. They travel as `like` is."""
    sent_sizes, received_sizes = (
        [sum(map(Tensor.numel, tensors)) for tensors in side] for side in (sent, received)
    )
    sources, targets = ([t for tensors in side for t in tensors] for side in (sent, received))
    message, answer = like.new_empty(sum(sent_sizes)), like.new_empty(sum(received_sizes))
    if sources:
        torch._foreach_copy_(views_like(sources, message), sources)
    comm.all_to_all(answer, message, received_sizes, sent_sizes).wait()
    if targets:
        torch._foreach_copy_(targets, views_like(targets, answer))


def views_like(tensors: list[Tensor], flat: Tensor) -> list[Tensor]:
    """Splits `flat` into views with the shapes of `tensors`."""
    pieces = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors)]
