"""Mars inside the wrappers of torch.distributed.optim, against timm in one process."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from models import OPTIONS, Net, batch, loss_of, timm_run, train
from oracles import assert_near, assert_same_state, assert_same_training, params_of, timm_optim
from torch.distributed import autograd, rpc
from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import optimizer_overlap_hooks as overlap
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.optim import (
    DistributedOptimizer,
    PostLocalSGDOptimizer,
    ZeroRedundancyOptimizer,
    _apply_optimizer_in_backward,
)
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, _FunctionalMars


def consolidated(zero):
    zero.consolidate_state_dict(to=0)
    stored = [zero.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(stored)
    return copy.deepcopy(stored[0])


def assert_zero_matches(zero, theirs):
    state = consolidated(zero)["state"]
    for i, (p, q) in enumerate(zip(params_of(zero), params_of(theirs), strict=True)):
        assert_near(p, q)
        assert_same_state(state.get(i, {}), theirs.state.get(q, {}))


def groups(model):
    rest = [p for p in model.parameters() if p is not model.first.weight]
    return [{"params": [model.first.weight], "lr": 0.03}, {"params": rest}]


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


@pytest.mark.ranks(3)
def test_zero_with_groups():
    for view in False, True:
        ddp, alone = DistributedDataParallel(Net(channels_last=not view)), Net()
        zero = ZeroRedundancyOptimizer(
            groups(ddp.module), Mars, parameters_as_bucket_view=view, **OPTIONS
        )
        theirs = timm_optim().Mars(groups(alone), **OPTIONS)
        train(ddp, zero, scheduler=decay(zero))
        assert_zero_matches(zero, train(alone, theirs, whole=True, scheduler=decay(theirs)))


@pytest.mark.ranks(3)
def test_zero_with_an_idle_rank():
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(18, 1))

    ddp = DistributedDataParallel(model())
    zero = ZeroRedundancyOptimizer(ddp.parameters(), Mars, **OPTIONS)
    assert_zero_matches(train(ddp, zero), timm_run(model()))


@pytest.mark.ranks(3)
def test_zero_at_another_size():
    ddp = DistributedDataParallel(Net())
    zero = train(ddp, ZeroRedundancyOptimizer(ddp.parameters(), Mars, **OPTIONS), 4)
    stored, pair = consolidated(zero), dist.new_group([0, 1])
    alone = copy.deepcopy(ddp.module)
    single = Mars(alone.parameters())
    single.load_state_dict(stored)
    assert_same_training(train(alone, single, 5, 4, whole=True), timm_run())
    if dist.get_rank() < 2:
        ddp = DistributedDataParallel(copy.deepcopy(ddp.module), process_group=pair)
        zero = ZeroRedundancyOptimizer(ddp.parameters(), Mars, pair)
        zero.load_state_dict(stored)
        for p, q in zip(params_of(train(ddp, zero, 5, 4, group=pair)), params_of(single)):
            assert_near(p, q)


@pytest.mark.ranks(3)
def test_zero_refusals_and_probes():
    ddp = DistributedDataParallel(Net())
    for options in dict(max_grad_norm=1.0), dict(exact=True):
        with pytest.raises(ValueError, match=r"needs the whole model.*ShardedMars"):
            ZeroRedundancyOptimizer(ddp.parameters(), Mars, **options)
    with pytest.raises(ValueError, match="needs the whole model"):
        _apply_optimizer_in_backward(Mars, Net().parameters(), dict(max_grad_norm=1.0))
    zero = train(ddp, ZeroRedundancyOptimizer(ddp.parameters(), Mars, **OPTIONS), 4, clip=2.0)
    consolidated(zero)
    # It fakes a step on the wrapper, whose own state is always empty.
    with pytest.raises(RuntimeError, match="consolidated") if dist.get_rank() else torch.no_grad():
        get_optimizer_state_dict(ddp, zero)
    assert_zero_matches(train(ddp, zero, 5, 4, clip=2.0), timm_run(clip=2.0))


def finished_allreduce(group, bucket):
    """On gloo, the interleaved hook's broadcasts must not race with a later all-reduce."""
    future = default_hooks.allreduce_hook(group, bucket)
    future.wait()
    return future


