"""Looks at the call stack and the garbage collector, where torch gives no other signal.

torch's wrappers and the frameworks tell an optimizer nothing about themselves, and some would make
MARS silently wrong. A test notices if one of these stops finding what it looks for.
"""

import gc
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch

# Wrappers that give each optimizer a part of the model. If none is found, max_grad_norm and exact
# are allowed, and cover the parameters that were given.
ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
WRAPPERS = (
    ZERO,
    "torch.distributed.optim.optimizer",
    "torch.distributed.optim.apply_optimizer_in_backward",
)
# They mislabel a channels_last gradient as contiguous, which the tensor cannot show.
DDP_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
# get_state_dict fakes a step to create state, and this package may send state in collectives.
DCP = "torch.distributed.checkpoint"
# What takes a shard of the state in order to store all shards, or to send it to another rank.
TRANSFERS = DCP, "torch.distributed.distributed_c10d", "torchft"
# They clip the gradients before the optimizer does.
HF_TRAINER = "transformers.trainer"
TRAINERS = HF_TRAINER, "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"
# It gives an optimizer copies of its flags for an overflow, but never itself.
SCALER = "torch.amp.grad_scaler"
# They build an optimizer's groups by weight decay alone.
FACTORIES = HF_TRAINER, "timm.optim"


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def callers(*modules: str) -> dict[str, Mapping[str, Any]]:
    """Maps each of these modules or packages that is calling to its nearest function's variables.

    No other function's are read: Python would keep their present values alive until it returns.
    """
    found: dict[str, Mapping[str, Any]] = {}
    for frame in _frames():
        name = f"{frame.f_globals.get('__name__')}."
        for module in modules:
            if module not in found and name.startswith(f"{module}."):
                found[module] = frame.f_locals
    return found


def is_called_by(function: str) -> bool:
    """Returns whether our caller was called by `function`, directly or through one wrapper."""
    if torch.compiler.is_compiling():
        return False
    return any(frame.f_code.co_name == function for frame in itertools.islice(_frames(), 3))


def calling_instance(cls: type) -> Any:
    """Returns the nearest `cls` whose method is calling, or None."""
    methods = (frame for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    owners = (frame.f_locals.get("self") for frame in methods)
    return next((owner for owner in owners if isinstance(owner, cls)), None)


def caller_variable(function: str, name: str) -> Any:
    """Returns a local variable of the nearest calling function of that name."""
    for frame in _frames():
        if frame.f_code.co_name == function:
            return frame.f_locals[name]
    raise RuntimeError(f"this release of torch no longer calls us from {function}")


def instances(base: type) -> list:
    """Returns the objects of class `base`, but for those that gc.freeze() has hidden."""
    classes = [base]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return [item for item in gc.get_referrers(*classes) if type(item) in classes]
