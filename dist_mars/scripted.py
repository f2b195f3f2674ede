"""A whole step on the reference kernel, for use inside TorchScript."""

import torch
from torch import Tensor

from dist_mars.kernels import reference
from dist_mars.kernels.newton_schulz import orthogonalize
from dist_mars.limits import apply_limits
from dist_mars.options import Options
from dist_mars.rule import Rule, orthogonalizes, rule_for
from dist_mars.state import as_real, buffer_dtypes, new_step


def scripted_step(
    params: list[Tensor], grads: list[Tensor], state: dict[Tensor, dict[str, Tensor]], o: Options
) -> tuple[Tensor, Tensor]:
    """Returns the global norm, and whether anything was skipped."""
    rules = [rule_for(o, param.dim() >= 2) for param in params]
    entries: list[dict[str, Tensor]] = []
    rows: list[Tensor] = []
    for i, param in enumerate(params):
        if grads[i].layout != torch.strided:
            raise RuntimeError("MARS does not support sparse gradients")
        if grads[i].shape != param.shape:
            raise ValueError("got a gradient whose shape is not its parameter's")
        if param not in state:
            state[param] = {"step": new_step(param)}
        entry = {"step": state[param]["step"]}
        for name, dtype in buffer_dtypes(param.dtype, rules[i], o.state_dtype).items():
            if name not in state[param]:
                state[param][name] = torch.zeros_like(param, dtype=dtype)
            entry[name] = as_real(state[param][name])
        entries.append(entry)
        row = reference.measure(as_real(grads[i]), entry.get("last_grad"))
        rows.append(row.to(params[0].device))

    skip = torch.full([len(rows)], o.skip_nonfinite, dtype=torch.bool, device=params[0].device)
    sums, norm, skipped = apply_limits(torch.stack(rows), skip, o.max_grad_norm, None, None)
    for i, param in enumerate(params):
        _apply(as_real(param.detach()), as_real(grads[i]), entries[i], rules[i], sums[i])
    return norm, skipped


def _apply(
    weight: Tensor, grad: Tensor, state: dict[str, Tensor], rule: Rule, sums: Tensor
) -> None:
    sums, size = sums.to(weight.device), max(weight.numel(), 1)
    if rule.caution:
        sums[-1] = reference.count(weight, grad, state, rule, sums)
    reference.apply(weight, grad, state, rule, sums, size, (0, size, size), rule.skip_nonfinite)
    if orthogonalizes(rule.kind) and weight.numel() > 0:
        m = reference.unorthogonalized(state, grad, rule).flatten(1).unsqueeze(0)
        u = orthogonalize(m).reshape(weight.shape)
        reference.move_along(weight, state, rule, u, list(weight.shape), sums)
