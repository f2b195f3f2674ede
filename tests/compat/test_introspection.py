"""Looking at the call stack leaves the user's loop as it was."""

import weakref

import torch

from dist_mars import Mars


def test_the_first_step_keeps_none_of_the_loops_tensors_alive():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer = Mars([weight], max_grad_norm=1.0)
    logits = weight * 2
    logits.sum().backward()
    optimizer.step()
    alive, logits = weakref.ref(logits), None
    assert alive() is None
