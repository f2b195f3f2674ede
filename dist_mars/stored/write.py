"""What goes into a state dict."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.compat import introspection, private
from dist_mars.engine.shard import NOT_A_SHARD
from dist_mars.mesh.shard import whole
from dist_mars.stored.format import drop_later_defaults, version_for


class ShardOfState(dict):
    """The "state" of a state dict that is one rank's. Pickled alone, it cannot be resumed from."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        warnings.warn(
            "this optimizer state dict holds only this rank's shard, so a resume needs such a "
            f"file from every rank, and as many ranks. {NOT_A_SHARD}",
            stacklevel=2,
        )
        return OrderedDict, (), None, None, iter(self.items())  # which weights_only can read

    def __copy__(self) -> "ShardOfState":
        return ShardOfState(self)

    def __deepcopy__(self, memo: dict) -> "ShardOfState":
        return ShardOfState({key: deepcopy(value, memo) for key, value in self.items()})


private.register_dict_class(ShardOfState)


def written(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """`state`, by position, as it goes into a state dict."""
    spread = [value for value in private.leaves(state) if isinstance(value, DTensor)]
    for_collectives = bool(spread) or introspection.in_checkpoint_helper()

    def entry(values: Any) -> Any:
        remainder = values.get("remainder") if isinstance(values, dict) else None
        if for_collectives and remainder is not None and remainder.dtype == torch.int16:
            return values | {"remainder": remainder.int()}  # neither NCCL nor gloo has int16
        return values

    partial = any(value.device_mesh.size() > 1 for value in spread)
    return (ShardOfState if partial else dict)({key: entry(v) for key, v in state.items()})


def write_group(group: dict[str, Any]) -> None:
    drop_later_defaults(group)
    group["format_version"] = version_for(group)
    # torch's helpers cannot gather or offload a dtype. No load reads it, and version 1 takes None.
    if group.get("state_dtype") and introspection.in_checkpoint_helper():
        group["state_dtype"] = "int8" if group["state_dtype"] in (torch.int8, "int8") else None


def move_to_fresh_memory(state: MutableMapping[Tensor, dict[str, Any]]) -> None:
    """Leaves the present entries, and their tensors, to whoever else holds them."""

    def fresh(value: Any) -> Any:
        if isinstance(value, DTensor):
            part = private.local(value).clone()
            return private.dtensor_around(part, value.device_mesh, value.placements, value)
        return value.clone() if isinstance(value, Tensor) else value

    for param in list(state):
        state[param] = {key: fresh(value) for key, value in state[param].items()}


def gathered(value: Any, keep: bool) -> Any:
    """`value` with whole CPU tensors, or without any unless this rank is to `keep` them."""
    if isinstance(value, dict):
        return {key: gathered(item, keep) for key, item in value.items()}
    if isinstance(value, DTensor):
        value = whole(value)
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True) if keep else None
    return value
