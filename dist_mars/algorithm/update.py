"""The MARS update in plain torch operations, one tensor at a time.

Scriptable and differentiable, and nothing here reads a value back to the host. `sums` is one
tensor's entry in the table of clip.py; TorchScript cannot see that module's column names.
"""

import torch
from torch import Tensor

from dist_mars.algorithm import preconditioners
from dist_mars.algorithm.clip import factors
from dist_mars.algorithm.precision import (
    compute_dtype,
    master_weight,
    round_stochastically,
    rounding_noise,
    split_weight,
)
from dist_mars.algorithm.quantization import dequantize, is_quantized, quantize
from dist_mars.algorithm.rule import Rule

State = dict[str, Tensor]


def measure(grad: Tensor, last_grad: Tensor | None) -> Tensor:
    """Returns a tensor's `sums`, in fp64: c's norm is a difference of them, and fp32 overflows."""
    g = grad.to(torch.float64, copy=True)
    zero = g.new_zeros(())
    gl, ll = zero, zero
    if last_grad is not None:
        last = last_grad.to(torch.float64, copy=True)
        gl, ll = (g * last).sum(), (last * last).sum()
    return torch.stack([(g * g).sum(), gl, ll, zero + 1, zero + 1, zero])


def momentum(
    p: Tensor, grad: Tensor, state: State, rule: Rule, sums: Tensor, numel: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scaled gradient g, the corrected and clipped gradient c, and the new momentum."""
    scale, k, clip = factors(rule, sums, state["step"] + 1, torch.full_like(sums[0], numel))
    g = _read(grad, p) * scale.to(p.dtype)
    c = g
    if rule.corrected:
        c = (g + k.to(p.dtype) * (g - _read(state["last_grad"], p))) * clip.to(p.dtype)
    elif rule.single_buffer:  # the last gradient's share is in the stored momentum already
        c = g * (1 + k.to(p.dtype))
    if rule.l2 != 0.0:
        c = c + rule.l2 * p
    return g, c, rule.beta1 * _read(state["exp_avg"], p) + (1 - rule.beta1) * c


def count(
    weight: Tensor, grad: Tensor, state: State, rule: Rule, sums: Tensor, numel: int
) -> Tensor:
    """Counts the elements that pass caution's mask."""
    g, _, m = momentum(_master(weight, state), grad, dequantize(state), rule, sums, numel)
    return (m * g > 0).sum()


def apply(
    weight: Tensor,
    grad: Tensor,
    state: State,
    rule: Rule,
    sums: Tensor,
    numel: int,
    place: list[int],
    guarded: bool,
) -> None:
    """Updates the state and, for an elementwise type, the weight. See Kernel.bind for `guarded`."""
    _, _, _, used, _, agree = sums.unbind(-1)
    state = dequantize(state)
    t = state["step"].double() + 1
    p = _master(weight, state)
    g, c, m = momentum(p, grad, state, rule, sums, numel)
    new = {"step": t, "exp_avg": m - rule.grad_share * g if rule.single_buffer else m}
    if rule.corrected:
        new["last_grad"] = g
    if rule.caution:
        m = m * (m * g > 0) / (agree / max(numel, 1)).clamp(min=1e-3).to(p.dtype)

    bias1 = (1 - torch.pow(rule.beta1, t)).to(p.dtype)
    if rule.kind == "adamw":
        v = rule.beta2 * _read(state["exp_avg_sq"], p) + (1 - rule.beta2) * c * c
        new["exp_avg_sq"] = v
        if rule.amsgrad:
            v = torch.maximum(_read(state["max_exp_avg_sq"], p), v)
            new["max_exp_avg_sq"] = v
        bias2 = (1 - torch.pow(rule.beta2, t)).to(p.dtype)
        u = m / bias1 / ((v / bias2).sqrt() + rule.eps)
    elif rule.kind == "adamax":
        n = torch.maximum(rule.beta2 * _read(state["exp_inf"], p), c.abs() + rule.eps)
        new["exp_inf"] = n
        u = m / bias1 / n
    else:
        u = m.sign()

    if preconditioners.is_elementwise(rule.kind):
        _move(weight, state, rule, u, used if guarded else None)
    store_state(state, new, rule, place, used if guarded else None)


def matrix_momentum(state: State, grad: Tensor, rule: Rule, sums: Tensor) -> Tensor:
    """Returns a matrix type's input after `apply`. Normalising it will cancel caution's mean."""
    m = dequantize(state)["exp_avg"]
    if rule.single_buffer:
        _, _, _, _, scale, _ = sums.unbind(-1)
        real = torch.promote_types(m.dtype, torch.float32)
        m = m.to(real) + rule.grad_share * (grad.to(real) * (scale * rule.sign).to(real))
    if rule.caution:
        m = m * (m.sign() * grad * rule.sign > 0)
    return m.to(torch.bfloat16)


def move_along(
    weight: Tensor, state: State, rule: Rule, u: Tensor, gain: float, sums: Tensor
) -> None:
    """Updates a matrix type's weight along the direction `u`, which `apply` leaves undone."""
    _, _, _, used, _, _ = sums.unbind(-1)
    _move(weight, state, rule, u.to(compute_dtype(weight)) * gain, used)


def _move(weight: Tensor, state: State, rule: Rule, u: Tensor, used: Tensor | None) -> None:
    p = _master(weight, state)
    decay = rule.decay * p.nan_to_num(0.0, 0.0, 0.0)  # an infinite weight stays so
    if rule.cautious_decay:
        decay = decay * (u * p >= 0)
    store_weight(weight, state, p - rule.lr * (u + decay), used)


def store_weight(weight: Tensor, state: State, p: Tensor, used: Tensor | None) -> None:
    if "remainder" in state:
        p, remainder = split_weight(p, weight.dtype)
        _write(state["remainder"], remainder, used)
    _write(weight, p, used)


def store_state(
    state: State, new: State, rule: Rule, place: list[int], used: Tensor | None
) -> None:
    noise: Tensor | None = None
    if is_quantized(state):
        dim = state["exp_avg_scales"].dim() - 1
        new = quantize(
            new, dim, rounding_noise(state["exp_avg_codes"], place, new["step"]), rule.floor
        )
    elif state["exp_avg"].dtype == torch.bfloat16:
        noise = rounding_noise(state["exp_avg"], place, new["step"])
    for name, value in new.items():
        # last_grad is replaced, not accumulated, so the nearest value is the best one.
        if noise is not None and name != "step" and name != "last_grad":
            value = round_stochastically(value, noise if name == "exp_avg" else noise >> 16)
        _write(state[name], value, used)


def _master(weight: Tensor, state: State) -> Tensor:
    p = master_weight(weight, state.get("remainder"))
    return p.to(compute_dtype(weight), copy=p.requires_grad)


def _read(tensor: Tensor, p: Tensor) -> Tensor:
    """Casts to `p`'s dtype. Copies under autograd, since the original will be overwritten."""
    return tensor.to(p.dtype, copy=p.requires_grad or tensor.requires_grad)


def _write(target: Tensor, value: Tensor, used: Tensor | None) -> None:
    if used is not None:
        value = torch.where(used > 0, value.to(target.dtype), target)
    target.copy_(value)
