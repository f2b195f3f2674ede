"""Runs a complete step with the reference update, for use inside TorchScript."""

import torch
from torch import Tensor

from dist_mars.algorithm import preconditioners, update
from dist_mars.algorithm.clip import apply_limits, global_norm
from dist_mars.algorithm.quantization import dequantize
from dist_mars.algorithm.rule import Rule, make_rule
from dist_mars.algorithm.state import (
    Buffer,
    kernel_key,
    needed_buffers,
    new_step,
    second_moment_keys,
)
from dist_mars.options import Options
from dist_mars.primitives.strides import as_real


def scripted_step(
    params: list[Tensor], grads: list[Tensor], state: dict[Tensor, dict[str, Tensor]], o: Options
) -> tuple[Tensor, Tensor]:
    """Steps `params`. Returns the global gradient norm, and whether any tensor was skipped."""
    rules = [make_rule(o, param.dim() >= 2) for param in params]
    entries: list[dict[str, Tensor]] = []
    measured: list[Tensor] = []
    for i, param in enumerate(params):
        if grads[i].layout != torch.strided:
            raise RuntimeError("MARS does not support sparse gradients")
        if grads[i].shape != param.shape:
            raise ValueError("got a gradient whose shape is not its parameter's")
        buffers = needed_buffers(param, rules[i], o, False)
        if param not in state or _lacks_second_moment(state[param], buffers):
            state[param] = {"step": new_step(param)}
        entry = {"step": state[param]["step"]}
        for buffer in buffers:
            if buffer.key not in state[param]:
                shape = buffer.shape
                like = param if shape is None else param.new_empty(shape)
                state[param][buffer.key] = torch.zeros_like(like, dtype=buffer.dtype)
            entry[kernel_key(buffer.key)] = as_real(state[param][buffer.key])
        entries.append(entry)
        own_sums = update.measure(as_real(grads[i]), dequantize(entry).get("last_grad"))
        measured.append(own_sums.to(params[0].device))

    skip = torch.full([len(measured)], o.skip_nonfinite, dtype=torch.bool, device=params[0].device)
    sums, kept = apply_limits(torch.stack(measured), skip, o.max_grad_norm, None, None)
    for i, param in enumerate(params):
        _apply(as_real(param.detach()), as_real(grads[i]), entries[i], rules[i], sums[i], o)
    return global_norm(sums, None), ~kept.all()


def _lacks_second_moment(entry: dict[str, Tensor], buffers: list[Buffer]) -> bool:
    """Returns whether a second moment is missing. If so the state restarts, as on loading."""
    for buffer in buffers:
        if buffer.key.replace("_codes", "") in second_moment_keys() and buffer.key not in entry:
            return True
    return False


def _apply(
    weight: Tensor, grad: Tensor, state: dict[str, Tensor], rule: Rule, sums: Tensor, o: Options
) -> None:
    sums, size = sums.to(weight.device), max(weight.numel(), 1)
    if rule.caution:
        sums[-1] = update.count(weight, grad, state, rule, sums, size)
    update.apply(weight, grad, state, rule, sums, size, [0, size, 0, size, 0], rule.skip_nonfinite)
    if not preconditioners.is_elementwise(rule.kind) and weight.numel() > 0:
        p, row_sq = preconditioners.make_preconditioner(o), state.get("row_sq")
        m = update.matrix_momentum(state, grad, rule, sums)
        u = m.clone(memory_format=torch.contiguous_format)
        new_row_sq = None if row_sq is None else row_sq.clone()
        active = grad.flatten(preconditioners.num_batch_dims(p, list(grad.shape))).any(-1)
        preconditioners.precondition(p, u.unsqueeze(0), new_row_sq, active)
        gain = preconditioners.gain(p, preconditioners.split_parts(p, list(weight.shape))[0])
        update.move_along(weight, state, rule, u, gain, sums)
        if new_row_sq is not None:
            _, _, _, used, _, _ = sums.unbind(-1)
            state["row_sq"].copy_(torch.where(used > 0, new_row_sq, state["row_sq"]))
