"""The part of a parameter that this process steps."""

from collections.abc import Hashable, Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor

NOT_A_SHARD = (
    "Save with torch.distributed.checkpoint, or call full_state_dict() on every rank and save that."
)


class Shard:
    """A whole, plain parameter. mesh/shard.py has the kind that is spread over ranks."""

    spread = False

    def __init__(self, param: Tensor, weight: Tensor) -> None:
        self.param = param
        self.weight = weight

    def offsets(self) -> list[int]:
        """Where the shard starts in each dimension of the whole tensor."""
        return [0] * self.param.dim()

    def part_of(self, whole: Tensor) -> Tensor:
        """This shard of a tensor of the parameter's shape."""
        if not isinstance(whole, DTensor):
            return whole
        if whole.to_local().shape != whole.shape:
            raise ValueError(f"is one rank's shard, and the others are missing. {NOT_A_SHARD}")
        return whole.to_local()

    def wrap(self, part: Tensor) -> Tensor:
        """The inverse of `part_of`: what stands in the optimizer's state."""
        return part

    def layout(self) -> Hashable:
        """Equal for tensors whose shards are alike on every rank."""
        return self.param.shape, self.param.stride(), self.param.dtype, self.weight.device

    def beside(self, shape: Sequence[int], sharded_dims: int) -> "Shard":
        """The shard of a tensor of `shape` that shares the parameter's first dimensions."""
        whole = self.weight.new_empty(shape)
        return Shard(whole, whole)

    def cuts_blocks(self) -> bool:
        """Whether a block of 8-bit state would lie on two ranks."""
        return False

    def holds(self, value: Tensor) -> bool:
        """Whether `value` is wrapped as `wrap` would wrap it."""
        return True

    def place(self, coded: bool) -> list[int]:
        """The five numbers of `Operands.place`, in real numbers."""
        offsets, sizes = self.offsets(), self.weight.shape
        dims, cuts = range(self.param.dim()), []
        offset, gaps = 0, 0  # the second: what the inner cuts leave out of one slice
        ours = whole = 2 if self.param.is_complex() else 1
        for dim in reversed(dims) if coded else sorted(dims, key=self.param.stride):
            offset += offsets[dim] * whole
            ours, whole = ours * sizes[dim], whole * self.param.size(dim)
            gaps *= sizes[dim]
            if sizes[dim] != self.param.size(dim) and ours:
                cuts.append([ours, whole - ours - gaps])
                gaps = whole - ours
        uncut = [max(whole, 1), 0]
        inner, outer, *_ = [*cuts, uncut, uncut]
        return [offset, *inner, *outer]
