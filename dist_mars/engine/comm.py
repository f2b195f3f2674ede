"""What a step needs from the ranks that hold the other shards. This class is for none."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from dist_mars.algorithm.preconditioners import Preconditioner, precondition


class Stack(NamedTuple):
    """The shards of equal tensors of a matrix type, along the first dimension."""

    preconditioner: Preconditioner
    rows: list[int]  # of the table
    shape: list[int]  # of a whole tensor
    values: Tensor  # contiguous, in bf16: the momenta, and then the directions
    row_sq: Tensor | None  # a copy


class Comm:
    def start_reduce(self, sums: Tensor, first: int, last: int) -> Callable[[], None]:
        """Starts to add up columns `first` to `last` in place; call the result to wait."""
        return lambda: None

    def team(self, row: int) -> tuple[Hashable, int]:
        """The ranks that share the work on that tensor's matrices: a key, and their number."""
        return None, 1

    def precondition(self, stacks: Sequence[Stack]) -> None:
        """Turns their momenta into directions, and advances their row_sq."""
        for stack in stacks:
            precondition(stack.preconditioner, stack.values, stack.row_sq)


ALONE = Comm()
