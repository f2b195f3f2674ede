"""Chooses the dimension on which each tensor is sharded, and the tensors of each bucket."""

import math
from collections.abc import Hashable, Sequence

from dist_mars.comm.layout import shard_range
from dist_mars.primitives.blocks import splits_a_block

# Below this many elements a tensor splits by rows if it can: balance is not worth a strided copy.
LARGE = 1 << 14
# Below this many, it is replicated if every way to shard it would pad it to twice its size.
REPLICATE_BELOW = 1 << 18
CPU_BUCKET_BYTES = 8 << 20


def shard_dim(shape: Sequence[int], ranks: int, quantized: bool = False) -> int | None:
    """Returns the first dimension that splits about as evenly as any, or None to replicate.

    With `quantized`, only dimensions that split no block of 8-bit state count.
    """
    size = math.prod(shape)
    if not shape or not size:
        return 0 if shape else None
    dims = [
        d for d in range(len(shape)) if not (quantized and splits_a_block(list(shape), d, ranks))
    ]
    fullest = [shard_range(shape[dim], ranks, 0)[1] / shape[dim] for dim in dims]
    if size < LARGE and fullest[0] < 2 / ranks:
        return 0
    if size < REPLICATE_BELOW and min(fullest) >= 2 / ranks:
        return None
    return next(dim for dim, part in zip(dims, fullest) if part <= 1.02 * min(fullest))


def shard_shape(shape: Sequence[int], ranks: int, rank: int) -> tuple[int, ...]:
    dim = shard_dim(shape, ranks)
    return tuple(shard_range(n, ranks, rank)[1] if d == dim else n for d, n in enumerate(shape))


def bucket_bytes(model_bytes: int, ranks: int, on_cpu: bool) -> int:
    """Returns the size of a bucket, unless the user has chosen one.

    NCCL needs large messages, and larger ones for more ranks: Megatron takes 40M elements, or 1M
    for each rank. The host pays for each bucket, so a large model gets about 24; a small one
    still gets four, or nothing would overlap. gloo gains nothing from size.
    """
    if on_cpu:
        return min(CPU_BUCKET_BYTES, max(model_bytes // 4, 1 << 20))
    for_nccl = 4_000_000 * max(40, ranks)
    return max(min(for_nccl, model_bytes // 4), model_bytes // 24, 25 << 20)


def buckets(sizes: Sequence[int], kinds: Sequence[Hashable], limit: int) -> list[list[int]]:
    """Groups tensors of one kind into buckets of at most `limit`, last first, as backward goes.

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
