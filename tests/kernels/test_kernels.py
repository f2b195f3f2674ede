"""One table of cases, run by every kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    PlainMars,
    assert_near,
    assert_same_state,
    assert_same_training,
    params_of,
    timm_optim,
)
from tensors import SHAPES, gradients, train, weights

from dist_mars import Mars
from dist_mars.algorithm.precision import master_weight

BASE = dict(lr=1e-2, weight_decay=0.1)
TIMM_CASES = {
    "adamw": {},
    "lion": dict(mars_type="lion"),
    "caution": dict(caution=True, gamma=0.2),
    "cautious lion": dict(mars_type="lion", caution=True, optimize_1d=True),
    "fallback": dict(lr_1d_factor=0.3, betas_1d=(0.7, 0.8), betas=(0.95, 0.99), eps=1e-3),
    "strong correction": dict(gamma=1.0, optimize_1d=True),
}
UNCORRECTED = dict(gamma=0.0, clip_threshold=None, optimize_1d=True)
TORCH_CASES = {
    "AdamW": ({}, {}),
    "AdamW amsgrad": (dict(amsgrad=True, betas=(0.9, 0.5)), {}),
    "Adam": (dict(maximize=True), dict(decoupled_weight_decay=False)),
    "Adamax": ({}, dict(decoupled_weight_decay=False, mars_type="adamax")),
}
EVERYTHING = dict(
    caution=True, amsgrad=True, maximize=True, decoupled_weight_decay=False, max_grad_norm=5.0,
    correct_first_step=True, clip_threshold=0.5, weight_decay_1d=0.3, betas=(0.9, 0.6),
)  # fmt: skip
TYPES = ["adamw", "lion", "adamax"]


def master(optimizer, param):
    return master_weight(param.detach(), optimizer.state[param].get("remainder"))


@pytest.mark.parametrize("case", TIMM_CASES)
def test_matches_timm(kernel, case):
    device, select = kernel
    options = BASE | TIMM_CASES[case]
    ours = train(Mars(weights(device=device), **options, **select))
    assert_same_training(ours, train(timm_optim().Mars(weights(), **options)))


@pytest.mark.parametrize("case", TORCH_CASES)
def test_without_correction_matches_torch(kernel, case):
    device, select = kernel
    shared, only_ours = TORCH_CASES[case]
    options = BASE | dict(betas=(0.9, 0.99)) | shared
    ours = train(Mars(weights(device=device), **options, **only_ours, **UNCORRECTED, **select))
    assert_same_training(ours, train(getattr(torch.optim, case.split()[0])(weights(), **options)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mars_type", TYPES)
def test_all_options_in_every_dtype(kernel, mars_type, dtype):
    device, select = kernel
    options = BASE | EVERYTHING | dict(mars_type=mars_type)
    shapes = SHAPES[:2]
    ours = train(Mars(weights(shapes, dtype, device), **options, **select))
    start = [p.detach().double().requires_grad_() for p in weights(shapes, dtype)]
    theirs = train(PlainMars(start, **options))
    tolerance = 1e-12 if dtype == torch.float64 else 2e-5
    for p, q in zip(params_of(ours), start):
        assert_near(master(ours, p), q, tolerance)
        assert_same_state(ours.state[p], theirs.state[q], tolerance)
        assert ours.state[p]["exp_avg"].dtype == torch.promote_types(dtype, torch.float32)


def test_odd_layouts(kernel):
    """Several chunks with a tail, an unaligned view, channels_last, a transpose, no elements."""
    device, select = kernel
    shapes = [(3, 21851), (2, 4099), (4, 3, 2, 5), (6, 4), (0, 3)]
    theirs = train(PlainMars(weights(shapes, torch.float64), **BASE, caution=True), 2)
    big, unaligned, conv, matrix, empty = (p.detach() for p in weights(shapes, device=device))
    flat = torch.full((unaligned.numel() + 2,), 7.0, device=device)
    unaligned = flat[1:-1].view(unaligned.shape).copy_(unaligned)
    conv = conv.contiguous(memory_format=torch.channels_last)
    params = [big, unaligned, conv, matrix.T.contiguous().T, empty]
    assert_same_training(train(Mars(params, **BASE, caution=True, **select), 2), theirs)
    assert flat[0] == flat[-1] == 7


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_too_small_for_the_dtype_add_up_across_a_reload(kernel, dtype):
    device, select = kernel
    p = torch.ones(2, 3, dtype=dtype, device=device)
    stored = None
    for _ in range(2):
        optimizer = Mars([p], lr=2e-4, mars_type="lion", **select)
        if stored:
            optimizer.load_state_dict(stored)
        p.grad = torch.full_like(p, 0.1)
        for _ in range(50):
            optimizer.step()
        stored = optimizer.state_dict()
    assert_near(master(optimizer, p), torch.full((2, 3), 0.98), 1e-5)
    assert (p == torch.tensor(0.98, dtype=dtype)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_overwritten_weights_stay_overwritten(kernel, dtype):
    device, select = kernel
    (p,) = params = weights([(9, 9)], dtype, device)
    optimizer = train(Mars(params, **select), 2)
    p.detach().zero_()
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, 1)
    assert (p == 0).all()


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_skip_nonfinite(kernel, poison, limit):
    device, select = kernel
    params = weights(SHAPES[:2], torch.bfloat16, device)
    options = dict(skip_nonfinite=True, max_grad_norm=limit, caution=True)
    optimizer = train(Mars(params, **options, **select), 1)
    before = optimizer.full_state_dict()["state"], [p.detach().clone() for p in params]
    params[0].grad[3, 1] = poison
    optimizer.step()
    after = optimizer.full_state_dict()["state"]
    for i in [0, 1] if limit else [0]:
        torch.testing.assert_close(
            (after[i], params[i]), (before[0][i], before[1][i]), rtol=0, atol=0
        )
    assert after[1]["step"] == (1 if limit else 2)
    assert optimizer.skipped_steps == 1


def test_a_huge_finite_gradient_is_clipped_not_skipped(kernel):
    device, select = kernel
    (p,) = weights([(2, 2)], device=device)
    optimizer = Mars([p], skip_nonfinite=True, **select)
    p.grad = torch.full_like(p, 1e30)
    optimizer.step()
    assert_near(optimizer.state[p]["exp_avg"], torch.full((2, 2), 0.05))


def test_the_clip_survives_a_large_correction_of_nearly_equal_gradients(kernel):
    """With k = 999, the norm is a small difference of large sums."""
    device, select = kernel
    options = dict(gamma=1.0, betas=(0.999, 0.99))
    ours = Mars(weights([(40, 9)], device=device), **options, **select)
    theirs = PlainMars(weights([(40, 9)], torch.float64), **options)
    for optimizer in ours, theirs:
        train(train(optimizer, 1, start=1), 1, start=1)
    assert_same_training(ours, theirs)


def test_gradients_are_copied_and_never_written(kernel):
    device, select = kernel
    params = weights(device=device)
    optimizer = train(Mars(params, maximize=True, max_grad_norm=0.1, **select), 1)
    for param, grad in zip(params, gradients(params, 0)):
        assert torch.equal(param.grad, grad)
    optimizer.zero_grad(set_to_none=False)
    assert optimizer.state[params[0]]["last_grad"].abs().sum() > 0


def test_a_none_gradient_changes_nothing(kernel):
    device, select = kernel
    ours, theirs = (
        Mars(weights(device=device), **BASE, **select),
        timm_optim().Mars(weights(), **BASE),
    )
    for optimizer in ours, theirs:
        params = params_of(optimizer)
        for step in range(4):
            for i, (param, grad) in enumerate(zip(params, gradients(params, step))):
                param.grad = None if i == 4 or (step + i) % 3 == 0 else grad
            optimizer.step()
    assert_same_training(ours, theirs)
    assert params_of(ours)[4] not in ours.state


def test_a_graph_from_before_the_step_is_refused(kernel):
    device, select = kernel
    params = weights(device=device)
    loss = params[0].square().sum()
    train(Mars(params, **select), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


SWITCHES = ["optimize_1d", "caution", "amsgrad", "maximize"]
SWITCHES += ["decoupled_weight_decay", "correct_first_step"]
MIXES = st.fixed_dictionaries(
    dict(
        mars_type=st.sampled_from(TYPES),
        betas=st.sampled_from([(0.9, 0.99), (0.0, 0.0), (0.5, 0.999)]),
        gamma=st.sampled_from([0.0, 0.025, 1.0]),
        clip_threshold=st.sampled_from([None, 0.2, 1.0]),
        max_grad_norm=st.sampled_from([None, 3.0]),
        weight_decay_1d=st.sampled_from([None, 0.0]),
        **dict.fromkeys(SWITCHES, st.booleans()),
    )
)


@settings(max_examples=15)
@given(
    options=MIXES, shapes=st.lists(st.lists(st.integers(1, 6), max_size=3), min_size=1, max_size=3)
)
def test_option_mixes(kernel, options, shapes):
    device, select = kernel
    ours = train(Mars(weights(shapes, torch.float64, device), **BASE, **options, **select), 3)
    theirs = train(PlainMars(weights(shapes, torch.float64), **BASE, **options), 3)
    assert_same_training(ours, theirs, 1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_infinite_weight_stays_as_under_adamw(kernel, dtype):
    device, select = kernel
    for mars_type, decay in ("adamw", 0.0), ("adamw", 0.1), ("muon", 0.0):
        weight = torch.ones(4, 16, dtype=dtype, device=device)
        weight.grad = torch.randn_like(weight)
        optimizer = Mars([weight], mars_type=mars_type, weight_decay=decay, **select)
        optimizer.step()  # leaves a remainder under the weight
        weight[0], weight[1] = -torch.inf, torch.inf
        optimizer.step()
        assert weight[0].isneginf().all() and weight[1].isposinf().all()
        assert weight[2:].isfinite().all()
