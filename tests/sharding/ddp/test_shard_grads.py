"""Under the hook, loops that read or change `.grad`, unchanged, against timm in one process."""

import contextlib
import copy
import importlib.util
import io
import itertools
import math
import runpy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import HOOKS, OPTIONS, Given, Net, batch, loss_of, sharded
from oracles import assert_near, assert_same_training, timm_optim
from torch import nn

from dist_mars.comm import p2p
from dist_mars.comm.communicator import Communicator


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
        overflows = step == 3 and (whole or dist.get_rank() == 1)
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
        mode = "whole grads" if view != unused else "overlapped" if view else "hook"
        ddp, ours = sharded(mode, model, ddp=options)
        assert (loop(ddp, ours, whole=False) or []) == pytest.approx(expected, rel=1e-5)
        assert_same_training(ours, theirs)


def after_backward(mode="hook", dtype=torch.float32, poison=0.0):
    """The optimizer, and the gradients beside one process's. `poison` hits one element."""
    (ddp, optimizer), alone = sharded(mode, Net().to(dtype)), Net().to(dtype)
    added = torch.zeros(7, 20)
    added[-1, -1] = poison
    for net, model in (ddp.module, ddp), (alone, alone):
        net.first.weight.register_hook(lambda grad: grad + added.to(grad))
        loss_of(model, *batch(0, whole=net is alone), 0).backward()
    optimizer.model = ddp
    return optimizer, *([p for p in net.parameters() if p.requires_grad] for net in (ddp, alone))


def assert_plain_and_close(ours, theirs):
    assert type(ours) is torch.Tensor
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=1e-7, equal_nan=True)


FROM_THE_TABLE = [
    torch.norm,
    lambda g: g.data.norm(2),
    lambda g: torch.linalg.vector_norm(g.detach().double(), keepdim=True),
    lambda g: (g / -3).clone().norm(),
    lambda g: g.pow(2).sum(),
    lambda g: torch.isfinite(g).all(),
    lambda g: torch.any(~g.isfinite()),
    lambda g: torch.isnan(g).any(),
]
FROM_ALL_RANKS = [
    *(lambda g, order=order: g.norm(order) for order in (0, 1, 3, math.inf, -math.inf)),
    lambda g: g.clamp(-0.01, 0.01).norm(),
    lambda g: torch.isinf(g).any(),
    lambda g: (g < 0.01).all(),
    lambda g: torch.zeros_like(g),
]
REFUSED = [
    lambda g: g[:2],
    lambda g: g.view(-1),
    lambda g: g.abs().max(),
    lambda g: g.mean(),
    lambda g: g.sum(),
    lambda g: g.sum(dim=0),
    lambda g: g @ torch.ones(20),
    lambda g: torch.tensor(g.numpy()),
    lambda g: torch.tensor(g.tolist()),
    lambda g: torch.tensor(torch.equal(g, g * 1)),
    lambda g: torch.ones(7, 20).add_(g),
    lambda g: g + torch.ones(2, 7, 20),
    lambda g: torch.cat([g, g]),
    lambda g: torch.stack(torch._foreach_max([g])),
]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", HOOKS)
@pytest.mark.parametrize("poison", [0.0, math.inf, math.nan])
def test_reads_give_one_processs_values(mode, poison):
    p2p.SMALLEST_BYTES = 40 if "overlapped" in mode else 1 << 17
    _, ours, theirs = after_backward(mode, poison=poison)
    for p, q in zip(ours, theirs):
        for read in FROM_THE_TABLE * (dist.get_rank() == 0) + FROM_ALL_RANKS:
            assert_plain_and_close(read(p.grad), read(q.grad))
        assert (type(p.grad) is torch.Tensor) == (mode == "whole grads")
        if mode != "whole grads":
            assert_plain_and_close(p.grad.full_tensor(), q.grad)
    assert f"{ours[0].grad.item():.4f}" == f"{theirs[0].grad:.4f}"  # a scalar's is whole


@pytest.mark.ranks(3)
@pytest.mark.parametrize("order", [2, 1, math.inf])
@pytest.mark.parametrize("foreach", [None, False])
def test_after_a_clip_among_plain_gradients_one_rank_reads_norms_alone(order, foreach):
    _, *sides = after_backward()
    norms = []
    for params in sides:
        params.append(torch.zeros(3, requires_grad=True))
        params[-1].grad = torch.ones(3)
        if order == 2:
            nn.utils.clip_grad_value_(params, 0.05, foreach)
        norms.append(nn.utils.clip_grad_norm_(params, 0.1, order, foreach=foreach))
    assert_plain_and_close(*norms)
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        for p, q in zip(*sides):
            assert_plain_and_close(p.grad.norm(), q.grad.norm())


