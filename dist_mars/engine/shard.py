"""The part of a parameter that this process steps."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

NOT_A_SHARD = (
    "Save with torch.distributed.checkpoint, or call full_state_dict() on every rank and save that."
)


class Shard:
    """A plain parameter, all of which is stepped here. DTensorShard is for sharded ones."""

    is_distributed = False

    def __init__(self, param: Tensor, weight: Tensor) -> None:
        self.param = param
        self.weight = weight

    def like_stepped(self) -> Tensor:
        """Returns a tensor with the memory layout that the kernel will see."""
        return self.weight

    def offsets(self) -> list[int]:
        """Returns where the shard starts in each dimension of the full tensor."""
        return [0] * self.param.dim()

    def local_shard(self, full: Tensor) -> Tensor:
        """Returns this shard of a tensor of the parameter's shape."""
        if not isinstance(full, DTensor):
            return full
        if full.to_local().shape != full.shape:
            raise ValueError(f"is one rank's shard, and the others are missing. {NOT_A_SHARD}")
        return full.to_local()

    def wrap(self, local: Tensor) -> Tensor:
        """Returns a local shard as the optimizer's state holds it."""
        return local

    def layout(self) -> Hashable:
        """Returns a key that is equal for tensors whose shards are alike on every rank."""
        return self.param.shape, self.param.stride(), self.param.dtype, self.weight.device

    def with_shape(self, shape: Sequence[int], sharded_dims: int) -> "Shard":
        """Returns the shard of a tensor of `shape` that shares our first `sharded_dims`."""
        full = self.weight.new_empty(shape)
        return Shard(full, full)

    def splits_a_block(self) -> bool:
        """Returns whether a block of 8-bit state would lie on two ranks."""
        return False

    def is_wrapped(self, value: Tensor) -> bool:
        """Returns whether `value` is wrapped as `wrap` would wrap it."""
        return True

    def needs_resharding(self, value: Any) -> bool:
        """Returns whether `value` is this rank's shard under another layout of the same ranks."""
        return False

    def gather(self, value: Any) -> Any:
        """All-gathers a value that needs resharding. Call it on every rank."""
        raise NotImplementedError

    def place(self, quantized: bool) -> list[int]:
        """Returns where the shard's elements lie in the full tensor; see `Operands.place`."""
        offsets, sizes = self.offsets(), self.weight.shape
        dims, cuts = range(self.param.dim()), []
        offset, gaps = 0, 0  # the second: what the inner cuts leave out of one slice
        ours = full = 2 if self.param.is_complex() else 1
        for dim in reversed(dims) if quantized else sorted(dims, key=self.param.stride):
            offset += offsets[dim] * full
            ours, full = ours * sizes[dim], full * self.param.size(dim)
            gaps *= sizes[dim]
            if sizes[dim] != self.param.size(dim) and ours:
                cuts.append([ours, full - ours - gaps])
                gaps = full - ours
        uncut = [max(full, 1), 0]
        inner, outer, *_ = [*cuts, uncut, uncut]
        return [offset, *inner, *outer]
