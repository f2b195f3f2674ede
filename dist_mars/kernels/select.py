"""Chooses the kernel for a tensor."""

import functools
import warnings

import torch
from torch import Tensor, nn

from dist_mars.algorithm.rule import PLACEHOLDER_RULE
from dist_mars.algorithm.state import new_step
from dist_mars.kernels.base import Kernel, Operands
from dist_mars.kernels.cpu import CpuKernel
from dist_mars.kernels.foreach import ForeachKernel
from dist_mars.kernels.reference import ReferenceKernel
from dist_mars.primitives.strides import is_dense, merged_dims


def choose(weight: Tensor, foreach: bool | None, fused: bool | None, int8: bool) -> type[Kernel]:
    if not fused and (foreach is not None or fused is not None):
        return ForeachKernel if foreach else ReferenceKernel
    if type(weight) not in (Tensor, nn.Parameter):
        found: type[Kernel] | str = f"the weights are of type {type(weight).__name__}"
    elif not is_dense(weight):
        found = f"a weight of shape {tuple(weight.shape)} has gaps in memory"
    elif int8 and len(merged_dims(weight)) > (3 if weight.numel() < 2**31 else 1):
        found = f"8-bit state cannot follow a weight with strides {weight.stride()}"
    else:
        found = _fused_kernel(weight.device)
        if isinstance(found, str) and not fused:
            _warn_once(f"dist_mars falls back to the slower foreach kernel: {found}")
    if not isinstance(found, str):
        return found
    if fused:
        raise RuntimeError(f"fused=True cannot be met: {found}. Leave fused at None.")
    return ForeachKernel


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _fused_kernel(device: torch.device) -> type[Kernel] | str:
    """Returns the fused kernel for `device`, or the reason why there is none."""
    if device.type not in ("cpu", "cuda"):
        return f"there is no fused kernel for {device.type} tensors"
    try:
        kernel: type[Kernel] = CpuKernel
        if device.type == "cuda":
            from dist_mars.kernels.cuda import TritonKernel

            kernel = TritonKernel
        _try_out(kernel, device)
    except Exception as error:  # a missing or broken toolchain fails in many ways
        return f"the fused {device.type} kernel cannot be loaded: {error}"
    return kernel


def _try_out(kernel_type: type[Kernel], device: torch.device) -> None:
    """Steps a dummy tensor, so that a Triton compile error comes before real state changes."""
    weight, grad, m = torch.zeros(3, 16, dtype=torch.float32, device=device)
    state = {"step": new_step(m), "exp_avg": m}
    kernel = kernel_type([Operands(weight, state, 0, (16,), [0, 16, 0, 16, 0])])
    kernel.bind([grad], [PLACEHOLDER_RULE], guarded=False)
    kernel.measure_and_apply()
