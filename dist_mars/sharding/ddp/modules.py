"""Keeps track of every DDP module, since without register_ddp nobody gives us one."""

import itertools
import weakref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_mars.compat import ddp as ddp_compat
from dist_mars.compat import introspection
from dist_mars.primitives.strides import is_dense

_BUILT: weakref.WeakKeyDictionary[DistributedDataParallel, int] = weakref.WeakKeyDictionary()
_FROZEN: weakref.WeakKeyDictionary[DistributedDataParallel, set[int]] = weakref.WeakKeyDictionary()
WATCHERS: weakref.WeakSet = weakref.WeakSet()  # told of each new one, before it reads `.grad`
now = itertools.count().__next__  # a clock that only tells which of two things came later


def live(since: int = -1) -> list[DistributedDataParallel]:
    return [ddp for ddp, built in _BUILT.items() if built > since and "reducer" in vars(ddp)]


def averaged_by(ddp: DistributedDataParallel) -> list[Tensor]:
    """Returns the parameters that `ddp` averages: never one that was frozen when it was built."""
    frozen = _FROZEN.get(ddp, ())
    return [param for param in ddp_compat.parameters(ddp) if id(param) not in frozen]


def _note(ddp: DistributedDataParallel, module: nn.Module) -> None:
    """Records what DDP settles as it is built, and does not show afterwards."""
    if ddp in _BUILT:
        return
    _BUILT[ddp] = now()
    _FROZEN[ddp] = {id(param) for param in module.parameters() if not param.requires_grad}
    for param in module.parameters():
        introspection.STRIDES_IN_DDP.pop(param, None)
        strided = not nn.parameter.is_lazy(param) and param.layout is torch.strided
        if strided and not param.is_contiguous() and is_dense(param):
            introspection.STRIDES_IN_DDP[param] = param.stride()


def _on_submodule(module: nn.Module, name: str, submodule: nn.Module) -> None:
    if isinstance(module, DistributedDataParallel) and name == "module":
        _note(module, submodule)
        for watcher in list(WATCHERS):
            watcher.before_wrapping(submodule)


nn.modules.module.register_module_module_registration_hook(_on_submodule)
if dist.is_available() and dist.is_initialized():  # else there cannot be one yet
    for _earlier in introspection.instances(DistributedDataParallel):
        _note(_earlier, _earlier)
        del _earlier  # or it would live for ever
