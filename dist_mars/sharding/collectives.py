"""The two exchanges of a parcel: gradients to their owners, and new weights to everyone."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars import compat
from dist_mars.sharding.parcel import Parcel
from dist_mars.state import as_real


class Buffers:
    """Reuses CPU memory, where a fresh page costs a fault. CUDA's allocator already does that."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def take(self, elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type == "cpu":
            for i, memory in enumerate(self._free):
                if memory.numel() >= elements * dtype.itemsize:
                    return self._free.pop(i)[: elements * dtype.itemsize].view(dtype)
            self._free = self._free[1:]  # too small, and would only pile up
        return torch.empty(elements, dtype=dtype, device=device)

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
        size, device = parcel.weights.numel(), parcel.weights.device
        dtype = grads[0].dtype if dtype is None or grads[0].is_complex() else dtype
        total_dtype = torch.promote_types(parcel.weights.dtype, torch.float32)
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
            if arrived.numel() == size and dtype == total_dtype:
                return arrived
            first, *others = arrived.view(-1, size) if size else [arrived]
            total = self.buffers.take(size, total_dtype, device).copy_(first)
            for other in others:
                total += other
            self.buffers.give(arrived)
            return total

        return wait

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

        for parcel in parcels:
            ours = parcel.weights
            buffer = self.buffers.take(parcel.ranks * ours.numel(), ours.dtype, ours.device)
            work = compat.all_gather(as_real(buffer), as_real(ours), self.group)
            travelling.append((parcel, buffer, work))
            if len(travelling) > 1:
                land()
        while travelling:
            land()
