"""What every transport does."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from dist_mars.sharding.bucket import Bucket

# Starts a hop before each yield, and waits for it after. All ranks must take as many.
Hops = Iterator[None]


class Transfer:
    """Starts the first hop. All ranks must start and advance their transfers in one order."""

    def __init__(self, hops: Hops) -> None:
        self._hops = hops
        next(hops)

    def advance(self) -> bool:
        """Waits for the present hop and starts the next. Returns whether that was the last."""
        return next(self._hops, True) is True

    def wait(self) -> None:
        while not self.advance():
            pass


class Reduce(Protocol):
    def hops(self, grads: list[Tensor], mean: Tensor) -> Hops:
        """Fills `mean` with this rank's row of the mean gradient."""

    def forget(self) -> None:
        """Lets go of the last gradients, which are about to move."""


class Gather(Protocol):
    buffered: bool  # whether it needs memory of the bucket's size while it is under way

    def hops(self, row: Tensor, wholes: list[Tensor]) -> Hops:
        """Writes all ranks' rows into `wholes`. An empty `row` says that ours is there already."""

    def forget(self) -> None:
        """Lets go of the last `wholes`."""


class Route(NamedTuple):
    bucket: Bucket
    reduce: Reduce
    gather: Gather  # of the weights
    exact_gather: Gather  # of gradients, and of weights that must arrive unchanged
