"""What our results are compared with: timm, and the rule written out in fp64."""

import importlib.metadata
import math
import types

import pytest
import torch
from packaging.version import Version
from torch.distributed.tensor import DTensor

from dist_mars.bench import rivals
from dist_mars.mesh import shard

TOLERANCE = 2e-5
MOMENTS = ("exp_avg", "exp_avg_sq", "exp_inf", "max_exp_avg_sq", "last_grad")


def timm_optim():
    found = rivals.timm_optim() or pytest.skip("timm is not installed")
    if Version(importlib.metadata.version("timm")) < Version("1.0.32"):
        pytest.skip("timm before 1.0.32 follows another rule")
    return found


def whole(tensor):
    if isinstance(tensor, DTensor) and tensor.is_cuda:  # full_tensor() crashes under gloo
        tensor = shard.full_tensor(tensor)
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def assert_near(actual, expected, tolerance=TOLERANCE, what=""):
    """The largest error, relative to the largest expected value."""
    actual, expected = whole(actual), whole(expected)
    assert actual.shape == expected.shape, what
    if actual.numel():
        wide = torch.complex128 if actual.is_complex() else torch.float64
        error = (actual.to(wide) - expected.to(wide)).abs().max()
        assert error <= tolerance * expected.abs().max().double(), f"{what}: off by {error}"


def params_of(optimizer):
    groups = getattr(optimizer, "param_groups", None) or [optimizer.param_group]
    return [param for group in groups for param in group["params"]]


def assert_same_training(ours, theirs, tolerance=TOLERANCE):
    """Weights, counters and every moment that we keep."""
    pairs = list(zip(params_of(ours), params_of(theirs), strict=True))
    for i, (p, q) in enumerate(pairs):
        assert_near(p, q, tolerance, f"weight {i}")
        assert_same_state(ours.state.get(p, {}), theirs.state.get(q, {}), tolerance, f"of {i}")


def assert_same_movement(ours, theirs, start, tolerance=0.02):
    """Newton-Schulz runs in bf16, so the weights agree to 2% of how far they moved."""
    for p, q, origin in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert (whole(p) - whole(q)).norm() <= tolerance * (whole(q) - origin).norm()


def assert_same_state(ours, theirs, tolerance=TOLERANCE, what=""):
    assert int(ours.get("step", 0)) == int(theirs.get("step", 0)), f"step {what}"
    assert "exp_avg" in ours or not theirs.get("step", 0)
    for name in MOMENTS:
        if name in ours and name in theirs:
            assert_near(ours[name], theirs[name], tolerance, f"{name} {what}")


def newton_schulz(m, steps, coefficients):
    a, b, c = coefficients
    x = m / m.norm().clamp(min=1e-30)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def matrix_direction(m, state, o):
    matrices = m.flatten(1)[None] if not o.stacked else m.reshape(-1, *m.shape[-2:])
    done, row_sq = [], state.setdefault("rows", {})
    for i, matrix in enumerate(matrices):
        parts = list(matrix.split(o.split_sizes or matrix.size(o.split_dim), o.split_dim))
        for j, part in enumerate(parts):
            u, (rows, cols) = newton_schulz(part, o.ns_steps, o.ns_coefficients), part.shape
            if o.mars_type == "normuon":
                beta2 = o.betas[1]
                r = row_sq[i, j] = beta2 * row_sq.get((i, j), 0) + (1 - beta2) * (u * u).mean(1)
                q = u / (r.sqrt() + o.eps)[:, None]
                u = q * u.norm() / q.norm()
            shampoo = o.mars_type == "shampoo"
            parts[j] = u * (max(1, rows / cols) ** 0.5 if shampoo else 0.2 * max(rows, cols) ** 0.5)
        done.append(torch.cat(parts, o.split_dim))
    return torch.stack(done).view(m.shape)


class PlainMars(torch.optim.Optimizer):
    """docs/optimizer.md line by line, sharing no code with the package. Give it fp64 weights."""

    def __init__(self, params, **options):
        defaults = dict(
            lr=3e-3, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.0, gamma=0.025, mars_type="adamw",
            optimize_1d=False, lr_1d_factor=1.0, betas_1d=None, caution=False, weight_decay_1d=None,
            clip_threshold=1.0, correct_first_step=False, amsgrad=False, maximize=False,
            decoupled_weight_decay=True, max_grad_norm=None, stacked=False, split_sizes=None,
            split_dim=0, ns_steps=5, ns_coefficients=(3.4445, -4.7750, 2.0315),
            cautious_decay=False,
        )  # fmt: skip
        super().__init__(params, defaults | options)

    @torch.no_grad()
    def step(self):
        grads = [p.grad for p in params_of(self) if p.grad is not None]
        norm = math.sqrt(sum(g.square().sum() for g in grads))
        for group in self.param_groups:
            o = types.SimpleNamespace(**group)
            scale = 1 if o.max_grad_norm is None else min(1, o.max_grad_norm / (norm + 1e-6))
            for p in o.params:
                if p.grad is not None:
                    self._step(p, p.grad * scale * (-1 if o.maximize else 1), self.state[p], o)

    def _step(self, p, g, state, o):
        t = state["step"] = state.get("step", 0) + 1
        (beta1, beta2), lr, decay, kind, c = o.betas, o.lr, o.weight_decay, o.mars_type, g
        if p.dim() < 2 and not o.optimize_1d:
            (beta1, beta2), lr, kind = o.betas_1d or o.betas, lr * o.lr_1d_factor, "adamw"
            decay = decay if o.weight_decay_1d is None else o.weight_decay_1d
        else:
            if t > 1 or o.correct_first_step:
                c = g + o.gamma * beta1 / (1 - beta1) * (g - state.get("last_grad", 0))
            state["last_grad"] = g
            if o.clip_threshold is not None:
                c = c / max(1, c.norm() / o.clip_threshold)
        if not o.decoupled_weight_decay:
            c, decay = c + decay * p, 0
        m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * c
        if o.caution:
            mask = (m * g > 0).double()
            m = m * mask / max(mask.mean(), 1e-3)
        if kind == "lion":
            u = m.sign()
        elif kind == "adamax":
            n = beta2 * state.get("exp_inf", torch.zeros_like(p))
            n = state["exp_inf"] = torch.maximum(n, c.abs() + o.eps)
            u = m / (1 - beta1**t) / n
        elif kind == "adamw" or p.dim() < 2:
            v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * c * c
            if o.amsgrad:
                v = state["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", v), v)
            u = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + o.eps)
        else:
            u = matrix_direction(m, state, o)
        p -= lr * (u + decay * p * (u * p >= 0 if o.cautious_decay else 1))
