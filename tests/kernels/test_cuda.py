"""What only a GPU can show. The kernels' own table is in test_kernels.py."""

import pytest
import ranks
import tensors
import torch
import torch.distributed as dist
from mesh import test_fsdp
from models import (
    ALL_MODES,
    HOOKS,
    OPTIONS,
    Net,
    batch,
    loss_of,
    mixed_dtypes_and_splits,
    sharded,
    timm_run,
    train,
)
from oracles import assert_same_movement, assert_same_training, params_of
from sharding.ddp import test_compress
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars
from dist_mars.comm import packed

pytestmark = pytest.mark.cuda
DEMANDING = dict(max_grad_norm=2.0, skip_nonfinite=True, caution=True)
INT8 = dict(state_dtype=torch.int8)
NORMUON = dict(mars_type="normuon", split_sizes=4, cautious_decay=True, skip_nonfinite=True)


def with_gradients(shapes=tensors.SHAPES):
    params = tensors.weights(shapes, device="cuda")
    for param, grad in zip(params, tensors.gradients(params, 0)):
        param.grad = grad
    return params


@pytest.mark.parametrize("select", [dict(fused=True), dict(foreach=True), dict(foreach=False)])
@pytest.mark.parametrize(
    "options", [{}, DEMANDING | INT8, DEMANDING, NORMUON | dict(state_dtype=torch.bfloat16)]
)
def test_a_step_never_waits_for_the_gpu(options, select):
    params = with_gradients([*tensors.SHAPES, (64, 64)])
    optimizer = Mars(params, torch.tensor(0.01, device="cuda"), **options, **select)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(entry["step"] == 2 for entry in optimizer.state.values())


def test_launches_do_not_grow_with_the_tensor_count():
    def launches(count, options=DEMANDING):
        optimizer = Mars(with_gradients([(64, 64), (64,)] * count), fused=True, **options)
        optimizer.step()
        with torch.profiler.profile() as profile:
            optimizer.step()
            torch.cuda.synchronize()
        return sum(event.device_type.name == "CUDA" for event in profile.events())

    assert 0 < launches(500) <= launches(20) == launches(20, DEMANDING | INT8)
    # cuBLAS may choose other kernels for a taller stack.
    thirds = NORMUON | dict(split_sizes=22)
    assert launches(48, thirds) <= 1.2 * launches(6, thirds)


