"""Which buffers a tensor needs, and in which type. Scriptable."""

import torch
from torch import Tensor

from dist_mars.rule import Rule


def buffer_dtypes(
    dtype: torch.dtype, rule: Rule, state_dtype: torch.dtype | None
) -> dict[str, torch.dtype]:
    """The buffers, each of the weight's shape, that `rule` reads for a weight of `dtype`."""
    moments = torch.float32 if dtype in [torch.bfloat16, torch.float16] else dtype
    if state_dtype is not None:
        if moments != torch.float32:
            raise ValueError("state_dtype=torch.bfloat16 needs fp32, bf16 or fp16 weights")
        moments = state_dtype
    buffers = {"exp_avg": moments}
    if rule.kind == "adamw":
        buffers["exp_avg_sq"] = moments
    if rule.kind == "adamax":
        buffers["exp_inf"] = moments
    if rule.amsgrad:
        buffers["max_exp_avg_sq"] = moments
    if rule.corrected:
        buffers["last_grad"] = moments
    if dtype == torch.bfloat16:
        buffers["remainder"] = torch.int16
    if dtype == torch.float16:
        buffers["remainder"] = torch.float32
    return buffers


def new_step(weight: Tensor) -> Tensor:
    """The counter lives beside the weight, so that a GPU can skip a step without the host."""
    return torch.zeros((), dtype=torch.float32, device=weight.device)


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor is stepped as its real and imaginary parts, as in torch.optim."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
