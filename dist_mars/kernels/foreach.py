"""The update in torch's multi-tensor operations: the fallback where no fused kernel applies."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dist_mars.algorithm import update
from dist_mars.algorithm.clip import AGREE, USED, factors
from dist_mars.algorithm.precision import compute_dtype, master_weight
from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.algorithm.quantization import is_quantized
from dist_mars.algorithm.rule import Rule
from dist_mars.kernels.base import Operands
from dist_mars.kernels.reference import ReferenceKernel
from dist_mars.primitives.upload import upload

# Bounds the temporaries: a run of tensors ends once it has this many elements.
RUN_ELEMENTS = 1 << 24

Tensors = list[Tensor] | tuple[Tensor, ...]


class Run(NamedTuple):
    """A batch of tensors that share a rule, and their entries of the table of sums."""

    rule: Rule
    tensors: list[Operands]
    grads: list[Tensor]
    sums: Tensor
    sizes: Tensor  # of the full tensors
    # On a GPU, asking which tensors to skip would sync. So all are stepped, in copies.
    guarded: bool

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.tensors[0].weight)

    def state(self, name: str) -> list[Tensor]:
        """Returns the buffers themselves if they can be updated in place, and otherwise copies."""
        return self._own([tensor.state[name].to(self.dtype) for tensor in self.tensors])

    def weights(self) -> list[Tensor]:
        return self._own([master_weight(t.weight, t.state.get("remainder")) for t in self.tensors])

    def _own(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(torch._foreach_mul(tensors, 1)) if self.guarded else tensors

    def next_steps(self) -> Tensor:
        return torch.stack([tensor.state["step"] for tensor in self.tensors]).double() + 1

    def each(self, values: Tensor) -> Tensors:
        return values.to(self.dtype).unbind()


class ForeachKernel(ReferenceKernel):
    """The multi-tensor kernel. Leaves sums and 8-bit state, which torch lacks, to the reference."""

    name = "foreach"

    def apply(self, sums: Tensor) -> None:
        for run in self._runs(sums):
            _apply(run)

    def _runs(self, sums: Tensor) -> Iterator[Run]:
        on_cpu = self.device.type == "cpu"
        used = sums[:, USED].tolist() if self.guarded and on_cpu else [1] * len(self.tensors)
        entries = sums.unbind()
        waiting: dict[int, list[tuple[Operands, Tensor, Tensor]]] = {}
        sizes: dict[int, int] = {}

        def take(rule: int) -> Run:
            del sizes[rule]
            tensors, grads, table = map(list, zip(*waiting.pop(rule)))
            guarded = self.guarded and not on_cpu
            numel = upload([math.prod(t.shape) for t in tensors], torch.float64, self.device)
            return Run(self.rules[rule], tensors, grads, torch.stack(table), numel, guarded)

        for i, tensor, grad, rule in self.present():
            if used[i] > 0 and is_quantized(tensor.state):
                self.apply_one(tensor, grad, rule, entries[i])
            elif used[i] > 0:
                waiting.setdefault(tensor.rule, []).append((tensor, grad, entries[i]))
                sizes[tensor.rule] = sizes.get(tensor.rule, 0) + grad.numel()
                if sizes[tensor.rule] >= RUN_ELEMENTS:
                    yield take(tensor.rule)
        yield from map(take, list(waiting))


def _apply(run: Run) -> None:
    rule, t, p = run.rule, run.next_steps(), run.weights()
    scale, k, clip = factors(rule, run.sums, t, run.sizes)
    g = torch._foreach_mul([grad.to(run.dtype) for grad in run.grads], run.each(scale))
    new: dict[str, Tensors] = {"step": t.unbind()}
    c = g
    if rule.corrected:
        c = torch._foreach_sub(g, run.state("last_grad"))
        torch._foreach_mul_(c, run.each(k))
        torch._foreach_add_(c, g)
        torch._foreach_mul_(c, run.each(clip))
        new["last_grad"] = g
    elif rule.single_buffer:
        c = torch._foreach_mul(g, run.each(1 + k))
    if rule.l2:
        c = torch._foreach_add(c, p, alpha=rule.l2)
    m = new["exp_avg"] = run.state("exp_avg")
    torch._foreach_mul_(m, rule.beta1)
    torch._foreach_add_(m, c, alpha=1 - rule.beta1)

    if is_elementwise(rule.kind):
        u = _direction(run, t, g, c, m, new)
        if rule.decay:
            largest = torch.finfo(run.dtype).max  # so that an infinite weight stays so
            finite = torch._foreach_clamp_max(torch._foreach_clamp_min(p, -largest), largest)
            decayed = _cautious(finite, u) if rule.cautious_decay else finite
            torch._foreach_add_(u, decayed, alpha=rule.decay)
        torch._foreach_mul_(u, rule.lr)
        torch._foreach_sub_(p, u)
    if rule.single_buffer:
        torch._foreach_sub_(m, g, alpha=rule.grad_share)
    flags = run.sums[:, USED].unbind() if run.guarded else [None] * len(p)
    for i, (tensor, used) in enumerate(zip(run.tensors, flags)):
        if p[i] is not tensor.weight:
            update.store_weight(tensor.weight, tensor.state, p[i], used)
        copies = {name: new[name][i] for name in new if new[name][i] is not tensor.state[name]}
        update.store_state(tensor.state, copies, rule, tensor.place, used)


def _cautious(p: Tensors, u: Tensors) -> Tensors:
    """Returns `p` where u * p >= 0, and zero elsewhere."""
    mask = torch._foreach_sign(torch._foreach_mul(u, p))
    torch._foreach_clamp_max_(mask, 0.0)
    torch._foreach_add_(mask, 1.0)
    return torch._foreach_mul(p, mask)


def _direction(
    run: Run, t: Tensor, g: Tensors, c: Tensors, m: Tensors, new: dict[str, Tensors]
) -> Tensors:
    """Returns the update direction. Also updates the second moments, and puts them in `new`."""
    rule = run.rule
    gain = 1 / (1 - rule.beta1**t)
    if rule.caution:
        mask = torch._foreach_sign(torch._foreach_mul(m, g))
        torch._foreach_clamp_min_(mask, 0.0)
        m = torch._foreach_mul(m, mask)
        gain = gain / (run.sums[:, AGREE] / run.sizes.clamp(min=1)).clamp(min=1e-3)
    if rule.kind == "lion":
        return torch._foreach_sign(m)

    denom: Tensors
    if rule.kind == "adamax":
        denom = new["exp_inf"] = run.state("exp_inf")
        torch._foreach_mul_(denom, rule.beta2)
        torch._foreach_maximum_(denom, torch._foreach_add(torch._foreach_abs(c), rule.eps))
    else:
        v = new["exp_avg_sq"] = run.state("exp_avg_sq")
        torch._foreach_mul_(v, rule.beta2)
        torch._foreach_addcmul_(v, c, c, value=1 - rule.beta2)
        if rule.amsgrad:
            latest, v = v, run.state("max_exp_avg_sq")
            torch._foreach_maximum_(v, latest)
            new["max_exp_avg_sq"] = v
        denom = torch._foreach_div(v, run.each(1 - rule.beta2**t))
        torch._foreach_sqrt_(denom)
        torch._foreach_add_(denom, rule.eps)
    u = torch._foreach_div(m, denom)
    torch._foreach_mul_(u, run.each(gain))
    return u
