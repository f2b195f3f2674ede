"""What ShardedMars refuses: by name, on every rank, and without a hang."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from models import HOOKS, MODES, OPTIONS, Net, batch, loss_of, sharded, timm_run, train
from oracles import assert_same_training, timm_optim
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars
from dist_mars.comm import p2p


def backward(ddp, step=0):
    loss_of(ddp, *batch(step), step).backward()


def refused_step(ddp, optimizer, message):
    before = [p.clone() for p in ddp.parameters()]
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert all(map(torch.equal, before, ddp.parameters()))
    optimizer.zero_grad()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["in backward", "in backward, whole, overlapped"])
def test_gradients_that_backward_has_stepped_on_cannot_change(mode):
    ddp, optimizer = sharded(mode)
    weight = ddp.module.first.weight
    for step, change in enumerate(
        [
            lambda: torch.nn.utils.clip_grad_norm_(ddp.parameters(), 0.1),
            lambda: weight.grad.data.clamp_(-0.1, 0.1),
            lambda: ddp.module.gain.grad.view(1).zero_(),
            lambda: setattr(weight.grad, "data", weight.grad * 2),
            lambda: (optimizer.gather_grads(), weight.grad[:2].zero_()),
            lambda: ddp.zero_grad(set_to_none=False),
        ]
    ):
        backward(ddp, step)
        with pytest.raises(RuntimeError, match=r"would change \.grad.*step_in_backward=False"):
            change()
        optimizer.step()
        ddp.zero_grad(set_to_none=False)
    assert_same_training(optimizer, timm_run(steps=6))
    backward(ddp)
    if dist.get_rank() == 1:
        weight.grad = weight.grad * 2
    refused_step(ddp, optimizer, r"a \.grad.*changed between backward and step")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", HOOKS)
def test_a_last_backward_under_no_sync_is_refused(mode):
    ddp, optimizer = sharded(mode)
    for synced_first in False, True:
        if synced_first and "in backward" not in mode:
            backward(ddp)
        with ddp.no_sync():
            backward(ddp)
        refused_step(ddp, optimizer, "did not pass through DDP's hook")
    assert_same_training(train(ddp, optimizer), timm_run())


@pytest.mark.ranks(2)
def test_stepping_in_backward():
    for options in dict(max_grad_norm=1.0), dict(exact=True):
        with pytest.raises(ValueError, match=f"{next(iter(options))}.*step_in_backward=False"):
            sharded("in backward", **options)
    ddp, optimizer = sharded("in backward")
    backward(ddp)
    optimizer.param_groups[0]["lr"] /= 2
    refused_step(ddp, optimizer, "option.*changed between backward and step")
    backward(ddp)
    ddp.module.gain.detach().add_(1)
    refused_step(ddp, optimizer, "a weight.*changed between backward and step")
    backward(ddp)
    backward(ddp)
    refused_step(ddp, optimizer, "second backward.*no_sync")
    backward(ddp)
    for call in optimizer.state_dict, lambda: optimizer.add_param_group({"params": torch.ones(1)}):
        with pytest.raises(RuntimeError, match=r"between backward and step.*step_in_backward"):
            call()
    optimizer.zero_grad()
    backward(ddp)
    refused_step(ddp, optimizer, "dropped a batch.*step_in_backward")
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match="max_grad_norm"):
        backward(ddp)


@pytest.mark.ranks(2)
def test_two_synced_backwards_add_up():
    ddp, optimizer = sharded("hook", ddp=dict(gradient_as_bucket_view=True))
    for step in range(9):
        for _ in range(2):
            (loss_of(ddp, *batch(step), step) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.step()  # with no gradient at all, as in torch, nothing happens
    assert_same_training(optimizer, timm_run())


@pytest.mark.ranks(2)
def test_wrong_registration():
    ddp = DistributedDataParallel(Net())
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        ShardedMars(ddp.parameters()).register_ddp(ddp.module)
    with pytest.raises(ValueError, match="'gain' is not in this optimizer"):
        ShardedMars(ddp.module.conv.parameters()).register_ddp(ddp)
    with pytest.raises(ValueError, match="not in this DDP module"):
        ShardedMars([*ddp.parameters(), torch.ones(2, requires_grad=True)]).register_ddp(ddp)
    with pytest.raises(ValueError, match="step_in_backward=False, but rank 1"):
        ShardedMars(ddp.parameters()).register_ddp(ddp, step_in_backward=dist.get_rank() == 1)
    ddp, optimizer = sharded("hook")
    with pytest.raises(ValueError, match="already called"):
        optimizer.register_ddp(ddp)

    ddp = DistributedDataParallel(Net())
    with pytest.raises(ValueError, match="frozen when that was built"):
        ShardedMars(ddp.requires_grad_().parameters()).register_ddp(ddp)

    alone, _ = dist.new_subgroups(1)
    ddp = DistributedDataParallel(Net(), process_group=alone)
    with pytest.raises(ValueError, match="same process_group"):
        ShardedMars(ddp.parameters()).register_ddp(ddp)
    with pytest.raises(ValueError, match="same process_group"):
        train(ddp, ShardedMars(ddp.parameters()))


@pytest.mark.ranks(2)
def test_sparse_gradients():
    for mode in MODES:
        ddp, optimizer = sharded(mode, torch.nn.Embedding(5, 3, sparse=True))
        with pytest.raises(RuntimeError, match="sparse gradients"):
            ddp(torch.tensor([1])).sum().backward()
            optimizer.step()


@pytest.mark.ranks(2)
def test_different_ranks():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=r"rank 0 has lr=0.1 in group 0, but rank 1 has lr=0.2"):
        ShardedMars([torch.ones(2)], lr=0.1 * (1 + rank))
    with pytest.raises(ValueError, match=r"parameter w .* shape \(2,\).* shape \(3,\)"):
        ShardedMars([("w", torch.ones(2 + rank))])
    with pytest.raises(ValueError, match="rank 0 has nothing more"):
        ShardedMars([{"params": [torch.ones(2)]} for _ in range(1 + rank)])
    with pytest.raises(ValueError, match="Invalid learning rate: -1"):
        ShardedMars([torch.ones(2)], lr=-rank)
    optimizer = ShardedMars([torch.ones(2)])
    with pytest.raises(ValueError, match="gamma"):
        optimizer.add_param_group({"params": [torch.ones(2)], "gamma": rank})
    assert len(optimizer.param_groups) == 1


@pytest.mark.ranks(2)
def test_uneven_inputs():
    unsharded = []
    for cls in Mars, timm_optim().Mars:
        ddp = DistributedDataParallel(Net())
        with ddp.join():
            unsharded.append(train(ddp, cls(ddp.parameters(), **OPTIONS), 2 + dist.get_rank()))
    assert_same_training(*unsharded)
    for mode in MODES:
        ddp, optimizer = sharded(mode)
        with pytest.raises(RuntimeError, match="uneven inputs"), Join([ddp, optimizer]):
            train(ddp, optimizer, 2 + dist.get_rank())
        ddp, optimizer = sharded(mode)
        with pytest.raises(RuntimeError, match="uneven inputs"), ddp.join():
            train(ddp, optimizer, 2 + dist.get_rank())
        ddp, optimizer = sharded(mode)
        ending = ddp.join(throw_on_early_termination=True)
        with pytest.raises(RuntimeError, match="exhausted"), ending:
            train(ddp, optimizer, 2 + dist.get_rank())
        assert_same_training(optimizer, timm_run(steps=2))


# Each mode loses it on both sides of backward, and there each route meets each fault.
@pytest.mark.ranks(3, may_die=[1], timeout=40)
@pytest.mark.parametrize(
    ("mode", "when", "route", "fault"),
    [
        ("no hook", "before", "collective", "dies"),
        ("hook", "before", "collective", "stalls"),
        ("hook", "before", "p2p", "dies"),
        ("in backward", "before", "collective", "dies"),
        ("in backward", "before", "p2p", "stalls"),
        ("no hook", "after", "p2p", "stalls"),
        ("no hook", "after", "collective", "dies"),
        ("hook", "after", "p2p", "dies"),
        ("in backward", "after", "collective", "stalls"),
    ],
)
def test_a_lost_peer_raises_in_that_step(mode, when, route, fault):
    if route == "p2p":
        p2p.SMALLEST_BYTES = 40
    ddp, optimizer = sharded(mode)
    train(ddp, optimizer, 3)
    dist.barrier()
    if fault == "stalls":
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    if dist.get_rank() == 1:
        if when == "after":
            backward(ddp)
        time.sleep(600 if fault == "stalls" else 0)
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"Timed out|timeout|Connection|closed"):
        train(ddp, optimizer, 1)
    os._exit(0)
