"""The paper's exact form: last_grad is this batch's gradient at the previous weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from dist_mars.algorithm.clip import SCALE, USED
from dist_mars.algorithm.precision import compute_dtype
from dist_mars.algorithm.quantization import is_quantized, quantize_last_grad
from dist_mars.compat import fsdp
from dist_mars.compat.private import local
from dist_mars.engine.comm import LOCAL
from dist_mars.engine.plan import StepPlan
from dist_mars.engine.step import Scaling, Statistics, Step
from dist_mars.kernels.dispatch import Dispatch
from dist_mars.mesh.sharding import Sharding
from dist_mars.optimizer_state import OptimizerState


def step(
    state: OptimizerState, closure: Callable[[], Any] | None, zero_grad: Callable[[], None],
    scaling: Scaling,
) -> Any:  # fmt: skip
    """Evaluates the batch at the previous weights and at the present ones, and steps."""
    if closure is None:
        raise ValueError(
            "exact=True needs step(closure), with a closure that runs forward and backward: "
            "it evaluates the batch at the previous weights too"
        )
    _refuse_accumulation(closure)
    evaluate = torch.enable_grad()(closure)
    if any(p.requires_grad and not state.entries.get(p) for p in state.params()):
        state.create_entries()
    plan, _ = state.prepare()
    if not plan.params:
        return evaluate()
    with _at_previous_weights(plan, state.sharding):
        zero_grad()
        evaluate()
    plan, settings = state.prepare()
    kernels = _with_last_grads(state.make_step(plan, settings, scaling))
    zero_grad()
    loss = evaluate()
    last = replace(state.make_step(plan, state.settings(), scaling), kernels=kernels)
    _finish(last, state)
    state.skip_limit.count(last)
    state.after_step()
    return loss


def _refuse_accumulation(closure: Callable[[], Any]) -> None:
    """Raises for a Lightning closure that runs one micro-batch. It holds the LightningModule."""
    for argument in getattr(closure, "args", ()):
        if getattr(getattr(argument, "trainer", None), "accumulate_grad_batches", 1) > 1:
            raise ValueError(
                "exact=True cannot be used with Lightning's gradient accumulation: its closure "
                "runs only the last micro-batch, and the whole batch must be run twice. Set "
                "accumulate_grad_batches=1, or exact=False."
            )


@contextmanager
def _at_previous_weights(plan: StepPlan, sharding: Sharding) -> Iterator[None]:
    """Puts the previous weights into the model. Afterwards, restores it and the random state."""
    fsdp_modules = [] if plan.comm is LOCAL else fsdp.all_modules()

    def forget_copies() -> None:
        torch.clear_autocast_cache()
        for module in fsdp_modules:  # a forward without backward leaves the root unsharded
            module.reshard()

    params = plan.params
    sharding.copy_from_model()
    # Full copies, so that putting them back needs no other rank.
    present = [local(param).clone() for param in params]
    gpus = list({weight.device.index for weight in present if weight.is_cuda})
    try:
        for tensor in plan.tensors:
            stepped = tensor.state["step"] > 0
            tensor.weight.copy_(torch.where(stepped, tensor.state["prev_param"], tensor.weight))
        sharding.all_gather_params(uncompressed=True)
        forget_copies()
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        for param, weight in zip(params, present):
            local(param).copy_(weight)
        forget_copies()


def _with_last_grads(step: Step) -> Dispatch:
    """Returns kernels whose last_grad are the gradients of `step`. The state keeps none."""
    step.run(through="clip")
    tensors = []
    for tensor, grad, scale in zip(step.kernels.tensors, step.kernels.grads, step.sums[:, SCALE]):
        rule, state = step.settings.rules[tensor.rule], tensor.state
        last = torch.zeros_like(tensor.weight, dtype=tensor.moments_dtype)
        if grad is not None:
            # At the first step there is no previous gradient: it counts as zero.
            factor = scale.to(grad.device) * rule.sign * (state["step"] > 0)
            last.copy_(grad.to(compute_dtype(tensor.weight)) * factor)
        buffers = {"last_grad": last}
        if is_quantized(state):
            buffers = quantize_last_grad(last, state["exp_avg_scales"].dim() - 1)
        tensors.append(replace(tensor, state=state | buffers))
    step.kernels.release()
    return Dispatch(tensors)


def _finish(step: Step, statistics: Statistics) -> None:
    """Steps, and remembers the weights that the step started from."""
    before = [tensor.weight.clone() for tensor in step.kernels.tensors]
    step.run(through="measure")
    measured = step.sums
    step.finish(statistics)
    skipped = (measured[:, USED] > 0) & (step.sums[:, USED] == 0)
    for tensor, weight, skip in zip(step.kernels.tensors, before, skipped):
        previous = tensor.state["prev_param"]
        previous.copy_(torch.where(skip.to(weight.device), previous, weight))
