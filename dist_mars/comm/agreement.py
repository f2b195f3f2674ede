"""Makes ranks fail together, so that none is left waiting in a collective."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist

from dist_mars.compat import private


@contextlib.contextmanager
def check_ranks_agree(
    groups: Sequence[dist.ProcessGroup],
    subject: str = "",
    params: Any = (),
    relayed: tuple[type[Exception], ...] = (),
) -> Iterator[list[str]]:
    """Raises on every rank if the block raises on one, or if the lines that it appends differ.

    `params` is any nest of lists and dicts with this rank's parameters, to find their GPU. An error
    of a `relayed` type reaches the other ranks as it is, and any other as a ValueError.
    """
    if not groups:
        yield []
        return
    failure = told = None
    lines: list[str] = []
    try:
        yield lines
    except Exception as error:
        failure = told = error
        if not isinstance(error, relayed):
            told = ValueError(f"on rank {dist.get_rank()}: {error}")
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    reports = gather_objects((told, digest), groups, params)
    if failure is not None:
        raise failure
    for theirs, _ in reports.values():
        if theirs is not None:
            raise theirs

    first = min(reports)
    odd = [rank for rank in reports if reports[rank][1] != reports[first][1]]
    if odd:
        texts = gather_objects(
            lines if dist.get_rank() in (first, odd[0]) else None, groups, params
        )
        pairs = zip_longest(texts[first], texts[odd[0]], fillvalue="nothing more")
        ours, theirs = next((a, b) for a, b in pairs if a != b)
        raise ValueError(
            f"the ranks differ in {subject}. The first difference: "
            f"rank {first} has {ours}, but rank {odd[0]} has {theirs}"
        )


def gather_objects(value: Any, groups: Sequence[dist.ProcessGroup], params: Any) -> dict[int, Any]:
    """Gathers every rank's `value` over one group after another, keyed by global rank."""
    gpu = next((p.device for p in private.leaves(params) if getattr(p, "is_cuda", False)), None)
    known = {dist.get_rank(): value}
    for group in groups:
        parts: list[Any] = [None] * group.size()
        # Objects travel through the current GPU: GPU 0 on every rank, without set_device.
        with torch.cuda.device(gpu) if gpu else contextlib.nullcontext():
            dist.all_gather_object(parts, known, group=group)
        known = {rank: value for part in parts for rank, value in part.items()}
    return dict(sorted(known.items()))
