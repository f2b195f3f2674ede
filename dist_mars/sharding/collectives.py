"""The two exchanges of a parcel: gradients to their owners, and new weights to everyone."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars import compat
from dist_mars.sharding import direct
from dist_mars.sharding.parcel import Parcel
from dist_mars.state import as_real


class Buffers:
    """Reuses CPU memory, where a fresh page costs a fault. CUDA's allocator already does that."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def take(self, elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = elements * dtype.itemsize
        if device.type == "cpu":
            for i, memory in enumerate(self._free):
                # A much larger one could be tied up until step() by a single rank's rows.
                if size <= memory.numel() <= 1.5 * size:
                    return self._free.pop(i)[:size].view(dtype)
        return torch.empty(elements, dtype=dtype, device=device)

    def clear(self) -> None:
        self._free.clear()

    def give(self, buffer: Tensor) -> None:
        if buffer.is_cpu:
            self._free.append(torch.empty(0, dtype=torch.uint8).set_(buffer.untyped_storage()))
            self._free.sort(key=Tensor.numel)


class Exchange:
    """Every collective is started by the caller's thread, and every result is waited for."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.buffers = Buffers()

    def start_reduce(
        self, parcel: Parcel, grads: Sequence[Tensor], dtype: torch.dtype | None
    ) -> Callable[[], Tensor]:
        """Call the result for this rank's row of the mean gradient, a buffer to give back."""
        size, device = parcel.width, parcel.weights.device
        dtype = grads[0].dtype if dtype is None or grads[0].is_complex() else dtype
        if parcel.direct and dtype == grads[0].dtype:
            return self._start_direct_reduce(parcel, grads)
        sent = self.buffers.take(parcel.ranks * size, dtype, device)
        parcel.pack_gradients(grads, sent)
        if self._has_reduce_scatter(device):
            arrived = self.buffers.take(size, dtype, device)
            work = compat.reduce_scatter(as_real(arrived), as_real(sent), self.group)
        else:
            arrived = self.buffers.take(parcel.ranks * size, dtype, device)
            work = dist.all_to_all_single(
                as_real(arrived), as_real(sent), group=self.group, async_op=True
            )

        def wait() -> Tensor:
            work.wait()
            self.buffers.give(sent)
            return self._add_rows(arrived, parcel)

        return wait

    def _start_direct_reduce(self, parcel: Parcel, grads: Sequence[Tensor]) -> Callable[[], Tensor]:
        size, like = parcel.width, grads[0]
        arrived = self.buffers.take((parcel.ranks - 1) * size, like.dtype, like.device)
        works = direct.send_gradients(parcel, grads, arrived.view(-1, size), self.group)

        def wait() -> Tensor:
            compat.wait_for_messages(works, self.group)
            total = self._add_rows(arrived, parcel)
            if parcel.ranks > 2:
                total /= parcel.ranks - 1
            # From the others' mean to everyone's, in one pass.
            for block, share, grad in zip(parcel.blocks(total), parcel.shares, grads):
                block.lerp_(share.part_of(grad).to(block.dtype), 1 / parcel.ranks)
            return total

        return wait

    def _add_rows(self, arrived: Tensor, parcel: Parcel) -> Tensor:
        """In at least fp32, and in a buffer of one row, since it may be held until step()."""
        size = parcel.width
        dtype = torch.promote_types(parcel.weights.dtype, torch.float32)
        if arrived.numel() == size and arrived.dtype == dtype:
            return arrived
        first, *others = arrived.view(-1, size) if size else [arrived]
        total = self.buffers.take(size, dtype, arrived.device).copy_(first)
        for other in others:
            total += other
        self.buffers.give(arrived)
        return total

    def _has_reduce_scatter(self, device: torch.device) -> bool:
        """gloo's moves twice the bytes of an all-to-all."""
        return f"{device.type}:gloo" not in dist.get_backend_config(self.group)

    def gather_weights(self, parcels: Sequence[Parcel]) -> None:
        """Writes all ranks' rows into the model, unpacking one parcel while the next travels."""
        travelling: deque = deque()

        def land() -> None:
            parcel, buffer, work = travelling.popleft()
            work.wait()
            parcel.unpack_weights(buffer)
            self.buffers.give(buffer)

        works = [w for p in parcels if p.direct for w in direct.send_weights(p, self.group)]
        for parcel in (parcel for parcel in parcels if not parcel.direct):
            ours = parcel.weights
            buffer = self.buffers.take(parcel.ranks * ours.numel(), ours.dtype, ours.device)
            work = compat.all_gather(as_real(buffer), as_real(ours), self.group)
            travelling.append((parcel, buffer, work))
            if len(travelling) > 1:
                land()
        while travelling:
            land()
        compat.wait_for_messages(works, self.group)
