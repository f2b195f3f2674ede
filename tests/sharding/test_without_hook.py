"""Without the hook, gradients that differ between the ranks are refused, and equal ones are not."""

import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import OPTIONS, Net, batch, loss_of, sharded, timm_run, train
from oracles import assert_same_training, params_of
from torch.nn.parallel import DistributedDataParallel

from dist_mars import ShardedMars
from dist_mars.sharding.ddp import same_tensors


def refused(optimizer):
    before = [p.clone() for p in params_of(optimizer)]
    with pytest.raises(ValueError, match=r"different gradients.*DDP has not averaged"):
        optimizer.step()
    assert all(map(torch.equal, before, params_of(optimizer)))
    optimizer.zero_grad()


def average(model):
    for param in model.parameters():
        if param.grad is not None:
            mean = param.grad.contiguous() / dist.get_world_size()
            dist.all_reduce(mean)
            param.grad.copy_(mean)


def under_no_sync(ddp, step):
    with ddp.no_sync():
        loss_of(ddp, *batch(step), step).backward()


def round_ddp(ddp, step):
    loss_of(ddp.module, *batch(step), step).backward()


def twice_for_one_forward(ddp, step):
    loss = loss_of(ddp, *batch(step), step) / 2
    loss.backward(retain_graph=True)
    loss.backward()


def last_backward_left_out(ddp, step):
    under_no_sync(ddp, step)
    loss_of(ddp, *batch(step), step)


@pytest.mark.ranks(2)
def test_a_backward_that_ddp_did_not_average():
    for backward in under_no_sync, round_ddp, twice_for_one_forward, last_backward_left_out:
        ddp, optimizer = sharded("no hook")
        for step in range(0, 4, 2):  # at the first step, and at a later one
            backward(ddp, step)
            refused(optimizer)
            backward(ddp, step)
            average(ddp)
            optimizer.step()
            optimizer.zero_grad()
            train(ddp, optimizer, 1, step + 1)
        assert_same_training(optimizer, timm_run(steps=4))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["outside", "unfrozen", "no DDP"])
def test_a_layer_that_ddp_does_not_average(way):
    model = net = Net()
    if way == "outside":
        net.first = DistributedDataParallel(net.first)
    elif way == "unfrozen":
        net.last.requires_grad_(False)
        model = DistributedDataParallel(net)
        net.last.requires_grad_(True)
    optimizer = ShardedMars(net.parameters(), **OPTIONS)
    for step in range(4):
        loss_of(model, *batch(step), step).backward()
        refused(optimizer)
        loss_of(model, *batch(step), step).backward()
        average(net)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_training(optimizer, timm_run(steps=4))


@pytest.mark.ranks(2)
def test_equal_gradients_for_different_rows_of_an_embedding():
    embedding = torch.nn.Embedding(5000, 4)
    optimizer = ShardedMars(embedding.parameters())
    embedding(torch.tensor([1 + dist.get_rank()])).sum().backward()
    refused(optimizer)


@pytest.mark.ranks(2)
def test_an_ordinary_loop_compares_only_once():
    ddp, optimizer = sharded("no hook", Net(unused=True), ddp=dict(find_unused_parameters=True))
    train(ddp, optimizer, 1)
    with mock.patch.object(same_tensors, "_digest", side_effect=AssertionError):
        train(ddp, optimizer, 2, 1, micro=2)
        loss_of(ddp, *batch(3), 3).backward()
        if dist.get_rank() == 0:
            with torch.no_grad():
                loss_of(ddp, *batch(3), 3)
        optimizer.step()
    assert_same_training(optimizer, timm_run(Net(unused=True), steps=4))
    twin = pickle.loads(pickle.dumps(ddp))
    loss_of(twin, *batch(0), 0).backward()
