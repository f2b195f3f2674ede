"""Writes a state dict."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.compat import private
from dist_mars.mesh.shard import full_tensor
from dist_mars.state_dict.format import is_quantized, version_for, without_later_defaults


def write_entries(state: Mapping[Any, Any], for_dcp: bool) -> dict[Any, Any]:
    """Widens int16 remainders where collectives may send them: in shards, and for DCP."""
    is_sharded = any(isinstance(value, DTensor) for value in private.leaves(state))

    def entry(values: Any) -> Any:
        remainder = values.get("remainder") if isinstance(values, dict) else None
        if (is_sharded or for_dcp) and remainder is not None and remainder.dtype == torch.int16:
            return values | {"remainder": remainder.int()}  # neither NCCL nor gloo has int16
        return values

    return {key: entry(values) for key, values in state.items()}


def write_group(group: dict[str, Any], for_dcp: bool) -> dict[str, Any]:
    """Returns a copy of `group` with its format_version, and without newer options left unset."""
    group = without_later_defaults(group)
    group["format_version"] = version_for(group)
    # torch's helpers cannot gather or offload a dtype. A load keeps the live state_dtype, so only
    # "int8", which decides the version, has to be stored.
    if group.get("state_dtype") and for_dcp:
        group["state_dtype"] = "int8" if is_quantized(group) else None
    return group


def move_to_fresh_memory(state: MutableMapping[Tensor, dict[str, Any]]) -> None:
    """Replaces the state with a copy, and so leaves the present tensors to their other users."""

    def fresh(value: Any) -> Any:
        if isinstance(value, DTensor):
            local = private.local(value).clone()
            return private.dtensor_around(local, value.device_mesh, value.placements, value)
        return value.clone() if isinstance(value, Tensor) else value

    for param in list(state):
        state[param] = {key: fresh(value) for key, value in state[param].items()}


def gather_state(stored: dict[str, Any], keep: bool) -> dict[str, Any]:
    """All-gathers `stored`. Returns a copy with full CPU tensors if `keep` is set, and else {}."""

    def gather(value: Tensor) -> Any:
        full = full_tensor(value) if isinstance(value, DTensor) else value
        return full.detach().to("cpu", copy=True) if keep else None

    gathered = private.map_tensors(gather, stored)
    return gathered if keep else {}
