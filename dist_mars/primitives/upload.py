"""Copies small tables from Python to a device, without making the host wait."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Pinned tensors that a CUDA graph reads at each replay, and so are never freed. A few kB a graph.
_READ_BY_GRAPHS: list[Tensor] = []


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def check_not_capturing(device: torch.device) -> None:
    if capturing(device):
        raise RuntimeError(
            "MARS cannot create state or tables inside a CUDA graph, which would repeat that at "
            "each replay. Take one step first, also after loading; exact=True cannot be captured."
        )


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    if capturing(device):
        _READ_BY_GRAPHS.append(host)
    return host.to(device, non_blocking=True)


class Table:
    """A cached upload, repeated only when the values change. Do not write to the result."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._last: tuple[Sequence[float], Tensor] | None = None

    def of(self, values: Sequence[float]) -> Tensor:
        if capturing(self._device):  # a graph needs a copy of its own
            return upload(values, self._dtype, self._device)
        if self._last is None or self._last[0] != values:
            self._last = values, upload(values, self._dtype, self._device)
        return self._last[1]
