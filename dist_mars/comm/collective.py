"""The interface of a collective on the tensors of a BufferLayout.

A collective is a generator: it starts a stage before each `yield`, and waits for it after. The
caller drives it, so all stages start from one thread in one order. Collectives that start from the
callbacks of futures get reordered, which gives wrong sums and no error.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from dist_mars.comm.communicator import Communicator
from dist_mars.comm.layout import BufferLayout

Stages = Iterator[None]


def wait_later(work: Any) -> Stages:
    """Ends the stage that has started `work`, if any, and begins the next by waiting for it."""
    yield
    if work:
        work.wait()


class Pending:
    """A collective that has started. All ranks must start and advance theirs in one order."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        next(stages, None)

    def advance(self) -> bool:
        """Waits for the present stage and starts the next. Returns whether it has finished."""
        return next(self._stages, True) is True

    def wait(self) -> None:
        while not self.advance():
            pass


class Collective:
    """Moves data between full tensors and this rank's flat buffer of their shards.

    A reduce-scatter writes the mean of the ranks' `tensors` into `buffer`. An all-gather writes the
    ranks' buffers into `tensors`.
    """

    def __init__(self, layout: BufferLayout, comm: Communicator) -> None:
        self.layout, self.comm = layout, comm

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        raise NotImplementedError

    def release(self) -> None:
        """Drops any views of the last tensors, so that their memory can be freed."""
