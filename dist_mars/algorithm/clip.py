"""Computes both clips, and which tensors to skip, from the table of sums. Scriptable."""

import math

import torch
from torch import Tensor

from dist_mars.algorithm.rule import Rule

# Columns of the fp64 table of sums, which has an entry per tensor. `g` is the raw gradient.
GG = 0  # g.g
GL = 1  # g.last_grad
LL = 2  # last_grad.last_grad
USED = 3  # above 0 if the tensor is to be stepped; measure sets it where there is a gradient
SCALE = 4  # the factor on g from loss scaling and the global clip
AGREE = 5  # how many elements pass caution's mask
COLUMNS = 6


def no_gradient() -> float:
    """Returns the filler for an unknown last_grad. Its sum of squares is exact in any sharding."""
    return 2.0**-100


def factors(rule: Rule, sums: Tensor, t: Tensor, numel: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the factor on the gradient, the correction's k, and the clip's factor on c.

    `numel` is the full tensor's. Where last_grad is all `no_gradient()`, k is 0.
    """
    gg, gl, ll, _, scale, _ = sums.unbind(-1)
    scale = scale * rule.sign
    k = torch.zeros_like(gg) + rule.k
    k = k * (ll != numel * no_gradient() ** 2)
    if not rule.correct_first_step:
        k = k * (t > 1)
    if math.isinf(rule.clip):
        return scale, k, torch.ones_like(gg)
    a = scale * (1 + k)  # c = a g - k last_grad
    norm_squared = a * a * gg - 2 * a * k * gl + k * k * ll
    return scale, k, (norm_squared / rule.clip**2).clamp(min=1.0).rsqrt()


def global_norm(sums: Tensor, loss_scale: Tensor | None) -> Tensor:
    norm = sums[:, 0].sum().sqrt()
    return norm if loss_scale is None else norm / loss_scale


def apply_limits(
    sums: Tensor,
    skip_nonfinite: Tensor,
    max_grad_norm: float | None,
    loss_scale: Tensor | None,
    overflow: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the table with its final USED and SCALE, and a mask of the tensors not skipped.

    `skip_nonfinite` has a flag for each tensor. `loss_scale` and `overflow` are a GradScaler's.
    """
    gg, gl, ll, used, scale, agree = sums.unbind(1)
    finite = (gg + ll < math.inf) | (used == 0)
    if loss_scale is not None:
        scale = scale / loss_scale
    if max_grad_norm is None:
        kept = finite >= skip_nonfinite
    else:
        scale = scale * (max_grad_norm / (global_norm(sums, loss_scale) + 1e-6)).clamp(max=1.0)
        kept = finite.all() >= skip_nonfinite.any()
    if overflow is not None:
        kept = kept & finite.all() & (overflow <= 0)
    return torch.stack([gg, gl, ll, used * kept, scale, agree], dim=1), kept
