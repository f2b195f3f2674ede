"""What every kernel is given and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_mars.algorithm.clip import COLUMNS
from dist_mars.algorithm.quantization import is_quantized
from dist_mars.algorithm.rule import Rule


@dataclass(eq=False)
class Operands:
    """What a kernel reads and writes of one shard: real tensors with the weight's strides.

    Only codes and scales are contiguous whatever the weight is.
    """

    weight: Tensor
    state: dict[str, Tensor]
    rule: int  # an index into the rules of a step
    shape: tuple[int, ...]  # of the whole tensor
    # The state's element i is, of the whole tensor's, element
    # offset + i + i // run * gap + i // outer_run * outer_gap.
    place: list[int]
    foreach: bool | None = None
    fused: bool | None = None
    layout: Hashable = None  # equal for tensors that can be stacked

    @property
    def moments_dtype(self) -> torch.dtype:
        """8-bit state counts as the fp32 that it is decoded to, and shares a kernel with that."""
        return torch.float32 if is_quantized(self.state) else self.state["exp_avg"].dtype


class Kernel(ABC):
    """Steps a fixed list of tensors that share a device and dtypes.

    `bind` starts a step, and `measure`, `count` (for caution) and `apply` follow in that order.
    Between them the caller may reduce or edit the table. None of them waits for a GPU.
    """

    name: str

    def __init__(self, tensors: Sequence[Operands]) -> None:
        self.tensors = tensors
        self.device = tensors[0].weight.device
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
        """Updates state and weights. Weights of the matrix types are left alone."""

    @abstractmethod
    def write_momenta(self, targets: Sequence[Tensor | None], sums: Tensor) -> None:
        """After `apply`, fills bf16 tensors that are laid out like the weights."""

    @abstractmethod
    def move(self, directions: Sequence[Tensor | None], gains: list[float], sums: Tensor) -> None:
        """Moves the weights of the matrix types along such tensors, times their gains."""

    def measure_and_apply(self) -> Tensor:
        """A whole step, where no tensor depends on another and none is cautious."""
        sums = self.measure()
        self.apply(sums)
        return sums

    def new_sums(self) -> Tensor:
        return torch.zeros(len(self.tensors), COLUMNS, dtype=torch.float64, device=self.device)
