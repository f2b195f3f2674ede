"""Small tables from Python to a device, without making the host wait."""

from collections.abc import Sequence

import torch
from torch import Tensor


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_set_up_under_capture(device: torch.device) -> None:
    if capturing(device):
        raise RuntimeError(
            "MARS cannot create state or tables inside a CUDA graph, which would repeat that at "
            "each replay. Take one step first, also after loading; exact=True cannot be captured."
        )


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    if capturing(device):
        # A replay would read the host's memory again, long after it was reused. Fills carry
        # their values inside the graph.
        return torch.stack([torch.full((), value, dtype=dtype, device=device) for value in values])
    host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)
