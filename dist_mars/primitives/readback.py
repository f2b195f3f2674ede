"""Reads a small tensor back from a device later, so that nothing waits for it now."""

from typing import Any

import torch
from torch import Tensor


class Readback:
    """Starts the copy. Read it a step later, when a GPU has long finished it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._done = None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def tolist(self) -> Any:
        if self._done and not self._done.query():
            self._done.synchronize()
        return self._host.tolist()
