"""step() reuses the sums that backward measured, unless something has changed them."""

from unittest import mock

import pytest
import torch
from models import OPTIONS, Net, batch, loss_of, sharded
from oracles import assert_same_training

from dist_mars import Mars
from dist_mars.kernels.dispatch import Dispatch

# What a loop does between backward and step(), and how often the gradient is then measured.
EDITS = {
    "nothing": (lambda net, opt: None, 1),
    "a norm": (lambda net, opt: net.first.weight.grad.norm(), 1),
    "a gradient dropped": (lambda net, opt: setattr(net.first.weight, "grad", None), 1),
    "a clip": (lambda net, opt: torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1), 2),
    "a write to .data": (lambda net, opt: net.first.weight.grad.data.mul_(9), 2),
    "a write to a view": (lambda net, opt: net.gain.grad.view(1).add_(9), 2),
    "a new gradient": (lambda net, opt: setattr(net.gain, "grad", torch.tensor(9.0)), 2),
    "last_grad": (lambda net, opt: opt.state[net.first.weight]["last_grad"].mul_(9), 2),
}


@pytest.mark.ranks(2)
def test_the_gradient_is_measured_again_only_after_a_write():
    for name, (edit, expected) in EDITS.items():
        (ddp, ours), alone = sharded("hook", max_grad_norm=1.0), Net()
        theirs = Mars(alone.parameters(), **OPTIONS, max_grad_norm=1.0)
        for model, net, optimizer in (alone, alone, theirs), (ddp, ddp.module, ours):
            for step in range(3):
                with mock.patch.object(
                    Dispatch, "measure", autospec=True, side_effect=Dispatch.measure
                ) as measure:
                    loss_of(model, *batch(step, whole=model is alone), step).backward()
                    if step:
                        edit(net, optimizer)
                    optimizer.step()
                optimizer.zero_grad()
        assert measure.call_count == expected, name
        assert_same_training(ours, theirs)
        torch.testing.assert_close(ours.grad_norm, theirs.grad_norm)
