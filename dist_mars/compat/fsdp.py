"""Every use of FSDP2's private names."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dist_mars.compat import introspection


def all_modules() -> list[Any]:
    """Returns every module that fully_shard has been applied to."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    return [module for module in _module_state_mapping if isinstance(module, FSDPModule)]


class Gradient(NamedTuple):
    """One parameter's place in the flat buffer that FSDP2 reduces."""

    param: Tensor
    shape: torch.Size  # of this rank's shard, with any padding that lies inside it
    padded_numel: int


class ParamGroup:
    """The parameters that one call of fully_shard has taken."""

    def __init__(self, group: Any) -> None:
        self._group, self.device = group, group.device
        self.params: list[Tensor] = [param.sharded_param for param in group.fsdp_params]
        replicas = getattr(group.mesh_info, "replicate_process_group", None)
        self.replicas: Any = replicas.group if isinstance(replicas, _Redirected) else replicas

    def set_all_reduce(
        self, function: Callable[[Tensor, list[Gradient], bool], None] | None
    ) -> None:
        """Makes `function(buffer, gradients, average)` the all-reduce between the replicas.

        FSDP2's public hook runs only after its own all-reduce. Given another group, it still
        decides when to reduce, and how to divide.
        """
        self._group.mesh_info = info = copy.copy(self._group.mesh_info)
        info.replicate_process_group = (
            _Redirected(self.replicas, function) if function else self.replicas
        )


def param_groups(model: nn.Module) -> list[ParamGroup]:
    found = {}
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state: Any = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None)
            found.update(dict.fromkeys([state._fsdp_param_group] if groups is None else groups))
    return [ParamGroup(group) for group in found if group]


class _Redirected:
    """Stands in for a process group, and passes its all-reduce to a function."""

    def __init__(self, group: dist.ProcessGroup, function: Callable[..., None]) -> None:
        self.group, self._function = group, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)

    def allreduce(self, tensors: list[Tensor], options: Any) -> None:
        # Only FSDP2's own list says which parameters had a gradient, and in what order.
        gradients = []
        for p in introspection.caller_variable("foreach_reduce", "fsdp_params"):
            padded = p.padded_sharded_param_size
            shape = padded if p.fsdp_placement.dim else p.sharded_size
            gradients.append(Gradient(p.sharded_param, shape, padded.numel()))
        if sum(gradient.padded_numel for gradient in gradients) != tensors[0].numel():
            raise RuntimeError("register_fsdp does not know this release's layout of gradients")
        self._function(tensors[0], gradients, options.reduceOp == dist.ReduceOp.AVG)
