"""The paper's exact form: last_grad is this batch's gradient at the previous weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from dist_mars.batch import Batch
from dist_mars.functional import _FunctionalMars
from dist_mars.kernels.base import SCALE, USED
from dist_mars.kernels.precision import compute_dtype
from dist_mars.plan import Plan
from dist_mars.share import local
from dist_mars.step import Step


@contextmanager
def at_previous_weights(
    plan: Plan, publish: Callable[[], None], fsdp_modules: Iterable[Any]
) -> Iterator[None]:
    """Afterwards the weights and torch's random state are as before, whatever was raised."""

    def forget_copies() -> None:
        torch.clear_autocast_cache()
        for module in fsdp_modules:  # a forward without backward leaves the root gathered
            module.reshard()

    params = [share.param for share in plan.shares]
    # Whole copies, so that putting them back needs no other rank.
    present = [local(param).clone() for param in params]
    gpus = list({weight.device.index for weight in present if weight.is_cuda})
    try:
        for slot in plan.slots:
            stepped = slot.state["step"] > 0
            slot.weight.copy_(torch.where(stepped, slot.state["prev_param"], slot.weight))
        publish()
        forget_copies()
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        for param, weight in zip(params, present):
            local(param).copy_(weight)
        forget_copies()


def with_last_grads(engine: _FunctionalMars, step: Step) -> Batch:
    """The slots of `step`, with its gradients as their last_grad. The state does not keep them."""
    engine.measure(step)
    step.wait()
    step.settle_limits()
    slots = []
    for slot, grad, scale in zip(step.batch.slots, step.batch.grads, step.sums[:, SCALE]):
        rule, last = step.rules[slot.rule], torch.zeros_like(slot.state["exp_avg"])
        if grad is not None:
            # At the first step there is no previous gradient: it counts as zero.
            factor = scale.to(grad.device) * rule.sign * (slot.state["step"] > 0)
            last.copy_(grad.to(compute_dtype(slot.weight)) * factor)
        slots.append(replace(slot, state=slot.state | {"last_grad": last}))
    step.batch.release()
    return Batch(slots)


def run_exact(engine: _FunctionalMars, step: Step) -> None:
    """Steps, and remembers the weights that the step started from."""
    before = [slot.weight.clone() for slot in step.batch.slots]
    engine.measure(step)
    measured = step.sums
    engine.apply(step)
    engine.count_skip([step])
    skipped = (measured[:, USED] > 0) & (step.sums[:, USED] == 0)
    for slot, weight, skip in zip(step.batch.slots, before, skipped):
        previous = slot.state["prev_param"]
        previous.copy_(torch.where(skip.to(weight.device), previous, weight))
