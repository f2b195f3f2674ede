"""A model's parameters, each with the layer that holds it and the modules around that."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from dist_mars.compat import private


class Place(NamedTuple):
    """Where a parameter is found. A tied one has several."""

    name: str
    param: Tensor
    module: nn.Module  # holds the parameter
    label: str  # "qkv", both for a layer's `qkv.weight` and for a bare parameter `qkv`
    owner: nn.Module  # has `label` as an attribute

    @property
    def is_bare(self) -> bool:
        return self.owner is self.module and bool(self.label)

    @property
    def is_conv(self) -> bool:
        has_kernel = hasattr(self.module, "kernel_size") and "weight" in self.name
        return self.param.ndim > 2 and has_kernel

    @property
    def is_linear(self) -> bool:
        return self.param.ndim == 2 and (isinstance(self.module, nn.Linear) or self.is_gpt2_linear)

    @property
    def is_gpt2_linear(self) -> bool:
        return is_a(self.module, r"^transformers\..*\.Conv1D$")

    @property
    def has_inputs_first(self) -> bool:
        """torch's convolutions say whether they are transposed ones."""
        return self.is_gpt2_linear or (
            self.is_conv and getattr(self.module, "transposed", 0) is True
        )


def unwrapped(module: nn.Module) -> nn.Module:
    parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    inner = module.get_submodule("module") if parallel else private.wrapped_module(module)
    return module if inner is None else unwrapped(inner)


def children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: unwrapped(child) for name, child in module.named_children()}


def places_in(
    module: nn.Module, prefix: str = "", parent: nn.Module | None = None
) -> Iterator[Place]:
    def place(path: str, param: Tensor, attribute: str) -> Place:
        if attribute != "weight":
            return Place(prefix + path, param, module, attribute, module)
        label = prefix[:-1].rpartition(".")[2]
        return Place(prefix + path, param, module, label, module if parent is None else parent)

    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        yield place(name, param, name)
    for name, child in children(module).items():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):  # as LoRA keeps its tables
            for key, param in child.named_parameters(remove_duplicate=False):
                yield place(f"{name}.{key}", param, name)
            continue
        for found in places_in(child, f"{prefix}{name}.", module):
            # What weight_norm and its like make a weight from stands for that weight.
            path = found.name.removeprefix(prefix)
            made = re.fullmatch(r"parametrizations\.(\w+)\.original\d*", path)
            is_source = made and not is_vector(found.param)
            yield place(path, found.param, made[1]) if made and is_source else found


def is_vector(param: Tensor) -> bool:
    """Also if it is shaped to broadcast."""
    return sum(size > 1 for size in param.shape) < 2


def is_a(module: nn.Module, pattern: str) -> bool:
    """By name, so that no library is imported. FSDP2 swaps a module's class for a subclass."""
    return any(re.search(pattern, f"{c.__module__}.{c.__name__}") for c in type(module).__mro__)
