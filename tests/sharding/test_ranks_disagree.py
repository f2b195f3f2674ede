"""Ranks that take different steps all raise, and name the difference."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import Net, batch, loss_of, parallel, sharded, train
from oracles import params_of, whole
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars
from dist_mars.compat import private


def build(kind, **options):
    if kind != "fsdp2":
        return sharded(kind, **options)
    model = parallel(kind)[0]
    return model, Mars(model.parameters(), **options)


def assert_refused(model, optimizer, message, on_rank_1=lambda: None):
    loss_of(model, *batch(0), 0).backward()
    before = [whole(p).clone() for p in params_of(optimizer)]
    if dist.get_rank() == 1:
        on_rank_1()
    with pytest.raises((RuntimeError, ValueError), match=message):
        optimizer.step()
    assert all(map(torch.equal, before, map(whole, params_of(optimizer))))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["no hook", "hook", "fsdp2"])
def test_an_option_a_gradient_or_a_load_on_one_rank(kind):
    for change, message in [
        (lambda o, _: o.param_groups[0].update(lr=0.5), r"rank 1 has lr=0.5 in group 0"),
        (lambda o, _: o.zero_grad(), "rank 1 has no gradient for parameter 0"),
        (lambda o, _: o.zero_grad(set_to_none=False), "rank 1 has zeroed the gradients"),
        (lambda o, old: o.load_state_dict(old), "step 2 for parameter 0, but rank 1 has step 1"),
    ]:
        model, optimizer = build(kind, mars_type="normuon")
        old = copy.deepcopy(train(model, optimizer, 1).shard_state_dict())
        train(model, optimizer, 1)
        assert_refused(model, optimizer, message, lambda: change(optimizer, old))  # noqa: B023
    model, optimizer = build(kind, lr=torch.tensor(0.25))
    train(model, optimizer, 1)
    assert_refused(model, optimizer, "has lr=0.5", lambda: optimizer.param_groups[0]["lr"].mul_(2))


@pytest.mark.ranks(2)
def test_a_rollback_after_consolidating_and_shards_of_two_steps_before_register_ddp():
    ddp, optimizer = sharded("hook")
    early = copy.deepcopy(train(ddp, optimizer, 1).shard_state_dict())
    train(ddp, optimizer, 1).consolidate_state_dict()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))  # full on rank 0 alone
    late = copy.deepcopy(train(ddp, optimizer, 1).shard_state_dict())
    ddp, optimizer = sharded("no hook")
    optimizer.load_state_dict([early, late][dist.get_rank()])
    optimizer.register_ddp(ddp)
    assert_refused(ddp, optimizer, "step 1 for parameter 0, but rank 1 has step 3")


@pytest.mark.ranks(2)
def test_weights_that_were_loaded_on_one_rank():
    for mode in "hook", "overlapped", "in backward":
        ddp, optimizer = sharded(mode)
        if dist.get_rank() == 0:
            nn.init.normal_(ddp.module.first.weight)
        assert_refused(ddp, optimizer, r"different weights .* \(7, 20\)")


@pytest.mark.ranks(2)
def test_mars_refuses_to_clip_by_a_norm_that_includes_a_ranks_own_experts():
    net = Net()
    net._ddp_params_and_buffers_to_ignore = ["last.weight"]
    ddp = DistributedDataParallel(net)
    assert_refused(ddp, Mars.for_model(ddp, 0.01), r"'last.weight'.*max_grad_norm=None")
    ddp.zero_grad()
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        train(ddp, Mars.for_model(ddp, 0.01, max_grad_norm=None), 2)
    ddp = DistributedDataParallel(Net())
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        train(ddp, Mars.for_model(ddp, 0.01), 2)


@pytest.mark.ranks(2)
def test_a_layer_that_is_unfrozen_later_is_refused_until_it_is_added():
    ddp = DistributedDataParallel(net := Net())
    optimizer = ShardedMars.for_model(ddp, 0.01)
    optimizer.register_ddp(ddp)
    train(ddp, optimizer, 1)
    net.frozen.requires_grad_(True)
    assert_refused(ddp, optimizer, r"'frozen.weight'.*add_param_group.*new DistributedDataParallel")
    optimizer.add_param_group({"params": net.frozen.parameters()})
    optimizer.zero_grad()
    optimizer.register_ddp(ddp := DistributedDataParallel(net))
    train(ddp, optimizer, 1)
    assert not torch.equal(net.frozen.weight, Net().frozen.weight)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["hook", "in backward", "fsdp2"])
def test_steps_that_are_all_skipped_stop_every_rank_at_once(kind):
    model, optimizer = build(kind, skip_nonfinite=True)
    optimizer._state.skip_limit.limit = 3

    def step(factor):
        (loss_of(model, *batch(0), 0) * (factor if dist.get_rank() else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()

    for factor in torch.nan, torch.nan, 1, torch.nan, torch.nan:
        step(factor)
    with pytest.raises(RuntimeError, match="last 3 steps were all skipped"):
        step(torch.nan)


@pytest.mark.ranks(2)
def test_what_would_scramble_the_hooks_gradients_is_refused():
    ddp, optimizer = sharded("hook")
    train(ddp, optimizer, 1)
    weight = ddp.module.first.weight
    weight.data = weight.data.T.contiguous().T
    with pytest.raises(ValueError, match=r"strides of 'first.weight'"):
        train(ddp, optimizer, 1)
    ddp, optimizer = sharded("no hook")
    ddp.require_manual_backward_finalization = True
    with pytest.raises(ValueError, match="manual_backward_finalization"):
        optimizer.register_ddp(ddp)


@pytest.mark.ranks(2)
def test_a_hooked_ddp_can_be_copied_and_pickled():
    ddp, optimizer = sharded("overlapped")
    train(ddp, optimizer, 2)
    torch.save(ddp, file := io.BytesIO())
    assert b"dist_mars" not in file.getvalue()
    for other in torch.optim.swa_utils.AveragedModel(ddp), (copied := copy.deepcopy(ddp)):
        assert all(map(torch.equal, other.parameters(), ddp.parameters()))
    second = ShardedMars(copied.parameters())
    second.register_ddp(copied)
    assert private.local(train(copied, second, 1).state[copied.module.gain]["step"]) == 1