@pytest.mark.parametrize("select", [dict(fused=True), dict(foreach=True)])
def test_a_captured_step_replays_with_new_gradients_and_rates(select):
    lr = torch.tensor(0.01, device="cuda")
    ours = Mars(tensors.weights(device="cuda"), lr, capturable=True, **DEMANDING, **select)
    theirs = tensors.train(Mars(tensors.weights(), 0.01, **DEMANDING), 2)
    tensors.train(ours, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours.step()
    for step in range(2, 6):
        theirs.param_groups[0]["lr"] = 0.01 * step
        lr.fill_(0.01 * step)
        for param, grad in zip(params_of(ours), tensors.gradients(params_of(ours), step)):
            param.grad.copy_(grad)
        graph.replay()
        tensors.train(theirs, 1, step)
    assert_same_training(ours, theirs)


def on_the_gpu():
    for mode in ALL_MODES:
        for options in {}, dict(caution=True, mars_type="lion"):
            ddp = dict(find_unused_parameters=True)
            model, ours = sharded(mode, Net(unused=True).cuda(), ddp=ddp, fused=True, **options)
            assert_same_training(train(model, ours), timm_run(Net(unused=True), **options))
        ours.load_state_dict(ours.full_state_dict())
        mixed_dtypes_and_splits(mode, "cuda")


@pytest.mark.parametrize(("backend", "world"), [("nccl", 1), ("nccl", 2), ("nccl", 3), ("gloo", 2)])
def test_every_mode(backend, world):
    ranks.run(world, on_the_gpu, backend=backend)


def wide_run(hook, steps=6):
    """Every collective is held up on its stream, so a missing wait reads the wrong values."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))).cuda()
    ddp = DistributedDataParallel(model, bucket_cap_mb=4, gradient_as_bucket_view=True)
    optimizer = ShardedMars(ddp.parameters(), skip_nonfinite=True)
    if hook is not None:
        optimizer.register_ddp(ddp, **hook)
    batches, seen = torch.randn(steps, 64, 1024, device="cuda"), []
    for step, x in enumerate(batches):
        if step == 3 and dist.get_backend() == "nccl":
            torch.cuda.set_sync_debug_mode("error")
        ddp(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(model[step].weight.detach().clone())
    torch.cuda.set_sync_debug_mode("default")
    return seen, optimizer.full_state_dict()["state"]


@pytest.mark.ranks(2, backend="nccl")
def test_the_streams_wait_for_each_other_and_the_host_for_none():
    def late(start):
        return lambda *args: (torch.cuda._sleep(5_000_000), start(*args))[1]

    expected = wide_run(None)
    packed.ReduceScatter.__call__ = late(packed.ReduceScatter.__call__)
    packed.AllGather.__call__ = late(packed.AllGather.__call__)
    for hook in HOOKS.values():
        torch.testing.assert_close(wide_run(hook), expected)


@pytest.mark.ranks(2, backend="nccl")
def test_a_loop_that_clips():
    ddp, ours = sharded("overlapped", Net().cuda())
    assert_same_training(train(ddp, ours, clip=2.0, set_to_none=False), timm_run(clip=2.0))


@pytest.mark.ranks(2, backend="nccl")
def test_only_the_parameters_gpu_is_used():
    own = torch.cuda.current_device()
    other = (own + 1) % torch.cuda.device_count()
    torch.cuda.set_device(other)
    ddp, ours = sharded("overlapped", Net().cuda(own))
    ours.load_state_dict(train(ddp, ours).full_state_dict())
    assert_same_training(ours, timm_run())
    assert own == other or torch.cuda.max_memory_allocated(other) == 0


def offloaded():
    plain = dict(channels_last=False, scalar=False)
    mesh, alone = init_device_mesh("cuda", (dist.get_world_size(),)), Net(**plain)
    model = fully_shard(Net(**plain).cuda(), mesh=mesh, offload_policy=CPUOffloadPolicy())
    ours, theirs = (Mars(m.parameters(), mars_type="muon") for m in (model, alone))
    train(model, ours, 1)
    train(alone, theirs, 1, whole=True)
    for stored in ours.full_state_dict(), theirs.full_state_dict():
        ours.load_state_dict(stored)
        torch.testing.assert_close(ours.full_state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("backend", ["nccl", "cuda:nccl", "cpu:gloo,cuda:nccl"])
def test_muon_under_fsdp2_with_cpu_offload(backend):
    ranks.run(2, offloaded, backend=backend)


@pytest.mark.ranks(2, backend="nccl")
def test_normuon_on_two_ranks():
    start = [p.detach().clone() for p in Net().parameters()]
    alone = Net()
    theirs = train(alone, Mars(alone.parameters(), **OPTIONS | NORMUON), 4, whole=True)
    for mode in "no hook", "overlapped", "in backward":
        assert_same_movement(train(*sharded(mode, Net().cuda(), **NORMUON), 4), theirs, start)


@pytest.mark.ranks(2, backend="nccl")
def test_the_all_reduce_between_replicas_under_ddp_and_hsdp():
    ddp = DistributedDataParallel(test_compress.model().cuda(), bucket_cap_mb=0.05)
    optimizer = ShardedMars(ddp.parameters(), **test_compress.OPTIONS)
    optimizer.register_ddp(ddp, compress=True, shard_size=1)
    ours, theirs = (test_fsdp.hsdp((2, 1), flag, "cuda")[0] for flag in (True, False))
    for net in ours, theirs:
        test_fsdp.backward(net)
    test_fsdp.assert_near_torchs(ours, theirs)
    grads = [grad.cuda() for grad in test_compress.gradients(1, 0)]
    ddp(*grads).backward()
    optimizer.gather_grads()
    for param, grad in zip(ddp.parameters(), grads):
        assert (param.grad - grad).norm() <= 0.02 * grad.norm()


@pytest.mark.ranks(2, backend="nccl")
@pytest.mark.parametrize("astray", ["zero_grad", "write"])
def test_ranks_that_disagree_raise_together_one_step_late(astray):
    ddp, optimizer = sharded("hook", Net().cuda(), **NORMUON)
    train(ddp, optimizer, 2)
    loss_of(ddp, *batch(0), 0).backward()
    if dist.get_rank() == 1:
        optimizer.zero_grad(set_to_none=astray == "zero_grad")
    optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="ranks differ"):
        train(ddp, optimizer, 1)


@pytest.mark.ranks(2, backend="nccl")
def test_a_save_after_the_model_has_left_the_gpu():
    ddp, optimizer = sharded("no hook", Net().cuda())
    expected = train(ddp, optimizer, 2).full_state_dict()["state"]
    ddp.cpu()
    torch.testing.assert_close(optimizer.full_state_dict()["state"], expected, rtol=0, atol=0)
