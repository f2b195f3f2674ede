"""Batches the momenta of equal matrices, so that they share every operation of Newton-Schulz."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from dist_mars.algorithm.clip import GG, USED
from dist_mars.algorithm.preconditioners import gain, is_elementwise, num_batch_dims, split_parts
from dist_mars.engine.comm import MatrixBatch, StepComm
from dist_mars.engine.settings import Settings
from dist_mars.kernels.dispatch import Dispatch
from dist_mars.primitives.upload import upload

# The matrices are taken in chunks, to bound the copies that are alive at once. A chunk has at least
# so many elements for each rank, since a small one would leave a GPU waiting for the host.
MOST_CHUNKS, LEAST_ON_CPU, LEAST_ON_GPU = 16, 1 << 21, 1 << 26

Chunk = list[list[int]]  # the indices of each batch's tensors


def chunks(kernels: Dispatch, settings: Settings, comm: StepComm) -> Iterator[Chunk]:
    """Splits the matrices into chunks, which are the same on all ranks of a process group."""
    tensors = kernels.tensors
    # Groups that differ only in their learning rate, say, share a batch.
    keys = [tuple(str(x) if type(x) is list else x for x in p) for p in settings.preconditioners]
    equal: dict[tuple, list[int]] = {}
    for i, (t, grad) in enumerate(zip(tensors, kernels.grads)):
        if grad is not None and not is_elementwise(settings.rules[t.rule].kind) and all(t.shape):
            equal.setdefault((keys[t.rule // 2], t.layout), []).append(i)
    groups: dict[tuple[Hashable, int], Chunk] = {}
    for indices in equal.values():
        groups.setdefault(comm.group_of(indices[0]), []).append(indices)
    for (_, ranks), batches in groups.items():
        least = LEAST_ON_CPU if tensors[batches[0][0]].weight.is_cpu else LEAST_ON_GPU
        sizes = [math.prod(tensors[indices[0]].shape) for indices in batches]
        yield from _split(batches, sizes, least * ranks, ranks)


def _split(batches: Chunk, sizes: list[int], least: int, ranks: int) -> Iterator[Chunk]:
    enough = max(
        least, sum(len(indices) * size for indices, size in zip(batches, sizes)) // MOST_CHUNKS
    )
    chunk: dict[int, list[int]] = {}
    count = elements = 0
    for index, (indices, size) in enumerate(zip(batches, sizes)):
        for i in indices:
            chunk.setdefault(index, []).append(i)
            count, elements = count + 1, elements + size
            if elements >= enough and (count % ranks == 0 or count >= 8 * ranks):  # none idles long
                yield list(chunk.values())
                chunk, count, elements = {}, 0, 0
    if chunk:
        yield list(chunk.values())


def batch_momenta(
    kernels: Dispatch, settings: Settings, chunk: Chunk, sums: Tensor
) -> list[MatrixBatch]:
    tensors = kernels.tensors
    momenta = [_like_weights(tensors[indices[0]].weight, len(indices)) for indices in chunk]
    targets = _by_index(len(tensors), chunk, momenta)
    if torch.is_grad_enabled():  # autograd cannot follow a write to one view of many
        targets = [None if target is None else target.clone() for target in targets]
    kernels.write_momenta(targets, sums)
    batches, norms = [], sums.detach()[:, GG]
    for indices, values in zip(chunk, momenta):
        first = tensors[indices[0]]
        if torch.is_grad_enabled():
            values = torch.stack([m for i in indices if (m := targets[i]) is not None])
        row_sq = None
        if "row_sq" in first.state:
            row_sq = torch.stack([tensors[i].state["row_sq"] for i in indices])
        p = settings.preconditioners[first.rule // 2]
        shape = list(first.shape)
        if num_batch_dims(p, shape):
            grads: list[Any] = [kernels.grads[i] for i in indices]
            active = torch.stack([grad.any(dim=(-2, -1)) for grad in grads])
        else:
            active = norms[upload(indices, torch.int64, norms.device)].to(values.device)
        batches.append(MatrixBatch(p, indices, shape, values.contiguous(), row_sq, active))
    return batches


def apply_directions(
    kernels: Dispatch, batches: list[MatrixBatch], sums: Tensor, may_skip: bool
) -> None:
    tensors = kernels.tensors
    directions, gains = [], [0.0] * len(tensors)
    for p, indices, shape, values, row_sq, _ in batches:
        weight = tensors[indices[0]].weight
        if not weight.is_contiguous():
            values = _like_weights(weight, len(indices)).copy_(values)
        directions.append(values)
        factor = gain(p, split_parts(p, shape)[0])
        for i in indices:
            gains[i] = factor
        if row_sq is not None:
            old = [tensors[i].state["row_sq"] for i in indices]
            _store_row_sq(old, row_sq, indices, sums if may_skip else None)
    by_index = _by_index(len(tensors), [batch.indices for batch in batches], directions)
    kernels.move(by_index, gains, sums)


def _store_row_sq(old: list[Tensor], new: Tensor, indices: list[int], sums: Tensor | None) -> None:
    if sums is not None:
        used = sums[upload(indices, torch.int64, sums.device), USED].to(new.device) > 0
        new = torch.where(used.view(-1, *[1] * old[0].dim()), new, torch.stack(old))
    if new.requires_grad:  # which the multi-tensor copy cannot pass on
        for target, value in zip(old, new):
            target.copy_(value)
    else:
        torch._foreach_copy_(old, new.unbind())


def _like_weights(weight: Tensor, count: int) -> Tensor:
    """Allocates a batch, each of whose members has the strides of `weight`."""
    strides = torch.empty_like(weight, device="meta").stride()
    shape = count, *weight.shape
    return weight.new_empty_strided(shape, (weight.numel(), *strides), dtype=torch.bfloat16)


def _by_index(size: int, indices: list[list[int]], batches: list[Tensor]) -> list[Tensor | None]:
    members: list[Tensor | None] = [None] * size
    for some, batch in zip(indices, batches):
        for i, view in zip(some, batch.unbind()):
            members[i] = view
    return members