@pytest.mark.ranks(3)
def test_elementwise_changes():
    mask = torch.arange(140.0).view(7, 20) % 3
    _, *sides = after_backward()
    weights = [next(p for p in params if p.shape == (7, 20)) for params in sides]
    for change in [
        lambda p: p.grad.mul_(mask),
        lambda p: p.grad.data.add_(mask[0], alpha=0.01),
        lambda p: p.grad.addcmul_(p.grad, mask[:, :1]).div_(torch.tensor(-2.0)),
        lambda p: setattr(p.grad, "data", torch.where(mask > 1, p.grad.data, p.detach())),
        lambda p: p.grad.__setitem__(mask > 1, 0.5),
        lambda p: torch.clamp(p.grad * 3, max=0.1, out=p.grad),
        lambda p: torch._foreach_add_([p.grad], [copy.deepcopy(p.grad).nan_to_num_()]),
        lambda p: setattr(p, "grad", 2 * p.grad.double().sign().float()),
        lambda p: p.grad.copy_(mask),
        lambda p: p.grad.zero_(),
    ]:
        for weight in weights:
            change(weight)
        assert_plain_and_close(weights[0].grad.full_tensor(), weights[1].grad)
        assert_plain_and_close(*(weight.grad.norm() for weight in weights))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["hook", "in backward"])
def test_the_rest_is_refused_until_the_gradients_are_gathered(mode):
    optimizer, *sides = after_backward(mode)
    ours, theirs = (next(p for p in params if p.shape == (7, 20)) for params in sides)
    for read in *REFUSED, lambda g: torch.save(g, io.BytesIO()):
        with pytest.raises(RuntimeError, match=r"gather_grads\(\).*shard_grads=False"):
            read(ours.grad)
    optimizer.gather_grads()
    assert all(type(p.grad) is torch.Tensor for p in sides[0]) == (mode == "hook")
    for read in REFUSED:
        assert_plain_and_close(read(ours.grad).clone(), read(theirs.grad))
    if mode == "hook":
        ours.grad[:3], theirs.grad[:3] = 0, 0
    expected = timm_optim().Mars(sides[1], **OPTIONS)
    for each in optimizer, expected:
        each.step()
    assert_near(optimizer.state[ours]["exp_avg"], expected.state[theirs]["exp_avg"])


@pytest.mark.ranks(2)
def test_a_collective_read_on_one_rank_is_named_on_all():
    optimizer, ours, _ = after_backward()
    with pytest.raises(RuntimeError, match="only some ranks"):
        ours[1].grad.norm(1) if dist.get_rank() == 0 else optimizer.step()


@pytest.mark.ranks(2)
def test_a_gradient_that_is_kept_keeps_its_values():
    optimizer, ours, theirs = after_backward()
    kept = [p.grad.data for p in ours]
    optimizer.zero_grad()
    loss_of(optimizer.model, *batch(1), 1).backward()
    for grad, q in zip(kept, theirs):
        assert_plain_and_close(grad.full_tensor(), q.grad)


