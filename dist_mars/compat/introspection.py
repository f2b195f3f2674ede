"""Looks at the call stack and the garbage collector, where torch gives no other signal.

torch's wrappers tell an optimizer nothing about themselves, and some would make MARS silently
wrong. A test notices if one of these stops finding what it looks for.
"""

import gc
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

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
# get_state_dict and its like, which fake a step to create state, and send state in collectives.
STATE_DICT_HELPERS = "torch.distributed.checkpoint.state_dict"
# What takes a shard of the state in order to store all shards, or to send it to another rank.
TRANSFERS = "torch.distributed.checkpoint", "torch.distributed.distributed_c10d", "torchft"
# They build an optimizer's groups by weight decay alone.
FACTORIES = "transformers.trainer", "timm.optim"

# By parameter, its strides when DDP last wrapped it, if they were dense but not contiguous.
STRIDES_IN_DDP = WeakIdKeyDictionary()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def calling_module(*prefixes: str) -> str:
    """Returns the name of the nearest calling module that starts with a prefix, or ""."""
    names = (frame.f_globals.get("__name__", "") for frame in _frames())
    return next((name for name in names if f"{name}.".startswith(prefixes)), "")


def is_called_by(function: str) -> bool:
    """Returns whether our caller was called by `function`, directly or through one wrapper."""
    if torch.compiler.is_compiling():
        return False
    return any(frame.f_code.co_name == function for frame in itertools.islice(_frames(), 3))


def calling_instance(cls: type) -> Any:
    """Returns the nearest `cls` whose method is calling, or None."""
    owners = (frame.f_locals.get("self") for frame in _frames())
    return next((owner for owner in owners if isinstance(owner, cls)), None)


def calling_model(*prefixes: str) -> nn.Module | None:
    """Returns a model that a calling function has at hand, if its module starts with a prefix."""
    frames = (f for f in _frames() if f.f_globals.get("__name__", "").startswith(prefixes))
    found = (value for frame in frames for value in frame.f_locals.values())
    return next((value for value in found if isinstance(value, nn.Module)), None)


def calling_trainers_clip() -> tuple[str, float] | None:
    """Returns the limit on the norm that the user gave a calling Trainer, with its name there."""
    for frame in _frames():
        module = frame.f_globals.get("__name__", "")
        trainer: Any = frame.f_locals.get("self")
        if module == "transformers.trainer" and hasattr(trainer, "args"):
            limit = trainer.args.max_grad_norm
            return ("max_grad_norm", limit) if limit and limit != 1.0 else None  # 1.0: the default
        if module.endswith(("lightning.trainer.trainer", "lightning.pytorch.trainer.trainer")):
            limit = getattr(trainer, "gradient_clip_val", None)
            if limit and trainer.gradient_clip_algorithm != "value":
                return "gradient_clip_val", limit
    return None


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
