"""A ShardedMars beyond one clean iteration: new optimizers and modules, faults, looks at state."""

import copy
import gc
import weakref
from collections import defaultdict

import pytest
import ranks
import torch
import torch.distributed as dist
from models import HOOKS, OPTIONS, Net, batch, loss_of, parallel, sharded, timm_run, train
from oracles import assert_near, assert_same_training, timm_optim, whole
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from dist_mars import Mars, ShardedMars


def backward(ddp, step=0, whole=False):
    loss_of(ddp, *batch(step, whole=whole), step).backward()


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_second_optimizer():
    alone = Net()
    timm_run(alone, 3)
    expected = train(alone, torch.optim.AdamW(alone.parameters()), 3, 3, whole=True)
    for mode in HOOKS:
        ddp, first = sharded(mode)
        train(ddp, first, 3)
        second = torch.optim.AdamW(ddp.parameters())
        get_state_dict(ddp, Mars(ddp.parameters()))  # which fakes a step
        train(elsewhere := Net(), Mars(elsewhere.parameters()), 1, whole=True)
        for stranger in second, Mars(ddp.parameters()), ShardedMars(ddp.parameters()):
            with pytest.raises(RuntimeError, match=r"not averaged.*unregister_ddp"):
                stranger.step()
        first.unregister_ddp()
        first.unregister_ddp()
        assert_same_training(train(ddp, second, 3, 3), expected)

        ddp, first = sharded(mode)
        train(ddp, first, 3)
        newer = DistributedDataParallel(ddp.module)  # it has no hook
        assert_same_training(train(newer, torch.optim.AdamW(ddp.parameters()), 3, 3), expected)


@pytest.mark.ranks(2)
def test_wrapped_owner():
    class Container(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups[0]["params"], {})
            self.optimizers = [inner]

        def step(self):
            self.optimizers[0].step()

    ddp, optimizer = sharded("hook")
    train(ddp, Container(optimizer))
    assert_same_training(optimizer, timm_run())


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_frozen_before_the_hook():
    alone = Net()
    alone.first.requires_grad_(False)
    expected = timm_run(alone)
    for hook in HOOKS.values():
        ddp, optimizer = sharded("no hook", ddp=dict(find_unused_parameters=True))
        ddp.module.first.requires_grad_(False)
        optimizer.register_ddp(ddp, **hook)
        assert_same_training(train(ddp, optimizer), expected)


@pytest.mark.ranks(2)
def test_taking_over():
    for mode, after in zip(HOOKS, [*HOOKS][::-1]):
        ddp, first = sharded(mode)
        second = ShardedMars(ddp.parameters())
        second.load_state_dict(train(ddp, first, 4).state_dict())
        second.register_ddp(ddp, **HOOKS[after])
        assert_same_training(train(ddp, second, 5, 4), timm_run())
        with pytest.raises(RuntimeError, match="not averaged"):
            first.step()


@pytest.mark.ranks(2)
def test_unhooked_before_step():
    for mode in "hook", "overlapped":
        ddp, optimizer = sharded(mode)
        backward(ddp)
        optimizer.unregister_ddp()
        optimizer.step()
        optimizer.zero_grad()
        assert_same_training(train(ddp, optimizer, 8, 1), timm_run())


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_failed_backward():
    def fail(grad):
        raise torch.OutOfMemoryError

    for mode in HOOKS:
        for steps in 0, 3:
            ddp, optimizer = sharded(mode)
            state = train(ddp, optimizer, steps).full_state_dict()
            weights = copy.deepcopy(ddp.state_dict())
            with ddp.module.conv.weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
                backward(ddp)
            optimizer.zero_grad()
            optimizer.step()
            torch.testing.assert_close(ddp.state_dict(), weights, rtol=0, atol=0)
            if "in backward" in mode:
                optimizer.load_state_dict(state)
            ddp = DistributedDataParallel(ddp.module)
            optimizer.register_ddp(ddp, **HOOKS[mode])
            assert_same_training(train(ddp, optimizer, 9 - steps, steps), timm_run())


@pytest.mark.ranks(2)
def test_asynchronous_save():
    ddp, optimizer = sharded("in backward")
    handed = train(ddp, optimizer, 2).state_dict()["state"]
    assert handed[1]["exp_avg"] is optimizer.state[ddp.module.conv.weight]["exp_avg"]
    at_the_call = tree_map_only(torch.Tensor, lambda t: whole(t).clone(), handed)
    backward(ddp, 2)
    late = tree_map_only(torch.Tensor, whole, handed)
    torch.testing.assert_close(late, at_the_call, rtol=0, atol=0)
    optimizer.step()
    optimizer.zero_grad()
    assert_same_training(train(ddp, optimizer, 6, 3), timm_run())


@pytest.mark.ranks(2)
def test_a_look_on_one_rank():
    model, alone = Net(), Net()
    optimizer = ShardedMars(model.parameters(), **OPTIONS)
    if dist.get_rank() == 0:
        optimizer.state_dict()
    for net in model, alone:
        net.first.requires_grad_(False)
    train(DistributedDataParallel(model), optimizer)
    optimizer.load_state_dict(optimizer.full_state_dict())
    assert_same_training(optimizer, timm_run(alone))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_static_graph_of_two_dtypes():
    def net():
        model = Net().double()
        model.gain.data = model.gain.data.float()
        return model

    for mode in HOOKS:
        ddp, optimizer = sharded(mode, net(), ddp=dict(static_graph=True))
        assert_same_training(train(ddp, optimizer), timm_run(net()))


