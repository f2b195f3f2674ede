"""Lists a model's parameters, each with the layer that holds it and that layer's parent."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from dist_mars.compat import private


class ParamInfo(NamedTuple):
    """A parameter and where it is in the model. A tied parameter has several of these."""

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
        """Returns whether the layer stores its weight as (inputs, outputs, ...)."""
        transposed_conv = self.is_conv and getattr(self.module, "transposed", 0) is True
        return self.is_gpt2_linear or transposed_conv


def unwrap(module: nn.Module) -> nn.Module:
    parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    inner = module.get_submodule("module") if parallel else private.wrapped_module(module)
    return module if inner is None else unwrap(inner)


def children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: unwrap(child) for name, child in module.named_children()}


def walk_params(
    module: nn.Module, prefix: str = "", parent: nn.Module | None = None
) -> Iterator[ParamInfo]:
    def describe(path: str, param: Tensor, attribute: str) -> ParamInfo:
        if attribute != "weight":
            return ParamInfo(prefix + path, param, module, attribute, module)
        label = prefix[:-1].rpartition(".")[2]
        return ParamInfo(prefix + path, param, module, label, module if parent is None else parent)

    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        yield describe(name, param, name)
    for name, child in children(module).items():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):  # as LoRA keeps its embeddings
            for key, param in child.named_parameters(remove_duplicate=False):
                yield describe(f"{name}.{key}", param, name)
            continue
        for found in walk_params(child, f"{prefix}{name}.", module):
            # The source tensor of a parametrization, such as weight_norm, counts as the weight.
            path = found.name.removeprefix(prefix)
            made = re.fullmatch(r"parametrizations\.(\w+)\.original\d*", path)
            is_source = made and not is_vector(found.param)
            yield describe(path, found.param, made[1]) if made and is_source else found


def is_vector(param: Tensor) -> bool:
    """Returns whether at most one dimension is above 1, as in a vector shaped to broadcast."""
    return sum(size > 1 for size in param.shape) < 2


def is_a(module: nn.Module, pattern: str) -> bool:
    """Matches `pattern` against the module's class and its bases, without importing a library."""
    return any(re.search(pattern, f"{c.__module__}.{c.__name__}") for c in type(module).__mro__)
