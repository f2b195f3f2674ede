"""A step's tensors of the matrix types, stacked so that equal ones share every operation."""

import math
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from dist_mars.algorithm.clip import USED
from dist_mars.algorithm.preconditioners import gain, is_elementwise, parts_of
from dist_mars.engine.comm import Comm, Stack
from dist_mars.engine.settings import Settings
from dist_mars.kernels.dispatch import Dispatch
from dist_mars.primitives.upload import upload

# The matrices are taken in turns, to bound the copies that are alive at once. A turn has at least
# so many elements for each rank, since a small one would leave a GPU waiting for the host.
MOST_TURNS, LEAST_ON_CPU, LEAST_ON_GPU = 16, 1 << 21, 1 << 26

Turn = list[list[int]]  # the rows of each stack


def turns(kernels: Dispatch, settings: Settings, comm: Comm) -> Iterator[Turn]:
    """Only a team's own tensors decide on its turns, so all its ranks take the same."""
    tensors = kernels.tensors
    # Groups that differ only in their rate, say, share a stack.
    keys = [tuple(str(x) if type(x) is list else x for x in p) for p in settings.preconditioners]
    equal: dict[tuple, list[int]] = {}
    for i, (t, grad) in enumerate(zip(tensors, kernels.grads)):
        if grad is not None and not is_elementwise(settings.rules[t.rule].kind) and all(t.shape):
            equal.setdefault((keys[t.rule // 2], t.layout), []).append(i)
    teams: dict[tuple[Hashable, int], Turn] = {}
    for rows in equal.values():
        teams.setdefault(comm.team(rows[0]), []).append(rows)
    for (_, ranks), stacks in teams.items():
        least = LEAST_ON_CPU if tensors[stacks[0][0]].weight.is_cpu else LEAST_ON_GPU
        sizes = [math.prod(tensors[rows[0]].shape) for rows in stacks]
        yield from _cut(stacks, sizes, least * ranks, ranks)


def _cut(stacks: Turn, sizes: list[int], least: int, ranks: int) -> Iterator[Turn]:
    enough = max(least, sum(len(rows) * size for rows, size in zip(stacks, sizes)) // MOST_TURNS)
    turn: dict[int, list[int]] = {}
    count = elements = 0
    for index, (rows, size) in enumerate(zip(stacks, sizes)):
        for row in rows:
            turn.setdefault(index, []).append(row)
            count, elements = count + 1, elements + size
            if elements >= enough and (count % ranks == 0 or count >= 8 * ranks):  # none idles long
                yield list(turn.values())
                turn, count, elements = {}, 0, 0
    if turn:
        yield list(turn.values())


def stack_momenta(kernels: Dispatch, settings: Settings, turn: Turn, sums: Tensor) -> list[Stack]:
    tensors = kernels.tensors
    momenta = [_like_weights(tensors[rows[0]].weight, len(rows)) for rows in turn]
    targets = _by_row(len(tensors), turn, momenta)
    if torch.is_grad_enabled():  # autograd cannot follow a write to one view of many
        targets = [None if target is None else target.clone() for target in targets]
    kernels.write_momenta(targets, sums)
    stacks = []
    for rows, values in zip(turn, momenta):
        first = tensors[rows[0]]
        if torch.is_grad_enabled():
            values = torch.stack([m for i in rows if (m := targets[i]) is not None])
        row_sq = None
        if "row_sq" in first.state:
            row_sq = torch.stack([tensors[i].state["row_sq"] for i in rows])
        p = settings.preconditioners[first.rule // 2]
        stacks.append(Stack(p, rows, list(first.shape), values.contiguous(), row_sq))
    return stacks


def move_along_stacks(kernels: Dispatch, stacks: list[Stack], sums: Tensor, may_skip: bool) -> None:
    tensors = kernels.tensors
    directions, gains = [], [0.0] * len(tensors)
    for p, rows, shape, values, row_sq in stacks:
        weight = tensors[rows[0]].weight
        if not weight.is_contiguous():
            values = _like_weights(weight, len(rows)).copy_(values)
        directions.append(values)
        factor = gain(p, parts_of(p, shape)[0])
        for i in rows:
            gains[i] = factor
        if row_sq is not None:
            held = [tensors[i].state["row_sq"] for i in rows]
            _store_row_sq(held, row_sq, rows, sums if may_skip else None)
    by_row = _by_row(len(tensors), [stack.rows for stack in stacks], directions)
    kernels.move(by_row, gains, sums)


def _store_row_sq(held: list[Tensor], new: Tensor, rows: list[int], sums: Tensor | None) -> None:
    if sums is not None:
        used = sums[upload(rows, torch.int64, sums.device), USED].to(new.device) > 0
        new = torch.where(used.view(-1, *[1] * held[0].dim()), new, torch.stack(held))
    if new.requires_grad:  # which the multi-tensor copy cannot pass on
        for target, value in zip(held, new):
            target.copy_(value)
    else:
        torch._foreach_copy_(held, new.unbind())


def _like_weights(weight: Tensor, count: int) -> Tensor:
    """An empty stack, each of whose members is laid out like `weight`."""
    strides = torch.empty_like(weight, device="meta").stride()
    shape = count, *weight.shape
    return weight.new_empty_strided(shape, (weight.numel(), *strides), dtype=torch.bfloat16)


def _by_row(size: int, rows: list[list[int]], stacks: list[Tensor]) -> list[Tensor | None]:
    members: list[Tensor | None] = [None] * size
    for some, stack in zip(rows, stacks):
        for row, view in zip(some, stack.unbind()):
            members[row] = view
    return members
