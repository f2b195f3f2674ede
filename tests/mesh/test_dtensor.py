"""Mars on FSDP2, HSDP and tensor-parallel parameters."""

from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from models import OPTIONS, Net, parallel, timm_run, train
from oracles import assert_same_training
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Partial, Replicate, distribute_tensor

from dist_mars import Mars, ShardedMars


def layouts(name):
    for options, clip in ({}, None), (dict(caution=True), 2.0):
        model, alone, data = parallel(name)
        ours = Mars(model.parameters(), **OPTIONS, **options, max_grad_norm=clip)
        assert ours.kernel == "fused-cpu"
        train(model, ours, **data)
        assert_same_training(ours, timm_run(alone, clip=clip, **options))

        for param in model.parameters():
            param.grad = torch.ones_like(param) if param.requires_grad else None
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            ours.step()
        dimensions = 2 if name in ("hsdp", "fsdp2 and tp") else 1
        assert all_reduce.call_count == dimensions * (3 if options else 2)  # one is the check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "world"), [("fsdp2", 2), ("fsdp2", 3), ("hsdp", 4), ("tp", 2), ("fsdp2 and tp", 4)]
)
def test_equals_one_process(name, world):
    ranks.run(world, layouts, name)


@pytest.mark.ranks(2)
def test_unsummed_gradient():
    mesh = init_device_mesh("cpu", (2,))
    p, q = distribute_tensor(torch.ones(3, 2), mesh, [Replicate()]), torch.ones(3, 2)
    p.grad = type(p).from_local(torch.full((3, 2), 1.0 + dist.get_rank()), mesh, [Partial()])
    q.grad = torch.full((3, 2), 3.0)
    ours, theirs = Mars([p]), Mars([q])
    ours.step()
    theirs.step()
    assert_same_training(ours, theirs)


@pytest.mark.ranks(2)
def test_refusals():
    with pytest.raises(ValueError, match="give them to Mars"):
        ShardedMars(parallel("fsdp2")[0].parameters())
    for original in False, True:
        model = Net(channels_last=False, scalar=False).requires_grad_()
        flat = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=original
        )
        with pytest.raises(ValueError, match=r"FSDP1.*fully_shard"):
            Mars(flat.parameters())
