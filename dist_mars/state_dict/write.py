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
from dist_mars.mesh.shard import whole
from dist_mars.state_dict.format import drop_later_defaults, version_for

SAVED_A_SHARD = (
    "a checkpoint was written with only this rank's shard of the optimizer's state, and cannot be "
    "resumed from. Call consolidate_state_dict() or full_state_dict() on every rank, and save "
    "that state dict and not the optimizer, or use torch.distributed.checkpoint. Under the Hugging "
    "Face Trainer, Lightning or accelerate, dist_mars.integrations does that. For a file from each "
    "rank, save shard_state_dict()."
)


class Saves:
    """An optimizer's note that a shard of its state was pickled."""

    _of_a_shard = False

    def problem(self) -> str | None:
        """Tells once."""
        found = self._of_a_shard or _UNKNOWN._of_a_shard
        self._of_a_shard = _UNKNOWN._of_a_shard = False
        return SAVED_A_SHARD if found else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Saves)  # so that tree_map can pair two optimizers' entries

    def __hash__(self) -> int:
        return 0

    def watched(self, state: Mapping[Any, Any]) -> dict[Any, Any]:
        """By the entries, since wrappers rebuild the dict around them."""
        return {k: ShardOfState(v, self) if _is_shard(v) else v for k, v in state.items()}


_UNKNOWN = Saves()  # for an entry that was rebuilt from its class alone


class ShardOfState(dict):
    """A parameter's entry on one rank. Pickled alone, it cannot be resumed from."""

    def __init__(self, entry: Any = (), saves: Saves | None = None) -> None:
        super().__init__(entry)
        self.saves = saves or _UNKNOWN

    def __reduce_ex__(self, protocol: Any) -> Any:
        # To raise here would lose the weights too: torch.save has emptied the older file.
        if _is_shard(self) and not introspection.in_transfer():
            if not self.saves._of_a_shard:
                warnings.warn(SAVED_A_SHARD, stacklevel=2)
            self.saves._of_a_shard = True
        return OrderedDict, (), None, None, iter(self.items())  # which weights_only can read

    def __copy__(self) -> "ShardOfState":
        return ShardOfState(self, self.saves)

    def __deepcopy__(self, memo: dict) -> "ShardOfState":
        return ShardOfState(deepcopy(dict(self), memo), self.saves)


private.register_dict_class(ShardOfState, "saves")


def _is_shard(entry: Any) -> bool:
    values = entry.values() if isinstance(entry, dict) else ()
    return any(isinstance(value, DTensor) and value.device_mesh.size() > 1 for value in values)


def written(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """`state`, by position, as it goes into a state dict."""
    spread = any(isinstance(value, DTensor) for value in private.leaves(state))
    for_collectives = spread or introspection.in_checkpoint_helper()

    def entry(values: Any) -> Any:
        remainder = values.get("remainder") if isinstance(values, dict) else None
        if for_collectives and remainder is not None and remainder.dtype == torch.int16:
            return values | {"remainder": remainder.int()}  # neither NCCL nor gloo has int16
        return values

    return {key: entry(values) for key, values in state.items()}


def write_group(group: dict[str, Any]) -> None:
    drop_later_defaults(group)
    group["format_version"] = version_for(group)
    # torch's helpers cannot gather or offload a dtype. No load reads it, and version 1 takes None.
    if group.get("state_dtype") and introspection.in_checkpoint_helper():
        group["state_dtype"] = "int8" if str(group["state_dtype"]).endswith("int8") else None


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
