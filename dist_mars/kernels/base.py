"""The interface that every kernel implements, and its operands."""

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
    """The tensors that a kernel reads and writes for one local shard.

    They are real, and have the weight's strides, except that quantized state is always contiguous.
    """

    weight: Tensor
    state: dict[str, Tensor]
    rule: int  # an index into the rules of a step
    shape: tuple[int, ...]  # of the full tensor
    # Seeds the rounding noise. Element i of the state has this index in the full tensor:
    # offset + i + i // run * gap + i // outer_run * outer_gap.
    place: list[int]
    foreach: bool | None = None
    fused: bool | None = None
    layout: Hashable = None  # equal for tensors that can be stacked

    @property
    def moments_dtype(self) -> torch.dtype:
        """Returns the moments' dtype. 8-bit state counts as fp32, and shares a kernel with it."""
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
        """Starts a step. `guarded` says that USED may be 0 for a tensor that has a gradient."""
        self.grads, self.rules, self.guarded = grads, rules, guarded

    def release(self) -> None:
        """Ends a step, so that zero_grad() can free the gradients."""
        self.grads = ()

    @abstractmethod
    def measure(self) -> Tensor:
        """Returns a new table of sums (see algorithm/clip.py), with SCALE at 1."""

    @abstractmethod
    def count(self, sums: Tensor) -> None:
        """Fills the AGREE column with the number of elements that pass caution's mask."""

    @abstractmethod
    def apply(self, sums: Tensor) -> None:
        """Updates state and weights. Weights of the matrix types are left alone."""

    @abstractmethod
    def write_momenta(self, targets: Sequence[Tensor | None], sums: Tensor) -> None:
        """Writes the momenta into bf16 tensors laid out like the weights. Follows `apply`."""

    @abstractmethod
    def move(self, directions: Sequence[Tensor | None], gains: list[float], sums: Tensor) -> None:
        """Updates the weights of the matrix types along `directions`, times their gains."""

    def measure_and_apply(self) -> Tensor:
        """Runs a complete step. Valid only without caution, and if no tensor depends on another."""
        sums = self.measure()
        self.apply(sums)
        return sums

    def new_sums(self) -> Tensor:
        return torch.zeros(len(self.tensors), COLUMNS, dtype=torch.float64, device=self.device)
