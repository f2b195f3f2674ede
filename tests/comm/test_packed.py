import torch
from hypothesis import given
from hypothesis import strategies as st
from sharding.ddp.test_partition import SHAPES

from dist_mars.comm import packed
from dist_mars.comm.layout import BufferLayout, ShardSpec
from dist_mars.sharding.ddp.partition import shard_dim


def layout_of(tensors, ranks, rank=0):
    return BufferLayout([ShardSpec(t, shard_dim(t.shape, ranks), ranks, rank) for t in tensors])


@given(
    st.lists(SHAPES, min_size=1, max_size=3), st.integers(1, 5), st.randoms(use_true_random=False)
)
def test_packing_gives_each_rank_its_shards_and_unpacking_restores_all(shapes, ranks, random):
    def permuted(shape):
        order = random.sample(range(len(shape)), len(shape))
        return torch.empty_permuted(shape, order).normal_()

    tensors = [permuted(s) for s in [*shapes, (7,)] if shard_dim(s, ranks) is not None]
    layouts = [layout_of(tensors, ranks, rank) for rank in range(ranks)]
    message = packed.ReduceScatter(layouts[0], None, torch.float32).pack(tensors).view(ranks, -1)
    for layout, buffer in zip(layouts, message):
        expected = [spec.shard(tensor) for spec, tensor in zip(layout.specs, tensors)]
        torch.testing.assert_close(layout.split(buffer), expected, rtol=0, atol=0)
    restored = list(map(torch.zeros_like, tensors))
    packed.AllGather(layouts[-1], None).unpack(message, restored)
    torch.testing.assert_close(restored, tensors, rtol=0, atol=0)
