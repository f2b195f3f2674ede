"""ShardedMars in each mode, on real processes, against timm in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import (
    ALL_MODES,
    OPTIONS,
    Given,
    Net,
    batch,
    loss_of,
    mixed_dtypes_and_splits,
    sharded,
    timm_run,
    train,
)
from oracles import assert_near, assert_same_training, timm_optim
from torch import nn
from torch.distributed.tensor import DTensor

from dist_mars import ShardedMars
from dist_mars.comm import p2p
from dist_mars.comm.communicator import Communicator
from dist_mars.engine.step import Step

STEP_LATER = [mode for mode in ALL_MODES if "in backward" not in mode]


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_plain(mode):
    for options in {}, dict(caution=True), dict(mars_type="lion", optimize_1d=True):
        assert_same_training(train(*sharded(mode, **options)), timm_run(**options))


@pytest.mark.slow
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_groups_and_scheduler(mode):
    def groups(model):
        matrices = [p for p in model.parameters() if p.dim() >= 2]
        others = [p for p in model.parameters() if p.dim() < 2]
        return [{"params": others, "weight_decay": 0.0}, {"params": matrices, "lr": 3e-2}]

    def schedule(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], total_steps=10)

    model, alone = Net(), Net()
    ddp, ours = sharded(mode, model, groups(model))
    theirs = timm_optim().Mars(groups(alone), **OPTIONS)
    train(ddp, ours, scheduler=schedule(ours))
    assert_same_training(ours, train(alone, theirs, whole=True, scheduler=schedule(theirs)))


@pytest.mark.slow
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_ddp_options(mode):
    expected = timm_run()
    for view in False, True:
        for set_to_none in False, True:
            ddp, ours = sharded(mode, ddp=dict(gradient_as_bucket_view=view))
            assert_same_training(train(ddp, ours, micro=2, set_to_none=set_to_none), expected)
        ddp, ours = sharded(mode, ddp=dict(gradient_as_bucket_view=view, static_graph=True))
        assert_same_training(train(ddp, ours), expected)


class Branches(nn.Module):
    """Each sample picks a branch, so a parameter is used on all, some or none of the ranks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.always, self.rare = nn.Linear(18, 1), nn.Linear(18, 1)

    def forward(self, x):
        x = x.flatten(1)
        picked = x[:, :1] > 1.3
        return self.always(x) + (self.rare(x) * picked if picked.any() else 0)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_unused_parameters(mode):
    for ddp in dict(find_unused_parameters=True), dict(static_graph=True):
        ours = train(*sharded(mode, Net(unused=True), ddp=ddp))
        assert_same_training(ours, timm_run(Net(unused=True)))
    for view, set_to_none in (False, True), (True, True), (False, False):
        alone = Branches()
        theirs = timm_optim().Mars(alone.parameters(), **OPTIONS)
        train(alone, theirs, whole=True, set_to_none=set_to_none)
        assert not set_to_none or 0 < theirs.state[alone.rare.weight]["step"] < 9
        ddp = dict(find_unused_parameters=True, gradient_as_bucket_view=view)
        assert_same_training(
            train(*sharded(mode, Branches(), ddp=ddp), set_to_none=set_to_none), theirs
        )


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_mixed_dtypes_and_splits(mode):
    mixed_dtypes_and_splits(mode)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("mode", STEP_LATER)
def test_global_clip(mode):
    expected = timm_run(clip=2.0)
    assert_same_training(train(*sharded(mode, max_grad_norm=2.0)), expected)
    assert_same_training(train(*sharded(mode), clip=2.0), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_the_clip_is_of_the_whole_tensor(mode):
    ddp, optimizer = sharded(mode, Given(torch.zeros(2, 4)))
    ddp(torch.full((2, 4), 0.4)).backward()  # each row has norm 0.8
    optimizer.step()
    (state,) = optimizer.state.values()
    assert isinstance(state["exp_avg"], DTensor) and state["exp_avg"].to_local().shape == (1, 4)
    assert_near(state["exp_avg"].full_tensor().norm(), torch.tensor(0.1))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_other_kernels(mode):
    for select in dict(foreach=True), dict(foreach=False):
        ddp = dict(find_unused_parameters=True)
        ours = train(*sharded(mode, Net(unused=True), ddp=ddp, caution=True, **select))
        assert_same_training(ours, timm_run(Net(unused=True), caution=True))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_reduce_scatter(mode):
    Communicator.is_gloo = lambda *_: False  # NCCL's path, which gloo also has
    test_plain(mode)


@pytest.mark.slow
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_point_to_point(mode):
    p2p.SMALLEST_BYTES = 40  # so that the matrices travel like a real model's
    with mock.patch.object(p2p, "_exchange", wraps=p2p._exchange) as swaps:
        if dist.get_world_size() == 3:
            test_plain(mode)
            test_mixed_dtypes_and_splits(mode)
            test_subgroups(mode)
        else:
            if mode in STEP_LATER:
                test_global_clip(mode)
            test_unused_parameters(mode)
            test_edited_weights(mode)
            test_timing(mode, many_buckets=False)
    assert swaps.called


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_subgroups(mode):
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    group, options = groups[dist.get_rank() % 2], dict(lr=0.01 * (1 + dist.get_rank() % 2))
    ours = train(*sharded(mode, group=group, **options), group=group)
    assert_same_training(ours, timm_run(**options))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_timing(mode, many_buckets=True):
    """The engine runs during backward only when asked to, and the weights wait for step()."""
    applied, apply = [], Step._apply
    Step._apply = lambda step: (applied.append(step), apply(step))
    ddp, optimizer = sharded(mode)
    early = []
    ddp.module.conv.weight.register_hook(lambda grad: early.append(len(applied)))
    for step in range(3):
        applied.clear()
        before = [p.clone() for p in ddp.parameters()]
        loss_of(ddp, *batch(step), step).backward()
        assert bool(applied) == ("in backward" in mode)
        assert all(map(torch.equal, before, ddp.parameters()))
        optimizer.step()
        optimizer.zero_grad()
        assert not torch.equal(before[0], next(ddp.parameters()))
    many_buckets &= "whole" not in mode  # there each takes a second hop
    assert not many_buckets or (early[-1] > 0) == ("in backward" in mode)
    Step._apply = apply


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", STEP_LATER)
def test_reloaded_before_step(mode):
    """New state makes new tables, while the hook still holds the gradients under the old ones."""
    ddp, ours = sharded(mode)
    for step in range(9):
        loss_of(ddp, *batch(step), step).backward()
        ours.load_state_dict(ours.full_state_dict())
        ours.step()
        ours.zero_grad()
    assert_same_training(ours, timm_run())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_edited_weights(mode):
    (ddp, ours), alone = sharded(mode), Net()
    theirs = timm_optim().Mars(alone.parameters(), **OPTIONS)
    for step in range(3):
        train(ddp, ours, 1, step)
        train(alone, theirs, 1, step, whole=True)
        for model in ddp.module, alone:
            model.first.weight.data.clamp_(-0.1, 0.1)
    assert_same_training(ours, theirs)


def test_without_a_process_group_it_is_one_rank():
    model = Net()
    ours = train(model, ShardedMars(model.parameters(), **OPTIONS), whole=True)
    assert_same_training(ours, timm_run())
