"""What the reduced sums decide for a whole step: the global clip, and skipping. Scriptable."""

import torch
from torch import Tensor


def apply_limits(
    sums: Tensor,
    skip_nonfinite: Tensor,
    max_grad_norm: float | None,
    loss_scale: Tensor | None,
    overflow: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The table with USED and SCALE settled, the global norm, and whether anything is skipped.

    `skip_nonfinite` has a flag for each row. `loss_scale` and `overflow` are a GradScaler's.
    """
    gg, gl, ll, used, scale, agree = sums.unbind(1)
    nonfinite = (used > 0) & ~(gg + ll).isfinite()
    norm = gg.sum().sqrt()
    if loss_scale is not None:
        scale, norm = scale / loss_scale, norm / loss_scale
    if max_grad_norm is None:
        skip = skip_nonfinite & nonfinite
    else:
        scale = scale * (max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        skip = skip_nonfinite.any() & nonfinite.any()
    if overflow is not None:
        skip = skip | nonfinite.any() | (overflow > 0)
    return torch.stack([gg, gl, ll, used * ~skip, scale, agree], dim=1), norm, skip.any()
