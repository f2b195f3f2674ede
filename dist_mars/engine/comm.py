"""What a step needs from the ranks that hold the other shards."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from dist_mars.algorithm.preconditioners import Preconditioner, precondition


class MatrixBatch(NamedTuple):
    """The shards of equal tensors of a matrix type, stacked along a new first dimension."""

    preconditioner: Preconditioner
    indices: list[int]  # of the tensors in the step
    shape: list[int]  # of a full tensor
    values: Tensor  # contiguous, in bf16: the momenta, and then the directions
    row_sq: Tensor | None  # a copy
    active: Tensor  # for each matrix, above 0 unless this rank knows only zeros in its gradient


class StepComm:
    """A step's communication. This base class is for tensors that are not sharded."""

    def start_all_reduce(self, sums: Tensor, first: int, last: int) -> Callable[[], None]:
        """Starts to add up columns `first` to `last` in place. Call the result to wait."""
        return lambda: None

    def group_of(self, index: int) -> tuple[Hashable, int]:
        """Returns a key for the ranks that share a tensor's matrices, and their number."""
        return None, 1

    def precondition(self, batches: Sequence[MatrixBatch]) -> None:
        """Turns the momenta into directions, and advances row_sq."""
        for batch in batches:
            precondition(batch.preconditioner, batch.values, batch.row_sq, batch.active)


LOCAL = StepComm()
