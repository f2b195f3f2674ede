"""Stores what modules return from `get_extra_state`, as one `torch.save` of each rank.

DCP would flatten it, and then load only the keys and shapes that a newly built model has.
"""

import io
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dist_mars.train.checkpoints.reader import Reader, is_extra_state, load_plain_data
from dist_mars.train.errors import TrainError


def split_extra_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's entries for a model's state dict, with the extra state as bytes."""
    entries = {"model": state}
    if extra := {name: state.pop(name) for name in list(state) if is_extra_state(name)}:
        packed = torch.frombuffer(bytearray(_serialize(extra)), dtype=torch.uint8)
        entries["extra_state"] = {str(dist.get_rank()): packed}
    return entries


def load_extra_state(model: nn.Module, reader: Reader) -> dict[str, Any]:
    """Returns the model's extra state under its keys, with the stored values where they exist."""
    own = {name: value for name, value in model.state_dict().items() if is_extra_state(name)}
    stored = read_extra_state(reader, dist.get_rank())
    extra = load_plain_data(io.BytesIO(stored), f"extra state in {reader.folder}") if stored else {}
    if unknown := extra.keys() - own.keys():
        raise TrainError(f"{reader.folder} is of another model: {min(unknown)} is absent here")
    return own | extra


def read_extra_state(reader: Reader, rank: int = 0) -> bytes | None:
    """Returns a rank's extra state as `torch.save` wrote it. New ranks get an earlier rank's."""
    paths = reader.metadata.planner_data
    if ranks := sum(path[0] == "extra_state" for path in paths.values()):
        (packed,) = reader.read([f"extra_state.{rank % ranks}"]).values()
        return packed.numpy().tobytes()
    # Until version 0.2, DCP flattened it among the weights.
    keys = [key for key, path in paths.items() if path[0] == "model" and is_extra_state(key)]
    leaves = {paths[key][1:]: value for key, value in reader.read(keys).items()} if keys else {}
    return _serialize(_nest(leaves)) if leaves else None


def _serialize(extra: dict[str, Any]) -> bytes:
    torch.save(extra, buffer := io.BytesIO())
    return buffer.getvalue()


def _nest(leaves: dict[tuple, Any]) -> Any:
    """Rebuilds dicts and lists from the paths of their leaves. Only a list has integer keys."""
    if () in leaves:
        return leaves[()]
    parts: dict[Any, dict] = {}
    for (key, *rest), value in leaves.items():
        parts.setdefault(key, {})[tuple(rest)] = value
    nested = {key: _nest(part) for key, part in parts.items()}
    return [nested[index] for index in sorted(nested)] if 0 in nested else nested
