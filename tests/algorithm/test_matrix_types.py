"""mars_type "muon", "normuon" and "shampoo"."""

import itertools

import pytest
import tensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    PlainMars,
    assert_near,
    assert_same_movement,
    assert_same_state,
    assert_same_training,
    params_of,
)

from dist_mars import Mars, ShardedMars, _FunctionalMars
from dist_mars.algorithm.precision import master_weight
from dist_mars.engine import batches

MATRICES = [(24, 40), (40, 24), (24, 40)]


def test_without_correction_it_is_torchs_muon(kernel):
    device, select = kernel
    plain = dict(gamma=0, clip_threshold=None, betas=(0.95, 0.99), weight_decay=0.1)
    ours = Mars(tensors.weights(MATRICES, device=device), 0.01, mars_type="muon", **plain, **select)
    theirs = torch.optim.Muon(
        tensors.weights(MATRICES), 0.01, nesterov=False, adjust_lr_fn="match_rms_adamw"
    )
    assert_same_movement(tensors.train(ours), tensors.train(theirs), tensors.weights(MATRICES))
    for p, q in zip(params_of(ours), params_of(theirs)):
        assert_same_state(ours.state[p], {"step": 9, "exp_avg": theirs.state[q]["momentum_buffer"]})


def test_it_can_be_torchs_muon_with_nesterov_momentum():
    steps = dict(ns_steps=4, ns_coefficients=(3.0, -3.2, 1.2), weight_decay=0.1)
    nesterov = dict(betas=(0.9, 0.99), gamma=0.1, clip_threshold=None, correct_first_step=True)
    ours = Mars(tensors.weights(MATRICES), 0.01, mars_type="muon", **nesterov, **steps)
    theirs = torch.optim.Muon(
        tensors.weights(MATRICES), 0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw", **steps
    )
    assert_same_movement(tensors.train(ours), tensors.train(theirs), tensors.weights(MATRICES))


def test_a_large_matrix_follows_the_plain_rule_too():
    """Its symmetric products are mirrored, and may run in the CPU's own bf16."""
    shapes, plain = [(700, 530)], dict(gamma=0, clip_threshold=None, weight_decay=0.1)
    ours = Mars(tensors.weights(shapes), 0.01, (0.95, 0.99), mars_type="muon", **plain)
    theirs = PlainMars(tensors.weights(shapes), **ours.defaults)
    assert_same_movement(tensors.train(ours, 2), tensors.train(theirs, 2), tensors.weights(shapes))


@pytest.mark.parametrize(
    "options",
    [
        dict(mars_type="shampoo", optimize_1d=True),
        dict(mars_type="muon", caution=True, maximize=True),
        dict(mars_type="normuon", cautious_decay=True, weight_decay=0.3, betas=(0.9, 0.8)),
        dict(mars_type="normuon", stacked=True, split_sizes=16, split_dim=1, ns_steps=3),
        dict(mars_type="shampoo", split_sizes=30),
    ],
)
def test_with_correction_it_is_the_plain_rule(kernel, options):
    device, select = kernel
    shapes = [*MATRICES[:2], (2, 3, 12, 24) if "stacked" in options else (16, 3, 3, 3), (7,)]
    options = dict(gamma=0.2, weight_decay=0.1) | options
    ours = tensors.train(Mars(tensors.weights(shapes, device=device), **options, **select), 5)
    theirs = tensors.train(PlainMars(tensors.weights(shapes, torch.float64), **options), 5)
    assert_same_movement(ours, theirs, tensors.weights(shapes))
    for p, q in zip(params_of(ours), params_of(theirs)):
        assert_same_state(ours.state[p], theirs.state[q])
        if rows := theirs.state[q].get("rows"):
            assert_near(ours.state[p]["row_sq"].flatten(), torch.cat([*rows.values()]), 0.03)


