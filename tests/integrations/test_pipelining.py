"""The recipe under torch.distributed.pipelining, where each rank holds one stage."""

import pytest
import torch
import torch.distributed as dist
from models import LOSS_SCALES, OPTIONS
from oracles import assert_near, assert_same_state
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from dist_mars import Mars


def layers():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 7), nn.Sequential(nn.Tanh(), nn.Linear(7, 3)))


def loss_of(output, scale):
    return (output.square() * scale).mean()


def batch(step):
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
    return x, torch.full((4, 1), LOSS_SCALES[step])


def pipelined():
    """This rank's layer, and a function that runs one step's forward and backward."""
    rank = dist.get_rank()
    layer = layers()[rank]
    schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, torch.device("cpu")), 2, loss_of)

    def run(step):
        x, scale = batch(step)
        schedule.step(target=scale) if rank else schedule.step(x)

    return layer, run


@pytest.mark.ranks(2)
def test_the_recipes_clip_is_refused_on_a_stage_unless_it_was_asked_for():
    layer, run = pipelined()
    optimizer, before = (
        Mars.for_model(layer, lr=0.01),
        nn.utils.parameters_to_vector(layer.parameters()),
    )
    run(0)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"one stage of a pipeline.*max_grad_norm=None"):
            optimizer.step()
    assert nn.utils.parameters_to_vector(layer.parameters()).equal(before)
    (optimizer := Mars.for_model(layer, lr=0.01, max_grad_norm=1.0)).step()
    assert_near(optimizer.grad_norm, nn.utils.get_total_norm([p.grad for p in layer.parameters()]))

    Mars.for_model(layer, lr=0.01, overrides={"*": {"max_grad_norm": 2.0}}).step()
    resumed = Mars.for_model(layer, lr=0.01, max_grad_norm=None)
    resumed.load_state_dict(optimizer.state_dict())  # which brings the clip back
    with pytest.raises(ValueError, match="one stage of a pipeline"):
        resumed.step()

    other = layers()  # in the same job, but in a pipeline that only evaluates it
    stage = PipelineStage(other[dist.get_rank()], dist.get_rank(), 2, torch.device("cpu"))
    ScheduleGPipe(stage, 2).step(*batch(0)[: 1 - dist.get_rank()])
    loss_of(other(batch(0)[0]), 1.0).backward()
    Mars.for_model(other, lr=0.01).step()


@pytest.mark.ranks(2)
def test_a_clip_over_all_stages_gives_the_result_of_one_process():
    (layer, run), alone = pipelined(), layers()
    ours = Mars(layer.parameters(), **OPTIONS)
    theirs = Mars(alone.parameters(), **OPTIONS, max_grad_norm=1.0)
    for step in range(4):
        run(step)
        squared = nn.utils.get_total_norm([p.grad for p in layer.parameters()]) ** 2
        dist.all_reduce(squared)
        nn.utils.clip_grads_with_norm_(layer.parameters(), 1.0, squared.sqrt())
        x, scale = batch(step)
        loss_of(alone(x), scale).backward()
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
    for p, q in zip(layer.parameters(), alone[dist.get_rank()].parameters(), strict=True):
        assert_near(p, q)
        assert_same_state(ours.state[p], theirs.state[q])
