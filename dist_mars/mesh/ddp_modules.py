"""Keeps track of every DDP module, since without register_ddp nobody gives us one."""

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_mars.compat import ddp as ddp_compat
from dist_mars.compat import introspection
from dist_mars.primitives.strides import is_dense


class _Record(NamedTuple):
    """What a DDP settles as it is built, and does not show afterwards. Parameters are by id."""

    time: int
    frozen: set[int]
    strides: dict[int, tuple[int, ...] | None]


_RECORDS = weakref.WeakKeyDictionary[DistributedDataParallel, _Record]()
WATCHERS: weakref.WeakSet = weakref.WeakSet()  # told of each new one, before it reads `.grad`
now = itertools.count().__next__  # a clock that only tells which of two things came later


def live(since: int = -1) -> list[DistributedDataParallel]:
    """Returns the DDPs that were built after that time, oldest first."""
    return [ddp for ddp, then in _RECORDS.items() if then.time > since and "reducer" in vars(ddp)]


def averaged_by(ddp: DistributedDataParallel) -> list[Tensor]:
    """Returns the parameters that `ddp` averages: never one that was frozen when it was built."""
    frozen = _RECORDS[ddp].frozen
    return [param for param in ddp_compat.parameters(ddp) if id(param) not in frozen]


def find_ignored(params: Sequence[Tensor]) -> str | None:
    """Returns the name of one of `params` that a DDP ignores, while it averages others of them."""
    ours = set(params)
    for ddp in live():
        if ddp.process_group.size() > 1 and not ours.isdisjoint(averaged_by(ddp)):
            for name, param in ddp_compat.ignored_parameters(ddp):
                if param in ours and type(param) is nn.Parameter:
                    return name
    return None


def check_strides(ddp: DistributedDataParallel) -> None:
    """Raises if a parameter is not laid out as its place in DDP's buckets is."""
    for name, param in ddp.module.named_parameters():
        then = _RECORDS[ddp].strides.get(id(param), present := _strides_in_bucket(param))
        if param.requires_grad and then != present:
            raise ValueError(
                f"the strides of {name!r} have changed since DDP was built, which would scramble "
                "its gradient in the hook. Write new values with copy_(), and choose the memory "
                "format before you wrap the model."
            )


def recorded_strides(param: Tensor) -> tuple[int, ...] | None:
    """Returns the strides that `param` has in the newest DDP's buckets, unless it is contiguous."""
    found = [then.strides[id(param)] for then in _RECORDS.values() if id(param) in then.strides]
    return found[-1] if found else None


def _strides_in_bucket(param: Tensor) -> tuple[int, ...] | None:
    """Returns the strides of a dense parameter that is not contiguous, and else None."""
    strided = not nn.parameter.is_lazy(param) and param.layout is torch.strided
    return param.stride() if strided and not param.is_contiguous() and is_dense(param) else None


def record(ddp: DistributedDataParallel, module: nn.Module) -> None:
    """Starts to keep track of `ddp`, which wraps `module`."""
    if ddp not in _RECORDS:
        frozen = {id(param) for param in module.parameters() if not param.requires_grad}
        strides = {id(param): _strides_in_bucket(param) for param in module.parameters()}
        _RECORDS[ddp] = _Record(now(), frozen, strides)


def _on_submodule(module: nn.Module, name: str, submodule: nn.Module) -> None:
    if isinstance(module, DistributedDataParallel) and name == "module":
        record(module, submodule)
        for watcher in list(WATCHERS):
            watcher.before_wrapping(submodule)


nn.modules.module.register_module_module_registration_hook(_on_submodule)
if dist.is_available() and dist.is_initialized():  # else there cannot be one yet
    for _earlier in introspection.instances(DistributedDataParallel):
        record(_earlier, _earlier)
        del _earlier  # or it would live for ever
