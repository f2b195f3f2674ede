"""What all frameworks need: to switch the hook, to agree on one clip, to save the full state."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dist_mars.comm.agreement import gather_objects
from dist_mars.compat import ddp as ddp_compat
from dist_mars.optimizer import Mars
from dist_mars.sharding.ddp.hook import hook_of
from dist_mars.sharding.optimizer import ShardedMars

# The classes whose hooks do nothing.
BASES = ("Callback", "ModelHooks", "TrainerCallback")


def checked(flags: dict[str, Any]) -> dict[str, Any]:
    """Raises TypeError for one that register_ddp lacks, also where that will never be called."""
    inspect.signature(ShardedMars.register_ddp).bind(None, None, **flags)
    return flags


def conflict(theirs: str, value: float, name: str, own: Any) -> ValueError:
    return ValueError(
        f"the Trainer has {theirs}={value}, but the optimizer was given {name}={own}. "
        "Set it in one place, or to the same value in both."
    )


def check_clip(optimizer: Mars, theirs: str, limit: float) -> None:
    """Raises if the user gave the optimizer another clip. Call it before a checkpoint loads."""
    own = optimizer.param_groups[0]["max_grad_norm"]
    given = "max_grad_norm" in optimizer._state.given or own != optimizer.defaults["max_grad_norm"]
    if given and own is not None and own != limit:
        raise conflict(theirs, limit, "max_grad_norm", own)


def set_clip(optimizer: Mars, limit: float) -> None:
    """Moves the optimizer's clip, if it has one. Call it after a checkpoint loads its own."""
    if optimizer.param_groups[0]["max_grad_norm"] is not None:
        for group in optimizer.defaults, *optimizer.param_groups:
            group["max_grad_norm"] = limit


def ddp_in(model: nn.Module) -> DistributedDataParallel | None:
    """Returns the model's DDP, which may be inside a wrapper such as torch.compile's."""
    return next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)


def start_hook(
    optimizer: ShardedMars, model: nn.Module, **flags: Any
) -> DistributedDataParallel | None:
    """Registers the hook on `model`'s DDP, and returns that.

    Where it cannot, `flags` make that an error. Without any it warns, and DDP does the averaging.
    """
    ddp = ddp_in(model)
    if not dist.is_initialized() or (ddp.process_group if ddp else dist.group.WORLD).size() == 1:  # type: ignore[union-attr]
        return None
    if ddp is None:
        if flags:
            raise ValueError(f"{', '.join(flags)} needs a model under DDP")
        return None
    ours, name = hook_of(ddp), ddp_compat.comm_hook(ddp)
    if ours is None and name is not None and "post_localSGD" in name:
        raise ValueError(
            "under post-local SGD the ranks' gradients differ, so they cannot share the "
            "optimizer's state. Use Mars."
        )
    try:
        if ours is None and name is not None:
            raise ValueError(f"DDP already has the comm hook {name}.")
        if flags or ours is None or not ours.serves(optimizer):
            optimizer.unregister_ddp()
            optimizer.register_ddp(ddp, **flags)
    except ValueError as error:
        if flags:
            raise ValueError(f"cannot register the hook with {flags}: {error}") from error
        warnings.warn(
            "ShardedMars goes on without its hook, which takes more traffic and needs DDP to give "
            f"every rank the same gradients. The reason: {error}",
            stacklevel=2,
        )
        return None
    return ddp


def overridden(
    names: Sequence[str], owners: Iterable[Any], ddp: DistributedDataParallel
) -> set[str]:
    """Returns the hooks that an owner defines on any rank. A logger is often on rank 0 alone."""
    ours = {
        name
        for owner in owners
        for name in names
        if getattr(getattr(owner, name), "__qualname__", "") not in [f"{b}.{name}" for b in BASES]
    }
    return set().union(*gather_objects(ours, [ddp.process_group], list(ddp.parameters())).values())


def preceded_by(action: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that runs `action`, and then `method`."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        action()
        return method(*args, **kwargs)

    return wrapped


def run_before(owner: Any, name: str, action: Callable[[], None]) -> AbstractContextManager:
    """Returns a context in which each call of this method of `owner` first runs `action`."""
    return patch.object(owner, name, preceded_by(action, getattr(owner, name)))


def mmap_loads(*names: str) -> AbstractContextManager:
    """Returns a context in which torch.load maps files of these names into the CPU's memory.

    The frameworks would read all of the state onto every GPU. From a map, a rank copies only its
    shard, and the ranks of a node share the pages.
    """
    load = torch.load

    def mapped(f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, (str, Path)) and Path(f).name in names:
            kwargs = {"mmap": True, **kwargs, "map_location": "cpu"}
        return load(f, *args, **kwargs)

    return patch.object(torch, "load", mapped)


def finish(optimizer: ShardedMars) -> None:
    """Leaves a plain model with no gather pending, which can be moved, exported or wrapped anew."""
    optimizer.zero_grad()
    optimizer.unregister_ddp()


def consolidate(optimizer: ShardedMars, writes: bool) -> None:
    """Makes state_dict() full on rank 0 and on each rank that `writes`. Call it on all."""
    optimizer.consolidate_state_dict(dist.get_rank() if writes and dist.is_initialized() else 0)
