"""Inspects how tensors are laid out in memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Returns whether the elements fill memory without gaps, in any order of the dimensions."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Returns whether tensors of one shape have equal strides, ignoring dimensions of size 1."""
    return a.numel() == 0 or all(
        n == 1 or x == y for n, x, y in zip(a.shape, a.stride(), b.stride())
    )


def merged_dims(tensor: Tensor) -> list[tuple[int, int]]:
    """Returns each dimension's size and stride, merging neighbours where the strides allow."""
    dims: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape, tensor.stride()):
        if dims and dims[-1][1] == size * stride:
            dims[-1] = dims[-1][0] * size, stride
        elif size > 1:
            dims.append((size, stride))
    return dims


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Returns whether any two of the tensors share a byte. None of them may be empty."""
    runs: list[list[Tensor]] = []  # of tensors that each start before an earlier one has ended
    end = (-1, 0)
    for tensor in sorted(tensors, key=lambda t: (t.get_device(), t.data_ptr())):
        if (tensor.get_device(), tensor.data_ptr()) >= end:
            runs.append([])
        runs[-1].append(tensor)
        end = max(end, (tensor.get_device(), _end(tensor)))
    return any(_collide(run) for run in runs if len(run) > 1)


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _collide(run: Sequence[Tensor]) -> bool:
    """Checks byte by byte for overlap, since ranges may interleave, as column slices do."""
    base = run[0].data_ptr()
    unit = math.gcd(*(n for t in run for n in (t.element_size(), t.data_ptr() - base)))
    taken = torch.zeros((max(map(_end, run)) - base) // unit, dtype=torch.bool, device="cpu")
    for tensor in run:
        width, start = tensor.element_size() // unit, (tensor.data_ptr() - base) // unit
        strides = [stride * width for stride in tensor.stride()]
        own = taken.as_strided((*tensor.shape, width), (*strides, 1), start)
        if own.any():
            return True
        own.fill_(True)
    return False


def as_real(tensor: Tensor) -> Tensor:
    """Views a complex tensor as its real and imaginary parts. Any other is returned as it is."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
