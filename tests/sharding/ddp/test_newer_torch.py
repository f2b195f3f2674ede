"""What later releases of DDP add or take away."""

import gc
import inspect
from types import SimpleNamespace

import pytest
import torch
from models import OPTIONS, Net, timm_run, train
from oracles import assert_same_training
from torch.nn.parallel import DistributedDataParallel

from dist_mars import ShardedMars


class LazyStandIn(DistributedDataParallel):
    """Hands the hook a new buffer each time, as torch can from 2.15."""

    lazy_bucket_allocation = True

    def register_comm_hook(self, state, hook):
        def with_new_buffer(state, bucket):
            new = bucket.buffer().clone()
            return hook(state, SimpleNamespace(buffer=lambda: new, parameters=bucket.parameters))

        super().register_comm_hook(state, with_new_buffer)


def live_bytes():
    gc.collect()
    storages = [t.untyped_storage() for t in gc.get_objects() if type(t) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.ranks(2)
def test_buckets_that_are_made_anew_are_not_kept():
    if "lazy_bucket_allocation" in inspect.signature(DistributedDataParallel).parameters:
        ddp = DistributedDataParallel(Net(), lazy_bucket_allocation=True)
    else:
        ddp = LazyStandIn(Net())
    optimizer = ShardedMars(ddp.parameters(), **OPTIONS)
    optimizer.register_ddp(ddp)
    train(ddp, optimizer, 3)
    early = live_bytes()
    train(ddp, optimizer, 6, 3)
    assert live_bytes() <= early
    assert not optimizer._hook._cached  # not even the last, which DDP has let go of
    assert_same_training(optimizer, timm_run())


@pytest.mark.ranks(2)
def test_bucket_cap_mb_is_followed_without_its_deprecated_attributes():
    for cap in None, 2e-4:
        ddp = DistributedDataParallel(Net(), bucket_cap_mb=cap)
        if hasattr(ddp, "_bucket_config"):
            for name in "bucket_bytes_cap", "bucket_bytes_cap_default":
                vars(ddp).pop(name, None)
        optimizer = ShardedMars(ddp.parameters(), **OPTIONS)
        optimizer.register_ddp(ddp)
        train(ddp, optimizer, 1)
        assert (len(optimizer._state.sharding.buckets) > 2) == bool(cap)
