"""Turns SIGTERM and Ctrl-C into a stop request, which the loop checks between steps."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PARENT = os.getppid()


@contextmanager
def stop_requests(timeout_seconds: float) -> Iterator[Callable[[], bool]]:
    """Yields a function that tells if any rank was signalled. It uses gloo, to avoid a GPU sync."""
    hosts = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in SIGNALS
    }
    # A torchrun that was killed outright signals nobody, but its ranks get a new parent. Any other
    # parent, such as a shell that put the rank in the background, is free to leave.
    under_torchrun = dist.is_torchelastic_launched()

    def vote() -> bool:
        votes = torch.tensor(len(received) + (under_torchrun and os.getppid() != _PARENT))
        dist.all_reduce(votes, group=hosts)
        return bool(votes)

    try:
        yield vote
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    dist.destroy_process_group(hosts)
