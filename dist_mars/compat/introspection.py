"""Lookups in the call stack and the garbage collector, where torch gives no other signal.

torch's wrappers tell an optimizer nothing about themselves, and some would make MARS silently
wrong. None of this is on the usual path of a step, and a test notices if one stops finding.
"""

import gc
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# By parameter, its strides when DDP last wrapped it, if they were dense but not contiguous.
STRIDES_IN_DDP = WeakIdKeyDictionary()


def _caller(module: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(module):
        frame = frame.f_back
    return frame


def given_part_of_model() -> bool:
    """Whether a wrapper that splits the parameters is building this optimizer.

    They pass only parameters and options. If none is found, max_grad_norm and exact are allowed,
    and cover the parameters that were given.
    """
    wrappers = ("zero_redundancy_optimizer", "optimizer", "apply_optimizer_in_backward")
    return any(_caller(f"torch.distributed.optim.{name}") for name in wrappers)


def in_zero() -> bool:
    """Whether ZeroRedundancyOptimizer is calling.

    If it is not found, ShardedMars refuses later, when it compares the ranks' tensors.
    """
    return _caller("torch.distributed.optim.zero_redundancy_optimizer") is not None


def in_torch_ddp_hook() -> bool:
    """Whether one of torch's own hooks is calling.

    They mislabel a channels_last gradient as contiguous, which the tensor cannot show. If none is
    found, a gradient's strides are believed.
    """
    return _caller("torch.distributed.algorithms.ddp_comm_hooks") is not None


def in_checkpoint_helper() -> bool:
    """Whether get_state_dict or one of its like in torch.distributed.checkpoint is calling.

    They fake a step to create state, which looks like a real one at a rate of 0, and they send
    state through collectives. If none is found, that step counts, and int16 state cannot be sent.
    """
    return _caller("torch.distributed.checkpoint.state_dict") is not None


def in_transfer() -> bool:
    """Whether torch.distributed wants something, for a checkpoint or for another process.

    If that is not found, a shard that travels this way counts as saved, and the next step says so.
    """
    return any(_caller(f"torch.distributed.{name}") for name in ("checkpoint", "distributed_c10d"))


def report_overflow(optimizer: torch.optim.Optimizer, overflow: Tensor) -> None:
    """Tells the GradScaler that is stepping `optimizer` of an overflow on another rank.

    A scaler hands over copies of its flags, never itself. If none is found, the step is still
    skipped everywhere, but only the rank that overflowed lowers its scale.
    """
    frame = _caller("torch.amp.grad_scaler")
    if frame is not None:
        for found in frame.f_locals["self"]._found_inf_per_device(optimizer).values():
            found.copy_(overflow)


def calling_instance(cls: type) -> Any:
    """The nearest `cls` whose method is calling.

    Hugging Face gives a callback neither its Trainer nor the DDP. If none is found, this raises.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if isinstance(found := frame.f_locals.get("self"), cls):
            return found
        frame = frame.f_back
    raise RuntimeError(f"this must be called by a {cls.__name__}")


def instances(base: type) -> list:
    """The objects of class `base`, for those made before our import could ask to be told of them.

    This takes a tenth of a second. It misses what gc.freeze() has hidden, and the checks that
    need those objects are then left out.
    """
    classes = [base]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return [item for item in gc.get_referrers(*classes) if type(item) in classes]
