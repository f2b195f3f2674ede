"""Keeps track of every DDP module, since without register_ddp nobody gives us one."""

import itertools
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_mars.compat import ddp as ddp_compat
from dist_mars.compat import introspection
from dist_mars.primitives.strides import is_dense

_BUILT: weakref.WeakKeyDictionary[DistributedDataParallel, int] = weakref.WeakKeyDictionary()
_FROZEN: weakref.WeakKeyDictionary[DistributedDataParallel, set[int]] = weakref.WeakKeyDictionary()
_STRIDES: weakref.WeakKeyDictionary[DistributedDataParallel, dict] = weakref.WeakKeyDictionary()
WATCHERS: weakref.WeakSet = weakref.WeakSet()  # told of each new one, before it reads `.grad`
now = itertools.count().__next__  # a clock that only tells which of two things came later


def live(since: int = -1) -> list[DistributedDataParallel]:
    return [ddp for ddp, built in _BUILT.items() if built > since and "reducer" in vars(ddp)]


def averaged_by(ddp: DistributedDataParallel) -> list[Tensor]:
    """Returns the parameters that `ddp` averages: never one that was frozen when it was built."""
    frozen = _FROZEN.get(ddp, ())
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
        then = _STRIDES[ddp].get(id(param), now := _strides_in_bucket(param))
        if param.requires_grad and then != now:
            raise ValueError(
                f"the strides of {name!r} have changed since DDP was built, which would scramble "
                "its gradient in the hook. Write new values with copy_(), and choose the memory "
                "format before you wrap the model."
            )


def _strides_in_bucket(param: Tensor) -> tuple[int, ...] | None:
    """Returns the strides of a dense parameter that is not contiguous, and else None."""
    strided = not nn.parameter.is_lazy(param) and param.layout is torch.strided
    return param.stride() if strided and not param.is_contiguous() and is_dense(param) else None


def note(ddp: DistributedDataParallel, module: nn.Module) -> None:
    """Records what DDP settles as it is built, and does not show afterwards."""
    if ddp in _BUILT:
        return
    _BUILT[ddp] = now()
    _FROZEN[ddp] = {id(param) for param in module.parameters() if not param.requires_grad}
    _STRIDES[ddp] = {id(param): _strides_in_bucket(param) for param in module.parameters()}
    introspection.STRIDES_IN_DDP.update({p: _STRIDES[ddp][id(p)] for p in module.parameters()})


def _on_submodule(module: nn.Module, name: str, submodule: nn.Module) -> None:
    if isinstance(module, DistributedDataParallel) and name == "module":
        note(module, submodule)
        for watcher in list(WATCHERS):
            watcher.before_wrapping(submodule)


nn.modules.module.register_module_module_registration_hook(_on_submodule)
if dist.is_available() and dist.is_initialized():  # else there cannot be one yet
    for _earlier in introspection.instances(DistributedDataParallel):
        note(_earlier, _earlier)
        del _earlier  # or it would live for ever
