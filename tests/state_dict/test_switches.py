"""A run goes on without a jolt: from another optimizer's state, or after a change of options."""

import copy

import pytest
import tensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import PlainMars, assert_same_movement, assert_same_training, params_of
from state_dict.test_checkpoints import through_a_file
from torch.optim.lr_scheduler import OneCycleLR

from dist_mars import Mars, ShardedMars, _FunctionalMars

MATRICES = [(12, 5), (4, 9)]


def taking_over(theirs, **options):
    ours = Mars(copy.deepcopy(params_of(theirs)), **options)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    return ours


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, dict(amsgrad=True)),
        (torch.optim.Adamax, dict(maximize=True)),
    ],
)
def test_at_gamma_0_a_run_goes_on_as_it_would_have_while_its_betas_cycle(cls, options):
    def cycle(optimizer, schedule, steps):
        for step in steps:
            tensors.train(optimizer, 1, step)
            schedule.step()
        return optimizer

    theirs = cls(tensors.weights(), weight_decay=0.1, **options)
    first = OneCycleLR(theirs, 0.01, total_steps=12)
    ours = Mars(copy.deepcopy(params_of(cycle(theirs, first, range(3)))), gamma=0)
    second = OneCycleLR(ours, 0.01, total_steps=12)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    second.load_state_dict(first.state_dict())
    assert_same_training(cycle(ours, second, range(3, 11)), cycle(theirs, first, range(3, 11)))


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_so_does_a_run_of_torchs_muon(nesterov, adjust):
    options = dict(momentum=0.8, nesterov=nesterov, adjust_lr_fn=adjust, ns_steps=3)
    theirs = tensors.train(torch.optim.Muon(tensors.weights(MATRICES), 0.02, **options), 4)
    ours, start = taking_over(theirs, gamma=0), [p.detach().clone() for p in params_of(theirs)]
    assert_same_movement(tensors.train(ours, 4, 4), tensors.train(theirs, 4, 4), start)
    for p, q in zip(params_of(ours), params_of(theirs)):
        buffer = theirs.state[q]["momentum_buffer"]
        expected = q.grad.lerp(buffer, 0.8) if nesterov else buffer
        torch.testing.assert_close(ours.state[p]["exp_avg"], expected)


def test_state_that_only_looks_like_torchs_is_refused():
    for edit in (
        lambda stored: (
            stored["param_groups"][0].pop("amsgrad")
            or stored["param_groups"][0].pop("decoupled_weight_decay")
        ),
        lambda stored: stored["state"][0].pop("exp_avg_sq"),
    ):
        stored = tensors.train(torch.optim.AdamW(tensors.weights()), 2).state_dict()
        edit(stored)
        with pytest.raises(ValueError, match="it lacks"):
            Mars(tensors.weights()).load_state_dict(stored)


def last_move(optimizer, steps):
    (weight,) = params_of(optimizer)
    for _ in range(steps):
        weight.grad, before = 0.4 * torch.randn(64, 64), weight.detach().clone()
        optimizer.step()
    return (weight.detach() - before).norm().item()


def test_with_default_arguments_the_steps_keep_adamws_size():
    adamw = torch.optim.AdamW(tensors.weights([(64, 64)]), 1e-3, weight_decay=0.0)
    size = last_move(adamw, 300)
    assert last_move(taking_over(adamw), 50) == pytest.approx(size, rel=0.15)
    with pytest.warns(UserWarning, match=r"clip_threshold=0\.5.*now None"):
        taking_over(adamw, clip_threshold=0.5)


def switched_from_adamw(cls, device="cpu", **options):
    adamw = tensors.train(torch.optim.AdamW(tensors.weights(), 0.01), 4)
    ours, theirs = (
        make(
            [
                p.detach().to(where, torch.float64 if make is PlainMars else p.dtype, copy=True)
                for p in params_of(adamw)
            ],
            gamma=1.0,
            **more,
        )
        for make, where, more in (
            (cls, device, options),
            (PlainMars, "cpu", dict(clip_threshold=None)),
        )
    )
    ours.load_state_dict(adamw.state_dict())
    ours.load_state_dict(through_a_file(ours.full_state_dict()))  # saved before its first step
    theirs.param_groups[0].update(lr=0.01, betas=(0.9, 0.999), weight_decay=0.01)
    params = params_of(theirs)
    for p, q, grad in zip(params, params_of(adamw), tensors.gradients(params, 4)):
        theirs.state[p] = adamw.state[q] | {"step": 4, "last_grad": grad}  # nothing to correct
    assert_same_training(tensors.train(ours, 3, 4), tensors.train(theirs, 3, 4))


def test_the_first_step_after_adamw_is_uncorrected(kernel):
    device, select = kernel
    switched_from_adamw(Mars, device, **select)


@pytest.mark.ranks(3)
def test_also_when_sharded():
    switched_from_adamw(ShardedMars)


SETTINGS = st.fixed_dictionaries(
    dict(
        mars_type=st.sampled_from(["adamw", "lion", "adamax", "shampoo", "muon", "normuon"]),
        optimize_1d=st.booleans(),
        amsgrad=st.booleans(),
        gamma=st.sampled_from([0.0, 0.025]),
        clip_threshold=st.sampled_from([None, 1.0]),
        state_dtype=st.sampled_from([None, torch.bfloat16, torch.int8]),
    )
)


def rare_rows(params, step):
    """As in an embedding, most rows have no gradient in a step."""
    grads = tensors.gradients(params, step)
    for grad in grads:
        grad[torch.arange(len(grad)) % 4 != step % 4] = 0
    return grads


@settings(max_examples=150)
@given(SETTINGS | st.sampled_from([torch.optim.AdamW, torch.optim.Adamax]), SETTINGS)
def test_no_switch_moves_a_weight_by_more_than_a_few_rates(before, after):
    params = tensors.weights([(64, 64), (12,)])
    optimizer = Mars(params, 0.01, **before) if isinstance(before, dict) else before(params, 0.01)
    tensors.train(optimizer, 12, gradients=rare_rows)
    if isinstance(before, dict):
        optimizer.param_groups[0].update(after)
    else:
        optimizer = taking_over(optimizer, **after)
    for step in range(12, 16):
        start = [p.detach().clone() for p in params_of(optimizer)]
        tensors.train(optimizer, 1, step, rare_rows)
        assert all((p - q).abs().max() < 4 * 0.01 for p, q in zip(params_of(optimizer), start))


def test_a_tensor_that_needs_a_new_divisor_starts_afresh():
    ours = tensors.train(Mars(tensors.weights(MATRICES), mars_type="lion"), 5)
    fresh = PlainMars([p.detach().double() for p in params_of(ours)])
    ours.param_groups[0]["mars_type"] = "adamw"
    assert_same_training(tensors.train(ours, 3, 5), tensors.train(fresh, 3, 5))


def test_cautious_l2_decay_is_refused_but_still_loads():
    pair = dict(cautious_decay=True, decoupled_weight_decay=False)
    for cls in Mars, ShardedMars, _FunctionalMars:
        with pytest.raises(ValueError, match=r"cautious_decay.*decoupled_weight_decay"):
            cls(tensors.weights(), **pair)
    optimizer = Mars(tensors.weights(), mars_type="lion", amsgrad=True, ns_steps=2)
    optimizer.param_groups[0].update(pair)
    assert tensors.train(taking_over(optimizer), 1).param_groups[0].items() >= pair.items()