@pytest.mark.ranks(2)
def test_later_and_frozen_ddp():
    ddp, optimizer = sharded("no hook")
    train(ddp, optimizer, 1)
    ddp = DistributedDataParallel(ddp.module)
    gc.freeze()
    with pytest.raises(RuntimeError, match="uneven inputs"), ddp.join():
        train(ddp, optimizer, 2 + dist.get_rank())


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_moved_state():
    def offload_and_back(part):
        saved, size = part.clone(), part.untyped_storage().nbytes()
        part.untyped_storage().resize_(0)
        held.extend(torch.zeros_like(saved) for _ in range(50))
        part.untyped_storage().resize_(size)
        part.copy_(saved)

    held = []
    for move in offload_and_back, torch.Tensor.share_memory_:
        model, alone, _ = parallel("fsdp2")
        runs = [(model, Mars(model.parameters(), **OPTIONS), alone)]
        for model, optimizer, alone in runs + [(*sharded(mode), Net()) for mode in HOOKS]:
            for entry in train(model, optimizer, 3).state.values():
                move(entry["exp_avg"].to_local())
            assert_same_training(train(model, optimizer, 6, 3), timm_run(alone))


@pytest.mark.ranks(2)
def test_different_tensors():
    for seed, what in (dist.get_rank(), "weights"), (0, "gradients"):
        torch.manual_seed(seed)
        stage = nn.Linear(8, 8)
        optimizer, before = ShardedMars(stage.parameters()), stage.weight.clone()
        stage(torch.full((8,), 1.0 + dist.get_rank())).sum().backward()
        with pytest.raises(ValueError, match=rf"different {what} .* \(8, 8\).*pipeline"):
            optimizer.step()
        assert torch.equal(stage.weight, before)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer gives each rank different"):
        ZeroRedundancyOptimizer(Net().parameters(), ShardedMars)
    ddp = DistributedDataParallel(nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in "ab")))
    with pytest.raises(ValueError, match=r"0.weight as parameter 0, but rank 1 has 1.weight"):
        ShardedMars([*ddp.parameters()][:: 1 - 2 * dist.get_rank()]).register_ddp(ddp)
    with pytest.raises(ValueError, match="different weights"):
        ShardedMars([ddp.module[dist.get_rank()].weight]).step()


@pytest.mark.ranks(2)
def test_experts_that_ddp_ignores():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    nn.init.constant_(model[1].weight, 1 + dist.get_rank())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.weight"])
    ddp, optimizer = sharded("no hook", model)
    ddp(torch.ones(2)).sum().backward()
    with pytest.raises(ValueError, match="different weights"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_python_reducer():
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        ddp = DistributedDataParallel(Net())
        with pytest.raises(ValueError, match="python_reducer"):
            ShardedMars(ddp.parameters()).register_ddp(ddp)


@pytest.mark.ranks(2)
def test_gradient_norms():
    for mode in "no hook", *HOOKS:
        (ddp, ours), alone = sharded(mode), Net()
        theirs = timm_optim().Mars(alone.parameters(), **OPTIONS)
        for step in range(3):
            train(ddp, ours, 1, step)
            backward(alone, step, whole=True)
            if dist.get_rank() == 1:
                assert_near(ours.grad_norm, nn.utils.clip_grad_norm_(alone.parameters(), 1e9))
            theirs.step()
            theirs.zero_grad()


def built_early(rank, folder):
    models = [Net() for _ in range(3)]
    plain, hooked, stepped = (ShardedMars(m.parameters(), **OPTIONS) for m in models)
    train(models[2], stepped, 1, whole=True)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    ddps = list(map(DistributedDataParallel, models))
    hooked.register_ddp(ddps[1])
    for ddp, optimizer in zip(ddps, (plain, hooked)):
        assert_same_training(train(ddp, optimizer), timm_run())
        assert optimizer.state[ddp.module.first.weight]["exp_avg"].to_local().shape[0] < 7
    with pytest.warns(UserWarning, match="before init_process_group stays unsharded"):
        assert_same_training(train(ddps[2], stepped, 8, 1), timm_run())
    dist.barrier()


def test_built_before_the_process_group():
    ranks.run(2, built_early, backend=None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", HOOKS)
def test_the_hook_does_not_hold_the_optimizer_and_sees_what_is_assigned_to_it(mode):
    ddp, optimizer = sharded(mode)
    train(ddp, optimizer, 4)
    optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
    optimizer.state = defaultdict(dict, {p: copy.deepcopy(e) for p, e in optimizer.state.items()})
    assert_same_training(train(ddp, optimizer, 5, 4), timm_run())
    gone = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert gone() is None


@pytest.mark.ranks(2)
def test_without_the_hook_an_earlier_backward_does_not_vouch_for_assigned_gradients():
    ddp, optimizer = sharded("no hook")
    train(ddp, optimizer, 3)
    ddp.module.first.weight.grad = torch.full((7, 20), 1.0 + dist.get_rank())
    with pytest.raises(ValueError, match="different gradients"):
        optimizer.step()
