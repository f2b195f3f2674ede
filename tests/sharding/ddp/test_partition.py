import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from dist_mars.comm.layout import shard_range
from dist_mars.mesh.partition import assign
from dist_mars.sharding.ddp import partition

SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 7, 40, 131]), max_size=3).filter(
    lambda s: math.prod(s) < 10**5
)


@given(st.integers(0, 100), st.integers(1, 20))
def test_shards_are_torch_chunks(size, ranks):
    chunks = [chunk.tolist() for chunk in torch.arange(size).chunk(ranks)] + [[]] * ranks
    for rank in range(ranks):
        start, length = shard_range(size, ranks, rank)
        assert list(range(start, start + length)) == chunks[rank]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 1000)), min_size=1), st.integers(1, 9))
def test_each_job_has_one_owner_and_loads_differ_by_at_most_one(piles, ranks):
    loads = [0] * ranks
    for (jobs, cost), shares in zip(piles, assign(tuple(piles), ranks)):
        assert sorted(job for share in shares.values() for job in range(jobs)[share]) == [
            *range(jobs)
        ]
        for owner, share in shares.items():
            loads[owner] += cost * len(range(jobs)[share])
    assert max(loads) - min(loads) <= max(cost for _, cost in piles)


@given(st.lists(st.tuples(st.integers(0, 200), st.booleans())), st.integers(1, 160))
def test_buckets_are_bounded_and_hold_each_tensor_once(tensors, limit):
    sizes, kinds = [size for size, _ in tensors], [kind for _, kind in tensors]
    buckets = partition.buckets(sizes, kinds, limit)
    assert sorted(i for bucket in buckets for i in bucket) == list(range(len(sizes)))
    for bucket in buckets:
        assert len({kinds[i] for i in bucket}) == 1
        held = [sizes[i] for i in bucket]
        assert sum(held) <= max(limit, max(held) + limit // 16)


def test_buckets_for_nccl_follow_the_model_and_the_ranks():
    def count(parameters, ranks):
        return round(4 * parameters / partition.bucket_bytes(4 * parameters, ranks, on_cpu=False))

    assert [count(n, 8) for n in (10**6, 124 * 10**6, 10**9, 7 * 10**9)] == [0, 4, 24, 24]
    assert count(10**9, 200) == 5


def test_a_large_tensor_with_few_rows_splits_elsewhere():
    assert partition.shard_dim((1, 197, 768), 64) == 2
    assert partition.shard_dim((50257, 768), 64) == partition.shard_dim((5, 768), 8) == 0


@given(SHAPES, st.sampled_from([2, 3, 8, 64, 1024, 5000]), st.booleans())
def test_no_small_tensor_is_padded_to_twice_its_size(shape, ranks, coded):
    dim = partition.shard_dim(shape, ranks, coded and len(shape) > 1)
    if dim is not None and math.prod(shape):
        assert shard_range(shape[dim], ranks, 0)[1] * ranks < 2 * shape[dim]
    assert (partition.shard_dim((8, 1024), 64), partition.shard_dim((8, 1024), 2048)) == (1, None)
