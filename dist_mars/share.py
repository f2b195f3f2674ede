"""The part of a parameter that this process steps, and the state that goes with it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.state import new_step

BUFFERS = (
    "exp_avg",
    "exp_avg_sq",
    "exp_inf",
    "max_exp_avg_sq",
    "last_grad",
    "prev_param",
    "remainder",
)

NOT_A_SHARD = (
    "Save with torch.distributed.checkpoint, or call full_state_dict() on every rank and save that."
)


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of `tensor`."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Share:
    """A whole, plain parameter. mesh/share.py has the kind that is spread over ranks."""

    spread = False

    def __init__(self, param: Tensor, weight: Tensor) -> None:
        self.param = param
        self.weight = weight

    def whereabouts(self) -> tuple:
        """The address first. Changes when the parameter is moved, cast or laid out anew."""
        held = local(self.param) if self.spread else self.param
        return held.data_ptr(), held.shape, held.stride(), held.dtype

    def offsets(self) -> list[int]:
        """Where the share starts in each dimension of the whole tensor."""
        return [0] * self.param.dim()

    def part_of(self, whole: Tensor) -> Tensor:
        """This share of a tensor of the parameter's shape."""
        if not isinstance(whole, DTensor):
            return whole
        if whole.to_local().shape != whole.shape:
            raise ValueError(f"is one rank's shard, and the others are missing. {NOT_A_SHARD}")
        return whole.to_local()

    def wrap(self, part: Tensor) -> Tensor:
        """The inverse of `part_of`: what stands in the optimizer's state."""
        return part

    def conform(
        self, entry: Mapping[str, Any], dtypes: Mapping[str, torch.dtype], copy: bool = False
    ) -> dict[str, Any]:
        """`entry` with the buffers in `dtypes`, laid out like the weight; missing ones are made.

        State arrives in any form: timm's, a wrapper's, or our own from before the model moved.
        """
        # Wrappers such as Lookahead keep their own keys beside ours.
        result = {name: value for name, value in entry.items() if name not in BUFFERS}
        step, fresh = entry.get("step", 0), new_step(self.weight)
        if copy or not isinstance(step, Tensor) or not _alike(step, fresh):
            step = fresh.copy_(torch.as_tensor(step).reshape(()))
        result["step"] = step
        for name, dtype in dtypes.items():
            try:
                result[name] = self._buffer(entry.get(name), name, dtype, copy)
            except ValueError as error:
                raise ValueError(f"{name} {error}") from None
        return result

    def _buffer(self, value: Any, name: str, dtype: torch.dtype, copy: bool) -> Tensor:
        if value is None and name == "prev_param":
            return self._buffer(self.param.detach(), name, dtype, copy=True)
        if value is None:
            return self.wrap(torch.zeros_like(self.weight, dtype=dtype))
        if not isinstance(value, Tensor):
            raise ValueError(f"is a {type(value).__name__}, not a tensor")
        if value.shape != self.param.shape:
            raise ValueError(
                f"has shape {tuple(value.shape)}, "
                f"but the parameter has shape {tuple(self.param.shape)}"
            )
        part = self.part_of(value)
        if name == "remainder" and part.is_floating_point() != dtype.is_floating_point:
            return self._buffer(None, name, dtype, copy)  # it belongs to the other 16-bit type
        fresh = torch.empty_like(self.weight, dtype=dtype)
        # A slice of a whole tensor is copied too, or it would keep the whole one alive.
        if copy or not _alike(part, fresh) or isinstance(value, DTensor) != self.spread:
            return self.wrap(fresh.copy_(part))
        return self.wrap(part)

    def place(self) -> tuple[int, int, int]:
        """The offset, run and pitch of `Slot.place`, in real numbers."""
        offset, run, pitch, stride = 0, 0, 0, 2 if self.param.is_complex() else 1
        offsets, local = self.offsets(), self.weight.shape
        for dim in sorted(range(self.param.dim()), key=self.param.stride):
            offset += offsets[dim] * stride
            if not run and local[dim] != self.param.size(dim):
                run, pitch = local[dim] * stride, self.param.size(dim) * stride
            stride *= self.param.size(dim)
        return (offset, run, pitch) if run else (offset, max(stride, 1), max(stride, 1))


def same_layout(a: Tensor, b: Tensor) -> bool:
    """For tensors of one shape. The stride of a dimension of size 1 means nothing."""
    return a.numel() == 0 or all(
        n == 1 or x == y for n, x, y in zip(a.shape, a.stride(), b.stride())
    )


def _alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and same_layout(a, b)
