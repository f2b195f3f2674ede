"""Allocates and initializes a model that was built on the meta device, and may be sharded."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle


def matrices_on_meta() -> RemovableHandle:
    """Returns a context that puts new matrices on meta. Buffers and vectors keep their values."""

    def to_meta(module: nn.Module, name: str, param: Any) -> Any:
        if param.ndim < 2 or param.is_meta:
            return None
        return nn.Parameter(param.to("meta"), param.requires_grad)

    return register_module_parameter_registration_hook(to_meta)


def allocate(model: nn.Module, device: torch.device | str) -> None:
    """Allocates the meta parameters, as NaN. `to_empty` would undo ties and wipe buffers."""
    real = {
        param: nn.Parameter(torch.full_like(param, math.nan, device=device), param.requires_grad)
        for param in model.parameters()
        if param.is_meta
    }
    named = model.named_parameters(remove_duplicate=False)
    model.load_state_dict({name: real[p] for name, p in named if p in real}, False, assign=True)


def tied_names(model: nn.Module) -> dict[str, str]:
    """Maps each further name of a shared parameter to its first name."""
    first = {param: name for name, param in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[param] for name, param in named if first[param] != name}


def full_tensor(param: Tensor) -> Tensor:
    """Returns the full tensor on the CPU. For a sharded parameter, every rank has to call it."""
    param = param.detach()
    if isinstance(param, DTensor):
        param = param.to(param.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return param.cpu()


def assign(param: Tensor, value: Tensor) -> None:
    """Copies this rank's shard of the full tensor `value` into `param`."""
    param = param.detach()
    if isinstance(param, DTensor):
        value = distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
        param, value = param.to_local(), value.to_local()
    param.copy_(value)


@torch.no_grad()
def init_weights(model: nn.Module, seed: int) -> None:
    """Initializes each module with the model's `_init_weights`, seeded by the module's name.

    So the weights do not depend on the random numbers that building the model drew. Children go
    first, as in transformers, since a parent may overwrite their weights."""
    drawn: set[Tensor] = set()

    def draw(module: nn.Module, name: str, owner: Any) -> None:
        if hasattr(module, "_init_weights"):  # each model inside a composite one has its own rules
            owner = module
        for child_name, child in module.named_children():
            draw(child, f"{name}.{child_name}".lstrip("."), owner)
        own = set(module.parameters(recurse=False))
        if own and own <= drawn:  # a tied head keeps the embedding's values
            return
        drawn.update(own)
        digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
        torch.manual_seed(int.from_bytes(digest[:8], "little"))
        with _FullParameters():
            owner._init_weights(module)

    draw(model, "", model)


class _FullParameters(TorchFunctionMode):
    """A mode that swaps each parameter for its full CPU tensor, and copies shards back at exit.

    Initialization then draws the same numbers under any sharding, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self._used: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = {key: self._to_full(value) for key, value in (kwargs or {}).items()}
        return func(*self._to_full(args), **options)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        while self._used:
            assign(*self._used.popitem()[1])

    def _to_full(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._to_full, value))
        if not isinstance(value, nn.Parameter):
            return value
        if id(value) not in self._used:
            self._used[id(value)] = value, full_tensor(value)
        return self._used[id(value)][1]
