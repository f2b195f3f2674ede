"""The paper's exact form: last_grad is this batch's gradient at the previous weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from dist_mars.algorithm.clip import SCALE, USED
from dist_mars.algorithm.precision import compute_dtype
from dist_mars.algorithm.quantization import is_quantized, quantize_last_grad
from dist_mars.compat.private import local
from dist_mars.engine.plan import Cache
from dist_mars.engine.step import Step, Tally
from dist_mars.kernels.dispatch import Dispatch


def refuse_accumulation(closure: Callable[[], Any]) -> None:
    """Lightning's closure is a partial that holds the module, and runs one micro-batch."""
    for argument in getattr(closure, "args", ()):
        if getattr(getattr(argument, "trainer", None), "accumulate_grad_batches", 1) > 1:
            raise ValueError(
                "exact=True cannot be used with Lightning's gradient accumulation: its closure "
                "runs only the last micro-batch, and the whole batch must be run twice. Set "
                "accumulate_grad_batches=1, or exact=False."
            )


@contextmanager
def at_previous_weights(
    cache: Cache, publish: Callable[[], None], fsdp_modules: Iterable[Any]
) -> Iterator[None]:
    """Afterwards the weights and torch's random state are as before, whatever was raised."""

    def forget_copies() -> None:
        torch.clear_autocast_cache()
        for module in fsdp_modules:  # a forward without backward leaves the root gathered
            module.reshard()

    params = cache.params
    # Whole copies, so that putting them back needs no other rank.
    present = [local(param).clone() for param in params]
    gpus = list({weight.device.index for weight in present if weight.is_cuda})
    try:
        for tensor in cache.tensors:
            stepped = tensor.state["step"] > 0
            tensor.weight.copy_(torch.where(stepped, tensor.state["prev_param"], tensor.weight))
        publish()
        forget_copies()
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        for param, weight in zip(params, present):
            local(param).copy_(weight)
        forget_copies()


def with_last_grads(step: Step) -> Dispatch:
    """Kernels whose last_grad are the gradients of `step`. The state does not keep them."""
    step.run(through="reduce")
    tensors = []
    for tensor, grad, scale in zip(step.kernels.tensors, step.kernels.grads, step.sums[:, SCALE]):
        rule, state = step.settings.rules[tensor.rule], tensor.state
        last = torch.zeros_like(tensor.weight, dtype=tensor.moments_dtype)
        if grad is not None:
            # At the first step there is no previous gradient: it counts as zero.
            factor = scale.to(grad.device) * rule.sign * (state["step"] > 0)
            last.copy_(grad.to(compute_dtype(tensor.weight)) * factor)
        held = {"last_grad": last}
        if is_quantized(state):
            held = quantize_last_grad(last, state["exp_avg_scales"].dim() - 1)
        tensors.append(replace(tensor, state=state | held))
    step.kernels.release()
    return Dispatch(tensors)


def finish(step: Step, tally: Tally) -> None:
    """Steps, and remembers the weights that the step started from."""
    before = [tensor.weight.clone() for tensor in step.kernels.tensors]
    step.run(through="measure")
    measured = step.sums
    step.finish(tally)
    skipped = (measured[:, USED] > 0) & (step.sums[:, USED] == 0)
    for tensor, weight, skip in zip(step.kernels.tensors, before, skipped):
        previous = tensor.state["prev_param"]
        previous.copy_(torch.where(skip.to(weight.device), previous, weight))
