"""A learning rate that is a tensor, which schedulers change in place."""

import torch

from dist_mars import Mars


def two_groups(lr):
    return Mars([{"params": [torch.nn.Parameter(torch.ones(2))]} for _ in range(2)], lr=lr)


def test_groups_that_share_one_get_their_own_stored_rates():
    source, optimizer = two_groups(0.5), two_groups(lr := torch.tensor(1.0))
    optimizer.load_state_dict(source.state_dict())
    assert lr == 0.5 and all(group["lr"] is lr for group in optimizer.param_groups)
    source.param_groups[1]["lr"] = 0.25
    with torch.inference_mode():
        optimizer.load_state_dict(source.state_dict())
    assert [group["lr"].mul_(2) for group in optimizer.param_groups] == [1, 0.5]
    assert optimizer.param_groups[0]["lr"] is lr


def test_a_full_state_dict_keeps_the_rate_that_it_was_taken_at():
    optimizer = two_groups(lr := torch.tensor(0.5))
    stored = optimizer.full_state_dict()
    lr.fill_(0.25)
    optimizer.load_state_dict(stored)
    assert lr == 0.5