@pytest.mark.ranks(2)
def test_a_gradient_that_is_held_follows_accumulation():
    results = []
    for mode in "no hook", "hook":
        ddp, optimizer = sharded(mode, Given(torch.zeros(4, 6)))
        (param,), x = ddp.parameters(), torch.ones(4, 6) + dist.get_rank()
        ddp(x).backward()
        held, copied = param.grad, param.grad.clone()
        with ddp.no_sync():
            ddp(x).backward()
        held.mul_(0.5)
        ddp(x).backward()
        results.append([held.norm(), param.grad.norm()])
        with ddp.no_sync():
            ddp(x).backward()
        param.grad = copied
        optimizer.gather_grads()
        results[-1].append(param.grad)
    torch.testing.assert_close(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", HOOKS)
def test_after_training_the_model_can_be_cast_and_read_in_inference_mode(mode):
    optimizer, ours, theirs = after_backward(mode)
    assert_near(ours[1].grad.clone().mul_(2), 2 * theirs[1].grad)  # a copy may always change
    optimizer.step()
    with torch.inference_mode():
        assert_near(torch.linalg.norm(ours[1].grad.detach().float()), theirs[1].grad.norm())
    optimizer.model.double()
    for p, q in zip(ours, theirs):
        assert p.dtype == p.grad.dtype == torch.float64
        assert_near(p.grad, q.grad)


@pytest.mark.ranks(2)
def test_gradients_that_no_backward_has_averaged_are_refused():
    optimizer, ours, _ = after_backward()
    optimizer.step()
    for p in ours:
        p.grad = torch.full_like(p, dist.get_rank())
    with pytest.raises(RuntimeError, match="did not pass through DDP's hook"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_a_hook_on_accumulation_sees_what_it_sees_under_ddp():
    seen = {}
    for mode in "no hook", "hook":
        ddp, _ = sharded(mode, Given(torch.zeros(4, 6)))
        (param,), seen[mode] = ddp.parameters(), []
        param.register_post_accumulate_grad_hook(
            lambda p, own=seen[mode]: own.append(p.grad.clamp_(max=2.5).clone())
        )
        for _ in range(3):
            ddp(torch.ones(4, 6) + dist.get_rank()).backward()
        seen[mode].append(param.grad.norm())
    torch.testing.assert_close(seen["hook"], seen["no hook"])


@pytest.mark.ranks(2)
def test_a_model_is_compiled_while_it_has_gradients():
    optimizer, ours, theirs = after_backward()
    torch._dynamo.config.optimize_ddp = False  # it refuses our tiny buckets
    loss_of(torch.compile(optimizer.model, backend="eager"), *batch(0), 0).backward()
    for p, q in zip(ours, theirs):
        assert_near(p.grad, 2 * q.grad)


@pytest.mark.ranks(2)
def test_mean_gradients_have_the_weights_type():
    for p, q in zip(*after_backward(dtype=torch.bfloat16)[1:]):
        assert p.grad.dtype == p.grad.norm().dtype == torch.bfloat16
        assert_near(p.grad, q.grad, 2**-5)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("route", ["all to all", "point to point", "reduce-scatter"])
@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_fp16_gradients_are_added_without_overflow(route, reduce_dtype):
    p2p.SMALLEST_BYTES = 40 if route == "point to point" else 1 << 17
    Communicator.is_gloo = lambda *_: route != "reduce-scatter"
    ddp, _ = sharded(
        "hook", Given(torch.zeros(9, 9, dtype=torch.float16)), reduce_dtype=reduce_dtype
    )
    (param,) = ddp.parameters()
    for value, synced in (36864.0, True), (6144.0, False), (6144.0, True):
        with contextlib.nullcontext() if synced else ddp.no_sync():
            ddp(torch.full((9, 9), value)).backward()
    assert (param.grad.full_tensor() == 49152).all() and torch.isfinite(param.grad).all()
    for factor in 2, torch.tensor(2.0):
        assert not torch.isfinite(param.grad * factor).all()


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
        pairs = [sharded("overlapped", n, ddp=dict(gradient_as_bucket_view=view)) for n in nets()]
        for ours, theirs in zip(play(pairs, False), expected):
            assert_same_training(ours, theirs)


@pytest.mark.ranks(2, 3)
def test_norms_along_dimensions_and_timms_adaptive_clip():
    _, ours, theirs = after_backward("hook")
    for p, q in zip(ours, theirs):
        for order, dims in itertools.product([1, 2, math.inf], [0, -1, tuple(range(1, p.dim()))]):
            if p.dim() > 1:
                assert_plain_and_close(*(x.grad.norm(order, dims, order == 2) for x in (p, q)))
    timm = importlib.util.find_spec("timm") or pytest.skip("timm is not installed")
    agc = runpy.run_path(f"{timm.submodule_search_locations[0]}/utils/agc.py")
    for params in ours, theirs:
        agc["adaptive_clip_grad"](params)
    for p, q in zip(ours, theirs):
        assert_plain_and_close(p.grad.full_tensor(), q.grad)


@pytest.mark.ranks(2)
def test_one_rank_alone_sees_an_overflow_that_scaling_caused():
    for scale in torch.Tensor.mul_, lambda g, x: torch._foreach_mul_([g], torch.tensor(x)):
        grad = next(p for p in after_backward("hook")[1] if p.shape == (7, 20)).grad
        for factor, is_finite in (1e30, True), (1e30, False), (1e-30, False):
            scale(grad, factor)
            assert dist.get_rank() or torch.isfinite(grad).all() == is_finite
