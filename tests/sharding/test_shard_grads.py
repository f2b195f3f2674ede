"""shard_grads: loops that read or change `.grad`, unchanged, against timm in one process."""

import contextlib

import pytest
import torch
from models import OPTIONS, Given, Net, batch, loss_of, sharded, timm_run, train
from oracles import assert_near, assert_same_training, timm_optim
from torch import nn
from torch.distributed.tensor import DTensor

from dist_mars.sharding.transports import p2p


def clipping(model, optimizer, whole):
    norms = []
    for step in range(6):
        loss_of(model, *batch(step, whole=whole), step).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 2.0).item())
        if step % 2:
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
        optimizer.step()
        (model if step % 3 else optimizer).zero_grad(set_to_none=step < 3)
    assert min(norms) < 2 < max(norms)
    return norms


def scaling(model, optimizer, whole):
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2), []
    for step in range(6):
        loss = loss_of(model, *batch(step, whole=whole), step)
        overflows = step == 3 and (whole or torch.distributed.get_rank() == 1)
        scaler.scale(loss * (float("inf") if overflows else 1)).backward()
        if step != 1:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales


def accumulating(model, optimizer, whole):
    """With and without no_sync, on top of a clipped gradient, and across a step."""
    for step in range(4):
        for i, synced in enumerate([step % 2, False, True, True]):
            with contextlib.nullcontext() if synced or whole else model.no_sync():
                (loss_of(model, *batch(4 * step + i, whole=whole), step) / 4).backward()
            if i == 2:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step != 1:
            optimizer.zero_grad()


def dropping(model, optimizer, whole):
    for step in range(6):
        loss = loss_of(model, *batch(step, whole=whole), step)
        (loss * (float("nan") if step % 2 == 0 else 1)).backward()
        if step % 2:
            optimizer.step()
        model.zero_grad(set_to_none=step != 2)
    model.zero_grad()
    optimizer.step()


def editing(model, optimizer, whole):
    """A forward pass, or autograd.grad, between backward and step() disturbs nothing."""
    net = getattr(model, "module", model)
    for step in range(4):
        loss_of(model, *batch(step, whole=whole), step).backward()
        with torch.no_grad():
            model(batch(step)[0])
        torch.autograd.grad(net.first.weight.square().sum(), net.first.weight)
        net.first.weight.grad = net.first.weight.grad * 3
        net.first.bias.grad = None
        net.last.weight.grad = torch.full_like(net.last.weight, 0.1)
        net.gain.grad.data.mul_(0.5)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("loop", [clipping, scaling, accumulating, dropping, editing])
def test_a_loop_gives_what_one_process_gives(loop):
    alone = Net(unused=True)
    theirs = timm_optim().Mars(alone.parameters(), **OPTIONS)
    expected = loop(alone, theirs, whole=True) or []
    for view, unused in (False, False), (True, False), (True, True), (False, True):
        p2p.SMALLEST_BYTES = 40 if unused else 1 << 17
        options = dict(gradient_as_bucket_view=view, find_unused_parameters=unused)
        model = Net(unused=True)
        model.unused.requires_grad_(unused)
        ddp, ours = sharded("both flags" if view else "shard grads", model, ddp=options)
        assert (loop(ddp, ours, whole=False) or []) == pytest.approx(expected, rel=1e-5)
        assert_same_training(ours, theirs)


@pytest.mark.ranks(2)
def test_mean_gradients():
    (ddp, _), alone = sharded("shard grads", Net().bfloat16()), Net().bfloat16()
    loss_of(ddp, *batch(0), 0).backward()
    loss_of(alone, *batch(0, whole=True), 0).backward()
    for p, q in zip(ddp.parameters(), alone.parameters()):
        if q.requires_grad:
            assert isinstance(p.grad, DTensor) and p.grad.dtype == torch.bfloat16
            assert_near(p.grad, q.grad, 2**-5)
    assert ddp.module.first.weight.grad.to_local().shape[0] == [4, 3][torch.distributed.get_rank()]


@pytest.mark.ranks(3)
def test_fp16_gradients_are_added_without_overflow():
    for p2p.SMALLEST_BYTES in 1 << 17, 40:
        ddp, _ = sharded("shard grads", Given(torch.zeros(9, 9, dtype=torch.float16)))
        ddp(torch.full((9, 9), 40000.0)).backward()
        assert (ddp.module.params[0].grad.full_tensor() == 40000).all()


@pytest.mark.ranks(2)
def test_gan():
    """The generator's backward passes through the critic, whose gradients are then thrown away."""

    def nets():
        torch.manual_seed(2)
        return nn.Sequential(nn.Linear(1, 18), nn.Unflatten(1, (2, 3, 3))), Net()

    def play(pairs, whole):
        (generator, g_optimizer), (critic, c_optimizer) = pairs
        for step in range(4):
            real, noise = batch(step, whole=whole)
            critic.zero_grad(set_to_none=step < 2)
            fake = generator(noise)
            (critic(real) - 1).square().mean().backward()
            critic(fake.detach()).square().mean().backward()
            c_optimizer.step()
            generator.zero_grad()
            (critic(fake) - 1).square().mean().backward()
            g_optimizer.step()
        return g_optimizer, c_optimizer

    expected = play([(net, timm_optim().Mars(net.parameters(), **OPTIONS)) for net in nets()], True)
    for view in False, True:
        pairs = [sharded("both flags", n, ddp=dict(gradient_as_bucket_view=view)) for n in nets()]
        for ours, theirs in zip(play(pairs, False), expected):
            assert_same_training(ours, theirs)


@pytest.mark.ranks(2)
def test_refusals():
    ddp, optimizer = sharded("shard grads")
    loss_of(ddp, *batch(0), 0).backward()
    with ddp.no_sync():
        loss_of(ddp, *batch(0), 0).backward()
    with pytest.raises(RuntimeError, match="did not pass through DDP's hook"):
        optimizer.step()
    optimizer.zero_grad()
    assert_same_training(train(ddp, optimizer), timm_run())

    with pytest.raises(ValueError, match=r"shard_grads.*step_in_backward"):
        type(optimizer)(ddp.parameters()).register_ddp(ddp, step_in_backward=True, shard_grads=True)
