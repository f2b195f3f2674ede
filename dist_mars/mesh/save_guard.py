"""Notices when one rank's shard of an optimizer's state is pickled as if it were all of it.

Every copy of a DTensor still refers to its DeviceMesh. So the state lies on a marked copy of the
mesh, by which pickle's hook for DTensors knows it. The model's own DTensors keep the original.
"""

import contextlib
import copyreg
import gc
import io
import os
import sys
import warnings
from collections import OrderedDict
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from dist_mars.compat import introspection, private

SAVED_A_SHARD = (
    "a checkpoint was written with only this rank's shard of the optimizer's state, and cannot be "
    "resumed from. Call consolidate_state_dict() or full_state_dict() on every rank, and save "
    "that state dict and not the optimizer, or use torch.distributed.checkpoint. Under the Hugging "
    "Face Trainer, Lightning or accelerate, dist_mars.integrations does that. For a file from each "
    "rank, save shard_state_dict()."
)

PICKLED_SHARD = "pickled_shard"
_WATCHED = WeakIdKeyDictionary()  # by the original mesh
_UNREPORTED: list[Finalize] = []  # fails the process at exit, unless a step raises first


class _WatchedMesh(DeviceMesh):
    """Is not `==` to the original, or DTensor's cache could give a result the one for the other.

    It is not `!=` either, which is what DTensor asks before it mixes two tensors in an operation.
    """

    __hash__ = DeviceMesh.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is _WatchedMesh and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not super().__eq__(other)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return DeviceMesh  # so that it is pickled as one

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _copy_as(DeviceMesh, self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> DeviceMesh:
        return self


def watched(mesh: DeviceMesh) -> DeviceMesh:
    """Returns the copy of `mesh` on which the state lies."""
    if mesh.size() == 1 or type(mesh) is _WatchedMesh:
        return mesh
    if mesh not in _WATCHED:
        _WATCHED[mesh] = _copy_as(_WatchedMesh, mesh)
    return _WATCHED[mesh]


def unwatched(value: Any) -> Any:
    """Returns a tensor of the state in a form that a rank may pickle."""
    if not isinstance(value, DTensor) or type(value.device_mesh) is not _WatchedMesh:
        return value
    mesh = _copy_as(DeviceMesh, value.device_mesh)
    return private.dtensor_around(private.local(value), mesh, value.placements, value)


def _copy_as(cls: type[DeviceMesh], mesh: DeviceMesh) -> DeviceMesh:
    copy = cls.__new__(cls)
    vars(copy).update(vars(mesh))
    return copy


def _reduce(tensor: DTensor) -> Any:
    """Pickles a DTensor. For a shard of the state, it also makes the job fail later.

    To raise now would lose the weights, since torch.save has already emptied the older file.
    """
    is_state = type(tensor.device_mesh) is _WatchedMesh
    if not is_state or introspection.callers(*introspection.TRANSFERS, "copy"):
        return tensor.__reduce_ex__(2)
    if not _UNREPORTED:
        _UNREPORTED.append(Finalize(None, _fail_at_exit, exitpriority=-100))
        warnings.warn(SAVED_A_SHARD, stacklevel=2)
    # As bytes, since without our package torch.load refuses a file that has any DTensor in it.
    torch.save(unwatched(tensor), file := io.BytesIO())
    data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return OrderedDict, (), None, None, iter([(PICKLED_SHARD, data)])


copyreg.pickle(DTensor, _reduce)


def unpacked(entry: Any) -> Any:
    """Returns a stored entry with DTensors in place of any shards that were stored as bytes."""
    if not isinstance(entry, dict):
        return entry
    if PICKLED_SHARD not in entry:
        return {key: unpacked(value) for key, value in entry.items()}
    data = io.BytesIO(entry[PICKLED_SHARD].cpu().numpy().tobytes())
    return torch.load(data, map_location="cpu", weights_only=True)


def take_error() -> str | None:
    """Returns the error, once, if a shard was pickled."""
    if not _UNREPORTED:
        return None
    _UNREPORTED.pop().cancel()
    return SAVED_A_SHARD


def _fail_at_exit() -> None:
    # Python ignores an exception at this point, and only os._exit can still change the status.
    print(f"RuntimeError: {SAVED_A_SHARD}", file=sys.stderr)
    for thing in gc.get_objects():
        if issubclass(type(thing), io.IOBase):
            with contextlib.suppress(Exception):
                thing.flush()
    os._exit(1)
