"""Whatever a loop does, two ranks match one process, or refuse with the weights unharmed."""

import contextlib
import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from models import HOOKS, OPTIONS, Net, batch, loss_of
from oracles import assert_same_training, params_of, timm_optim, whole
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dist_mars import ShardedMars
from dist_mars.comm import p2p

CHANGES = [
    lambda params: nn.utils.clip_grad_norm_(params, 0.5),
    lambda params: nn.utils.clip_grad_norm_(params, 0.1, float("inf")),
    lambda params: nn.utils.clip_grad_value_(params, 0.05),
    lambda params: [p.grad.div_(p.grad.norm(dim=-1, keepdim=True) + 1) for p in params if p.dim()],
    lambda params: [p.grad.data.add_(p.data, alpha=0.1) for p in params],
    lambda params: [setattr(p.grad, "data", p.grad.data / 2) for p in params],
]
READS = [
    lambda params: [p.grad.norm() for p in params],
    lambda params: nn.utils.get_total_norm([p.grad for p in params], 1),
    lambda params: [torch.isfinite(p.grad).all() for p in params],
    lambda params: [whole(p.grad) for p in params],
]


class Loop(RuleBasedStateMachine):
    """Both ranks draw the same sequence. `odd` says that a refusal is now in order."""

    matched = 0

    def __init__(self, mode):
        super().__init__()
        self.hook = HOOKS.get(mode)
        self.in_backward = "in backward" in mode

    @initialize(view=st.booleans(), smallest=st.sampled_from([40, 1 << 17]))
    def start(self, view, smallest):
        self.view, p2p.SMALLEST_BYTES = view, smallest
        # In fp32, some sequence would make a bias's gradient cancel, and leave only its rounding.
        self.nets = Net().double(), Net().double()
        for net in self.nets:
            net.last.requires_grad_(False)
        self.batches, self.saved = 0, None
        self.odd = self.local = self.pending = self.has_grads = self.dropped = False
        self.ddp = self.wrap()
        self.build()

    def wrap(self):
        return DistributedDataParallel(
            self.nets[0], bucket_cap_mb=2e-4, gradient_as_bucket_view=self.view
        )

    def build(self):
        self.ours, self.theirs = (
            cls([p for p in net.parameters() if p.requires_grad], **OPTIONS)
            for cls, net in zip((ShardedMars, timm_optim().Mars), self.nets)
        )
        self.register()

    def register(self):
        if self.hook is not None:
            self.ours.register_ddp(self.ddp, **self.hook)

    def rewrap(self):
        self.ddp = self.wrap()
        self.register()
        self.odd |= self.has_grads and self.hook is not None

    def recover(self):
        """As from a checkpoint: stepping in backward has moved the moments."""
        if self.in_backward:
            self.ours.load_state_dict(copy.deepcopy(self.theirs.state_dict()))
        self.pending = False
        self.zero_grad(True, True)

    @rule(synced=st.sampled_from([True, True, False]))
    def backward(self, synced):
        step = self.batches = self.batches + 1
        with contextlib.nullcontext() if synced else self.ddp.no_sync():
            loss_of(self.ddp, *batch(step), step).backward()
        loss_of(self.nets[1], *batch(step, whole=True), step).backward()
        self.odd |= self.in_backward and self.pending
        self.local, self.has_grads = not synced or (self.in_backward and self.pending), True
        self.pending |= synced

    # DDP itself has only this rank's gradient after no_sync, with or without us.
    @precondition(lambda self: not self.local and self.has_grads)
    @rule(change=st.sampled_from(CHANGES))
    def change(self, change):
        if self.half_stepped() and not self.dropped:
            with pytest.raises(RuntimeError, match="step_in_backward"):
                change(self.with_grads()[0])
        else:
            for params in self.with_grads():
                change(params)

    @precondition(lambda self: not self.local and self.has_grads)
    @rule(read=st.sampled_from(READS), gather=st.booleans())
    def read(self, read, gather):
        if gather:
            self.ours.gather_grads()
        torch.testing.assert_close(*map(read, self.with_grads()), rtol=1e-4, atol=1e-5)

    def with_grads(self):
        return [[p for p in net.parameters() if p.grad is not None] for net in self.nets]

    @rule(on_model=st.booleans(), set_to_none=st.booleans())
    def zero_grad(self, on_model, set_to_none):
        on_model &= set_to_none or not self.half_stepped()  # which would raise
        (self.ddp if on_model else self.ours).zero_grad(set_to_none)
        self.theirs.zero_grad(set_to_none)
        self.has_grads &= not set_to_none
        self.odd = self.half_stepped() or (self.has_grads and self.hook is not None)
        self.dropped = self.half_stepped()
        self.local = False

    @precondition(lambda self: self.hook is not None or not self.local)
    @rule()
    def step(self):
        before = [p.detach().clone() for p in self.nets[0].parameters()]
        try:
            self.ours.step()
        except RuntimeError:
            assert self.odd or self.local or (self.has_grads and not self.pending)
            assert all(map(torch.equal, before, self.nets[0].parameters()))
            self.recover()
        else:
            self.theirs.step()
            Loop.matched += self.has_grads
        self.pending = self.dropped = False

    @rule()
    def iteration(self):
        self.backward(True)
        self.step()
        self.zero_grad(False, True)

    def half_stepped(self):
        return self.in_backward and self.pending

    @rule()
    def save(self):
        if self.half_stepped():
            with pytest.raises(RuntimeError, match="between backward and step"):
                self.ours.state_dict()
        else:
            assert_same_training(self.ours, self.theirs)
            states = self.ours.state_dict(), self.theirs.state_dict()
            self.saved = copy.deepcopy((states, self.nets[1].state_dict()))

    @precondition(lambda self: self.saved)
    @rule()
    def load(self):
        states, weights = copy.deepcopy(self.saved)
        for net, optimizer, state in zip(self.nets, (self.ours, self.theirs), states):
            net.load_state_dict(weights)
            optimizer.load_state_dict(state)
        self.pending &= not self.in_backward
        self.dropped = False

    @precondition(lambda self: not self.half_stepped())
    @rule(then_step=st.booleans())
    def failing_backward(self, then_step):
        def fail(grad):
            raise torch.OutOfMemoryError

        with self.nets[0].conv.weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
            loss_of(self.ddp, *batch(0), 0).backward()
        self.recover()
        self.odd = True
        if then_step:
            self.step()
        self.rewrap()

    @precondition(lambda self: not self.half_stepped())
    @rule()
    def freeze_or_thaw(self):
        self.zero_grad(True, True)
        for net in self.nets:
            net.first.requires_grad_(not net.first.weight.requires_grad)
        if self.nets[0].first.weight not in set(params_of(self.ours)):
            self.ddp = self.wrap()
            self.new_optimizer()
        else:
            self.rewrap()

    @precondition(lambda self: not self.half_stepped() and not self.nets[0].last.bias.requires_grad)
    @rule()
    def new_group(self):
        for net, optimizer in zip(self.nets, (self.ours, self.theirs)):
            group = {"params": list(net.last.requires_grad_().parameters()), "lr": 0.02}
            optimizer.add_param_group(group)
        self.saved = None
        self.rewrap()

    @precondition(lambda self: not self.half_stepped())
    @rule()
    def new_optimizer(self):
        self.saved = None
        self.build()
        self.odd |= self.has_grads and self.hook is not None

    @precondition(lambda self: not self.half_stepped())
    @rule(kind=st.sampled_from(["lr", "zero_grad", "save", "load"]))
    def one_rank_goes_astray(self, kind):
        self.zero_grad(True, True)
        if kind == "load":
            self.iteration()
            stored = copy.deepcopy(self.ours.shard_state_dict())
            self.iteration()
        elif kind != "save":
            self.backward(True)
        before, group = copy.deepcopy(params_of(self.ours)), self.ours.param_groups[0]
        if dist.get_rank() == 1 and kind == "lr":
            group["lr"] *= 2
        elif dist.get_rank() == 1 and kind == "zero_grad":
            self.ours.zero_grad()
        elif dist.get_rank() == 1 and kind == "load":
            self.ours.load_state_dict(stored)
        elif dist.get_rank() == 1:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.save(copy.deepcopy(self.ours.state_dict()), io.BytesIO())
        with pytest.raises(RuntimeError):
            self.ours.step()
        assert all(map(torch.equal, before, params_of(self.ours)))
        group["lr"] = self.theirs.param_groups[0]["lr"]
        self.ours.load_state_dict(copy.deepcopy(self.theirs.state_dict()))
        self.recover()

    @precondition(lambda self: not self.half_stepped())
    @rule()
    def lone_backward_and_new_optimizer(self):
        self.zero_grad(True, True)
        self.iteration()
        if dist.get_rank() == 0:
            loss_of(self.nets[0], *batch(0), 0).backward()
        self.zero_grad(True, True)
        self.new_optimizer()

    @precondition(lambda self: not self.has_grads)
    @rule()
    def copy_ddp(self):
        assert all(map(torch.equal, copy.deepcopy(self.ddp).parameters(), self.ddp.parameters()))

    def teardown(self):
        if hasattr(self, "ours"):  # whatever came before, training can go on
            self.recover() if self.half_stepped() else self.zero_grad(True, True)
            self.odd = False
            self.iteration()
            assert_same_training(self.ours, self.theirs)


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=200)
@pytest.mark.parametrize("mode", ["no hook", *HOOKS])
def test_any_sequence(mode):
    options = dict(derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    quick = settings(
        max_examples=16, stateful_step_count=20, suppress_health_check=list(HealthCheck), **options
    )
    run_state_machine_as_test(lambda: Loop(mode), settings=quick)
    assert Loop.matched > 16
