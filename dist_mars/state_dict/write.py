"""Writes a state dict, and guards against saving one rank's shard as if it were all."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.compat import introspection, private
from dist_mars.mesh.shard import full_tensor
from dist_mars.state_dict.format import drop_later_defaults, version_for

SAVED_A_SHARD = (
    "a checkpoint was written with only this rank's shard of the optimizer's state, and cannot be "
    "resumed from. Call consolidate_state_dict() or full_state_dict() on every rank, and save "
    "that state dict and not the optimizer, or use torch.distributed.checkpoint. Under the Hugging "
    "Face Trainer, Lightning or accelerate, dist_mars.integrations does that. For a file from each "
    "rank, save shard_state_dict()."
)


class SaveGuard:
    """Records that a shard of an optimizer's state was pickled."""

    _saved_a_shard = False

    def take_error(self) -> str | None:
        """Returns the error, once, if a shard was pickled."""
        found = self._saved_a_shard or _UNKNOWN._saved_a_shard
        self._saved_a_shard = _UNKNOWN._saved_a_shard = False
        return SAVED_A_SHARD if found else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SaveGuard)  # so that tree_map can pair two optimizers' entries

    def __hash__(self) -> int:
        return 0

    def watch(self, state: Mapping[Any, Any]) -> dict[Any, Any]:
        """Returns `state` with entries that report. Wrappers rebuild the dict around them."""
        return {k: ShardOfState(v, self) if _is_shard(v) else v for k, v in state.items()}


_UNKNOWN = SaveGuard()  # for an entry that was rebuilt from its class alone


class ShardOfState(dict):
    """A parameter's entry on one rank. Pickled alone, it cannot be resumed from."""

    def __init__(self, entry: Any = (), guard: SaveGuard | None = None) -> None:
        super().__init__(entry)
        self.guard = guard or _UNKNOWN

    def __reduce_ex__(self, protocol: Any) -> Any:
        # To raise here would lose the weights too: torch.save has emptied the older file.
        if _is_shard(self) and not introspection.calling_module(*introspection.TRANSFERS):
            if not self.guard._saved_a_shard:
                warnings.warn(SAVED_A_SHARD, stacklevel=2)
            self.guard._saved_a_shard = True
        return OrderedDict, (), None, None, iter(self.items())  # which weights_only can read

    def __copy__(self) -> "ShardOfState":
        return ShardOfState(self, self.guard)

    def __deepcopy__(self, memo: dict) -> "ShardOfState":
        return ShardOfState(deepcopy(dict(self), memo), self.guard)


private.register_dict_class(ShardOfState, "guard")


def _is_shard(entry: Any) -> bool:
    values = entry.values() if isinstance(entry, dict) else ()
    return any(isinstance(value, DTensor) and value.device_mesh.size() > 1 for value in values)


def write_entries(state: Mapping[Any, Any], for_dcp: bool) -> dict[Any, Any]:
    """Returns `state` as it is stored. `for_dcp` says that get_state_dict is asking."""
    is_sharded = any(isinstance(value, DTensor) for value in private.leaves(state))

    def entry(values: Any) -> Any:
        remainder = values.get("remainder") if isinstance(values, dict) else None
        if (is_sharded or for_dcp) and remainder is not None and remainder.dtype == torch.int16:
            return values | {"remainder": remainder.int()}  # neither NCCL nor gloo has int16
        return values

    return {key: entry(values) for key, values in state.items()}


def write_group(group: dict[str, Any], for_dcp: bool) -> None:
    drop_later_defaults(group)
    group["format_version"] = version_for(group)
    # torch's helpers cannot gather or offload a dtype. No load reads it, and version 1 takes None.
    if group.get("state_dtype") and for_dcp:
        group["state_dtype"] = "int8" if str(group["state_dtype"]).endswith("int8") else None


def move_to_fresh_memory(state: MutableMapping[Tensor, dict[str, Any]]) -> None:
    """Replaces the state with a copy, and so leaves the present tensors to their other users."""

    def fresh(value: Any) -> Any:
        if isinstance(value, DTensor):
            local = private.local(value).clone()
            return private.dtensor_around(local, value.device_mesh, value.placements, value)
        return value.clone() if isinstance(value, Tensor) else value

    for param in list(state):
        state[param] = {key: fresh(value) for key, value in state[param].items()}


def gather_state(value: Any, keep: bool) -> Any:
    """Returns `value` with full CPU tensors, or with None for them unless `keep` is set."""
    if isinstance(value, dict):
        return {key: gather_state(item, keep) for key, item in value.items()}
    if isinstance(value, DTensor):
        value = full_tensor(value)
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True) if keep else None
    return value