@pytest.mark.parametrize("mars_type", ["adamw", "lion", "adamax"])
def test_cautious_decay_is_the_plain_rule(kernel, mars_type):
    device, select = kernel
    options = dict(mars_type=mars_type, cautious_decay=True, weight_decay=1.0)
    ours = tensors.train(Mars(tensors.weights(device=device), **options, **select), 4)
    theirs = tensors.train(PlainMars(tensors.weights(dtype=torch.float64), **options), 4)
    assert_same_training(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_every_kernel_moves_every_type_as_the_reference_does(kernel, dtype):
    def run(device, select):
        first, second = tensors.weights([(130, 64), (6, 4, 3, 2)], dtype, device)
        params = [first, second.detach().to(memory_format=torch.channels_last)]
        options = dict(mars_type="normuon", weight_decay=1.0, cautious_decay=True)
        optimizer = tensors.train(Mars(params, **options, **select), 3)
        return [master_weight(p.detach(), optimizer.state[p].get("remainder")) for p in params]

    start = tensors.weights([(130, 64), (6, 4, 3, 2)])
    for p, q, origin in zip(run(*kernel), run("cpu", dict(foreach=False)), start):
        assert (p.cpu() - q).norm() <= 0.02 * (q - origin).norm()


@pytest.mark.parametrize("mars_type", ["muon", "normuon", "shampoo"])
@pytest.mark.parametrize("split_dim", [0, 1])
def test_parts_and_experts_move_as_tensors_of_their_own(mars_type, split_dim):
    def pieces(tensor):
        return [part for expert in tensor.detach() for part in expert.split([32, 8, 8], split_dim)]

    (fused,) = tensors.weights([(3, 48, 20) if split_dim == 0 else (3, 20, 48)])
    start, apart = fused.detach().clone(), [part.clone() for part in pieces(fused)]
    options = dict(mars_type=mars_type, clip_threshold=None, weight_decay=0.1)
    ours = Mars([fused], stacked=True, split_sizes=(32, 8, 8), split_dim=split_dim, **options)
    theirs = Mars(apart, **options)
    for step in range(3):
        (fused.grad,) = tensors.gradients([fused], step)
        for part, grad in zip(apart, pieces(fused.grad)):
            part.grad = grad.clone()
        ours.step()
        theirs.step()
    for p, q, origin in zip(pieces(fused), apart, pieces(start)):
        assert (p - q).norm() <= 3e-3 * (q - origin).norm()  # bf16's rounding, once


def test_a_skipped_step_leaves_row_sq_and_zeros_stay_zeros(kernel):
    device, select = kernel
    bad, good, still = params = tensors.weights([(4, 6)] * 3, device=device)
    optimizer = Mars(params, eps=0.0, mars_type="normuon", skip_nonfinite=True, **select)
    before = [p.detach().clone() for p in params]
    bad.grad, good.grad, still.grad = (torch.full_like(bad, x) for x in (torch.nan, 1.0, 0.0))
    good.grad[0] = 0
    optimizer.step()
    assert [torch.equal(p, q) for p, q in zip(params, before)] == [True, False, True]
    assert [bool(optimizer.state[p]["row_sq"].any()) for p in params] == [False, True, False]
    assert good.isfinite().all()


def test_sizes_that_do_not_fit_are_refused_with_the_shape():
    for cls in Mars, ShardedMars, _FunctionalMars:
        with pytest.raises(ValueError, match=r"add up to 20.*shape \(24, 40\)"):
            cls(tensors.weights([(7,), (24, 40)]), mars_type="muon", split_sizes=[10, 10])
    optimizer = tensors.train(Mars(tensors.weights([(24, 40)]), mars_type="muon"), 1)
    optimizer.param_groups[0]["split_sizes"] = (12, 13)
    with pytest.raises(ValueError, match=r"shape \(24, 40\)"):
        tensors.train(optimizer, 1)
    bad = dict(split_sizes=[0, 24], split_dim=2, ns_steps=2.5, ns_coefficients=(1, 2), stacked=3)
    for name, value in bad.items():
        with pytest.raises(ValueError, match=f"Invalid {name}"):
            Mars(tensors.weights(), **{name: value})


class Stepper(torch.nn.Module):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer = optimizer

    def forward(self, grads: list[torch.Tensor | None]):
        self.optimizer.step(grads)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("split_sizes", [5, (4, 8)])
def test_it_scripts(split_sizes):
    shapes = [(2, 12, 6), (5,)]
    options = dict(mars_type="normuon", stacked=True, split_sizes=split_sizes, ns_steps=4)
    options |= dict(cautious_decay=True, weight_decay=1.0)
    ours = _FunctionalMars(tensors.weights(shapes), **options)
    scripted = torch.jit.script(Stepper(ours))
    for step in range(3):
        scripted(tensors.gradients(params_of(ours), step))
    theirs = tensors.train(Mars(tensors.weights(shapes), **options), 3)
    assert_same_movement(ours, theirs, tensors.weights(shapes), 1e-4)


def test_autograd_runs_through_it():
    def loss(lr):
        params = [p.double().clone() for p in tensors.weights([(6, 4), (6, 4)])]
        optimizer = Mars(
            [torch.ones(1)], lr, mars_type="normuon", split_sizes=3, differentiable=True
        )
        optimizer.param_groups[0]["params"] = params
        for step in range(2):
            for p, grad in zip(params, tensors.gradients(params, step)):
                p.grad = grad * scale
            optimizer.step()
        return sum(p.square().sum() for p in params)

    lr, scale = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.01, 1.0))
    by_rate, by_scale = torch.autograd.grad(loss(lr), (lr, scale))
    assert by_rate.item() == pytest.approx((loss(0.0101) - loss(0.0099)).item() / 0.0002, rel=1e-3)
    assert by_scale.isfinite()


@pytest.mark.parametrize("mars_type", ["normuon", "shampoo"])
@pytest.mark.parametrize("split_dim", [None, 0, 1])
def test_a_transposed_weight_moves_as_its_transpose_would(mars_type, split_dim):
    def moved(transposed):
        flip = (lambda x: x.mT.contiguous()) if transposed else (lambda x: x)
        p = flip(torch.zeros(2, 24, 10))
        split = {} if split_dim is None else dict(split_sizes=6, split_dim=split_dim ^ transposed)
        optimizer = Mars([p], mars_type=mars_type, stacked=True, transposed=transposed, **split)
        torch.manual_seed(0)
        for _ in range(3):
            p.grad = flip(torch.randn(2, 24, 10) * torch.logspace(-1, 1, 24)[:, None])
            optimizer.step()
        return flip(p), optimizer.state[p].get("row_sq", p.norm())

    for ours, theirs in zip(moved(True), moved(False)):
        assert ours.shape == theirs.shape and (ours - theirs).norm() < 0.03 * theirs.norm()


@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 50)), min_size=1), st.integers(1, 9))
def test_turns_take_each_matrix_once_and_stay_small(piles, ranks):
    numbers = itertools.count()
    rows = [[next(numbers) for _ in range(count)] for count, _ in piles]
    size_of = {row: size for some, (_, size) in zip(rows, piles) for row in some}
    turns = list(batches._split(rows, [size for _, size in piles], 1, ranks))
    assert [row for turn in turns for some in turn for row in some] == list(size_of)
    for turn in turns:
        assert all(len({size_of[row] for row in some}) == 1 for some in turn)
        elements = sum(size_of[row] for some in turn for row in some)
        assert elements <= sum(size_of.values()) / batches.MOST_CHUNKS + ranks * 50
