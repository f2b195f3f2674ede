"""A second CUDA stream for packing, stepping and unpacking. On a CPU it does nothing.

Work on it always begins by waiting for the model's stream, and the model's stream waits for it
before using or freeing what it touched. So the two can share memory without record_stream.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class SideStream:
    def __init__(self, params: Sequence[Tensor]) -> None:
        # A module that is spread over several GPUs keeps to their own streams.
        wanted = len({param.device for param in params}) == 1 and params[0].is_cuda
        self._stream = torch.cuda.Stream(params[0].device, priority=-1) if wanted else None

    def __bool__(self) -> bool:
        return self._stream is not None

    def after_current(self) -> contextlib.AbstractContextManager:
        if self._stream is None:
            return contextlib.nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return self._stream

    def join(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def marker(self, model_stream: torch.cuda.Stream) -> Callable[[], None]:
        """Returns a function that makes the current and model streams wait for the work so far."""
        assert self._stream is not None
        event = self._stream.record_event()

        def wait() -> None:
            for stream in {model_stream, torch.cuda.current_stream(model_stream.device)}:
                stream.wait_event(event)

        return wait
