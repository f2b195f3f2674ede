"""Who owns which rows, and which tensors travel together. Integers only."""

import math
from collections.abc import Hashable, Sequence

from dist_mars.mesh.partition import shard_range
from dist_mars.primitives.blocks import cuts_a_block

# A smaller tensor splits by rows if it can: its imbalance is not worth a strided copy.
LARGE = 1 << 14
# A smaller one that every cut would pad to twice its size is not cut at all.
LARGEST_WHOLE = 1 << 18
# Shards start at multiples of this many elements, which lets kernels use 16-byte accesses.
ALIGNMENT = 8
CPU_BUCKET_BYTES = 8 << 20


def shard_dim(shape: Sequence[int], ranks: int, coded: bool = False) -> int | None:
    """The first dimension that splits about as evenly as any. None if every rank holds it all.

    With `coded`, of those that leave the blocks of 8-bit state whole.
    """
    size = math.prod(shape)
    if not shape or not size:
        return 0 if shape else None
    dims = [d for d in range(len(shape)) if not (coded and cuts_a_block(list(shape), d, ranks))]
    fullest = [shard_range(shape[dim], ranks, 0)[1] / shape[dim] for dim in dims]
    if size < LARGE and fullest[0] < 2 / ranks:
        return 0
    if size < LARGEST_WHOLE and min(fullest) >= 2 / ranks:
        return None
    return next(dim for dim, part in zip(dims, fullest) if part <= 1.02 * min(fullest))


def shard_shape(shape: Sequence[int], ranks: int, rank: int) -> tuple[int, ...]:
    dim = shard_dim(shape, ranks)
    return tuple(shard_range(n, ranks, rank)[1] if d == dim else n for d, n in enumerate(shape))


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps for `shape`, with the dimensions in the order of the strides `like`."""
    strides, stride = [0] * len(shape), 1
    for dim in sorted(reversed(range(len(shape))), key=like.__getitem__):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return tuple(strides)


def aligned(elements: int) -> int:
    return -(-elements // ALIGNMENT) * ALIGNMENT


def bucket_bytes(model_bytes: int, ranks: int, on_cpu: bool) -> int:
    """The size of a bucket, unless the user has chosen one.

    NCCL needs large messages, and larger ones for more ranks: Megatron takes 40M elements, or 1M
    for each rank. The host pays for each bucket, so a large model gets about 24; a small one
    still gets four, or nothing would overlap. gloo gains nothing from size.
    """
    if on_cpu:
        return CPU_BUCKET_BYTES
    for_nccl = 4_000_000 * max(40, ranks)
    return max(min(for_nccl, model_bytes // 4), model_bytes // 24, 25 << 20)


def buckets(sizes: Sequence[int], kinds: Sequence[Hashable], limit: int) -> list[list[int]]:
    """Tensors of one kind in runs of at most `limit`; last first, as backward goes.

    A larger tensor travels alone, except that a run of tiny ones joins it.
    """
    result: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for i in reversed(range(len(sizes))):
        members, size = filling.get(kinds[i], ([], 0))
        if not members or (size + sizes[i] > limit and size > limit // 16):
            members, size = [], 0
            result.append(members)
        members.append(i)
        filling[kinds[i]] = members, size + sizes[i]
    return result
