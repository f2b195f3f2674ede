"""What every kernel is given and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_mars.rule import Rule

# Columns of the fp64 table of sums, which has one row per tensor. `g` is the gradient as given.
GG = 0  # g.g
GL = 1  # g.last_grad
LL = 2  # last_grad.last_grad
USED = 3  # above 0 if the tensor is to be stepped; measure sets it where there is a gradient
SCALE = 4  # the factor on g from loss scaling and the global clip
AGREE = 5  # how many elements pass caution's mask
COLUMNS = 6


@dataclass(eq=False)
class Slot:
    """This rank's part of one parameter, as real tensors that all have the same strides."""

    weight: Tensor
    state: dict[str, Tensor]
    rule: int  # an index into the rules of a step
    shape: tuple[int, ...]  # of the whole tensor
    # Element i in memory is element offset + i // run * pitch + i % run of the whole tensor.
    place: tuple[int, int, int]
    foreach: bool | None = None
    fused: bool | None = None


class Kernel(ABC):
    """Steps a fixed list of slots that share a device and dtypes.

    `bind` starts a step, and `measure`, `count` (for caution) and `apply` follow in that order.
    Between them the caller may reduce or edit the table. None of them waits for a GPU.
    """

    name: str

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.device = slots[0].weight.device
        self.grads: Sequence[Tensor | None] = ()
        self.rules: Sequence[Rule] = ()
        self.guarded = False

    def bind(self, grads: Sequence[Tensor | None], rules: Sequence[Rule], guarded: bool) -> None:
        """`guarded` says that USED may be 0 for a tensor that has a gradient."""
        self.grads, self.rules, self.guarded = grads, rules, guarded

    def release(self) -> None:
        """Ends a step, so that zero_grad() can free the gradients."""
        self.grads = ()

    @abstractmethod
    def measure(self) -> Tensor:
        """A new table, with SCALE at 1."""

    @abstractmethod
    def count(self, sums: Tensor) -> None:
        """Fills AGREE."""

    @abstractmethod
    def apply(self, sums: Tensor) -> None:
        """Updates state and weights. Weights that wait for Newton-Schulz are left alone."""

    def measure_and_apply(self) -> None:
        """A whole step, where no tensor depends on another and none is cautious."""
        self.apply(self.measure())

    def new_sums(self) -> Tensor:
        return torch.zeros(len(self.slots), COLUMNS, dtype=torch.float64, device=self.device)