@pytest.mark.ranks(2, backend="cpu:gloo")
@pytest.mark.parametrize("shard_buckets", [False, True])
@pytest.mark.parametrize("hook", ["hook_with_zero_step", "hook_with_zero_step_interleaved"])
def test_zero_overlapped_with_ddp(hook, shard_buckets):
    make_hook = getattr(ddp_zero_hook, hook)
    view = dict(gradient_as_bucket_view=shard_buckets)
    ddp, alone = DistributedDataParallel(Net(), bucket_cap_mb=2e-4, **view), Net()
    trainable = [[p for p in m.parameters() if p.requires_grad] for m in (ddp, alone)]
    zero = ZeroRedundancyOptimizer(trainable[0], Mars, overlap_with_ddp=True, **OPTIONS)
    ddp.register_comm_hook(None, make_hook(finished_allreduce, ddp, zero, shard_buckets))
    theirs = timm_optim().Mars(trainable[1], **OPTIONS)
    schedulers = decay(zero), decay(theirs)
    for step in range(9):
        ddp.zero_grad()
        loss_of(ddp, *batch(step), step).backward()
        if step >= 2:  # torch spends two iterations on finding the buckets
            train(alone, theirs, 1, step, whole=True)
        for scheduler in schedulers:
            scheduler.step()
    assert isinstance(zero.optim, _FunctionalMars)
    assert_zero_matches(zero, theirs)
    zero.load_state_dict(consolidated(zero))
    ddp.zero_grad()
    loss_of(ddp, *batch(9), 9).backward()
    assert_zero_matches(zero, train(alone, theirs, 1, 9, whole=True))


@pytest.mark.ranks(2)
def test_fused_into_ddp():
    def run(ddp):
        for step in range(9):
            ddp.zero_grad()
            loss_of(ddp, *batch(step), step).backward()
        return list(ddp.parameters())

    ddp = DistributedDataParallel(Net(), bucket_cap_mb=2e-4)
    ddp._register_fused_optim(Mars, **OPTIONS)
    for p, q in zip(run(ddp), params_of(timm_run())):
        assert_near(p, q)

    ddp, plain = DistributedDataParallel(Net()), DistributedDataParallel(Net())
    ours = _FunctionalMars(list(ddp.parameters()), **OPTIONS)
    state = overlap._OptimizerHookState(ours)
    ddp.register_comm_hook(
        None, overlap._hook_then_optimizer(default_hooks.fp16_compress_hook, state)
    )
    plain.register_comm_hook(None, default_hooks.fp16_compress_hook)
    # Each step starts from the same weights, so both sides round the same gradients to fp16.
    theirs = timm_optim().Mars(plain.parameters(), **OPTIONS)
    for step in range(9):
        plain.load_state_dict(ddp.state_dict())
        ddp.zero_grad()
        loss_of(ddp, *batch(step), step).backward()
        assert_same_training(ours, train(plain, theirs, 1, step))


@pytest.mark.ranks(2)
def test_post_local_sgd():
    ddp = DistributedDataParallel(Net(channels_last=False))
    wrapper = PostLocalSGDOptimizer(Mars(ddp.parameters(), **OPTIONS), PeriodicModelAverager(2))
    train(ddp, wrapper, 4)
    wrapper.load_state_dict(copy.deepcopy(wrapper.state_dict()))
    train(ddp, wrapper, 5, 4)
    assert_same_training(wrapper.optim, timm_run())
    assert wrapper.param_groups is wrapper.optim.param_groups


class Remote(Net):
    def references(self):
        return [rpc.RRef(p) for p in self.parameters()]

    def values(self):
        return [p.detach() for p in self.parameters()]


def remote_optimizer(rank, folder):
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/rpc", rpc_timeout=60, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        model = rpc.remote("worker1", Remote).rpc_sync()
        with pytest.raises(ValueError, match="needs the whole model"):
            DistributedOptimizer(Mars, model.references(), max_grad_norm=1.0)
        optimizer = DistributedOptimizer(Mars, model.references(), **OPTIONS)
        assert optimizer.is_functional_optim or not hasattr(torch.jit, "script")
        for step in range(9):
            with autograd.context() as context:
                autograd.backward(context, [loss_of(model.forward, *batch(step, whole=True), step)])
                optimizer.step(context)
        for p, q in zip(model.values(), params_of(timm_run())):
            assert_near(p, q)
    rpc.shutdown()


def test_rpc_distributed_optimizer():
    ranks.run(2, remote_optimizer, backend=None)
