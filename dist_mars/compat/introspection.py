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

Callers = dict[str | type, Mapping[str, Any]]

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
# They build an optimizer's groups by weight decay alone.
FACTORIES = HF_TRAINER, "timm.optim"


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def _belongs_to(frame: FrameType, owner: str | type) -> bool:
    """Returns whether the frame's function is in that module or package, or is a method of it."""
    if isinstance(owner, str):
        return f"{frame.f_globals.get('__name__')}.".startswith(f"{owner}.")
    is_method = frame.f_code.co_varnames[:1] == ("self",)
    return is_method and isinstance(frame.f_locals.get("self"), owner)


def callers(*wanted: str | type) -> Callers:
    """Maps each of these modules, packages or classes that is calling to its nearest variables.

    It reads as few functions' variables as it can: Python keeps them alive until that one returns.
    """
    found: Callers = {}
    for frame in _frames():
        for owner in wanted:
            if owner not in found and _belongs_to(frame, owner):
                found[owner] = frame.f_locals
    return found


def is_called_by(function: str) -> bool:
    """Returns whether our caller was called by `function`, directly or through one wrapper."""
    if torch.compiler.is_compiling():
        return False
    return any(frame.f_code.co_name == function for frame in itertools.islice(_frames(), 3))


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
