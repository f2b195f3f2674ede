"""Reads a checkpoint's tensors without running pickled code, as it may be somebody else's."""

import dataclasses
import enum
import io
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from dist_mars.train.checkpoints.manifest import FILE
from dist_mars.train.errors import TrainError, first_line

_RECORDS = "torch.distributed.checkpoint.metadata"
_OTHERS = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


class Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder, path = folder, folder / ".metadata"
        stored = io.BytesIO(path.read_bytes())
        try:
            self.metadata: Metadata = _Unpickler(stored).load()
            files = {item.relative_path for item in self.metadata.storage_data.values()}
            if strange := [name for name in files if not FILE.fullmatch(name)]:
                raise pickle.UnpicklingError(f"it points to {strange[0]!r:.80}")
        except pickle.UnpicklingError as error:
            raise TrainError(f"{path} is refused, as {error}; use another checkpoint") from None
        except Exception as error:  # the file passed its checksum, so it is not damaged
            raise TrainError(
                f"torch {torch.__version__} cannot read {path} ({error!s:.200}). A newer release "
                "has probably written it; upgrade torch"
            ) from None

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self.metadata

    def weights(self) -> dict[str, TensorStorageMetadata]:
        """Returns the shape and the dtype of each of the model's tensors."""
        return {
            key.removeprefix("model."): entry
            for key, entry in self.metadata.state_dict_metadata.items()
            if key.startswith("model.") and isinstance(entry, TensorStorageMetadata)
            if not is_extra_state(key)
        }

    def read(self, keys: list[str]) -> dict[str, Any]:
        """Returns the full values of these flattened keys, without the help of other ranks."""
        values: dict[str, Any] = dict.fromkeys(keys)
        for key in keys:
            if isinstance(entry := self.metadata.state_dict_metadata[key], TensorStorageMetadata):
                values[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
        self.load(values, alone=True)
        return values

    def load(self, state: dict[str, Any], alone: bool = False) -> None:
        """Loads into `state` in place. Every rank has to call it, unless `alone` is set."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")  # with `alone`
                dcp.load(state, storage_reader=self, planner=_Planner(), no_dist=alone)
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if isinstance(cause, OSError | TrainError):
                raise cause from None
            why = f"{first_line(cause):.200}; use another checkpoint"
            raise TrainError(f"cannot load {self.folder}: {why}") from None


def is_extra_state(key: str) -> bool:
    return "_extra_state" in key.split(".")


def load_plain_data(file: io.BytesIO, what: str) -> Any:
    """Unpickles through torch's allow-list. Tensors from a GPU go to this rank's, if it has one."""

    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location != "cpu" and torch.cuda.is_initialized() else storage

    try:
        return torch.load(file, place, weights_only=True)
    except pickle.UnpicklingError as error:
        advice = "use another checkpoint"
        if found := re.search(r"GLOBAL (\S+) was not an allowed", str(error)):
            advice = (
                f"if you trust {found[1]:.80}, allow it with torch.serialization.add_safe_globals "
                "in your model's module"
            )
        raise TrainError(f"{what} is more than plain data; {advice}") from None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _OTHERS:
            return super().find_class(module, name)
        if (module, name) == ("builtins", "getattr"):  # how some Pythons pickle an enum's member
            return _enum_member
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == _RECORDS and name.isidentifier():
            found = super().find_class(module, name)
            if dataclasses.is_dataclass(found) or isinstance(found, enum.EnumMeta):
                return found
        raise pickle.UnpicklingError(f"it would run {f'{module}.{name}'!r:.80}")


def _enum_member(cls: Any, name: str) -> enum.Enum:
    """Stands in for getattr, with which some releases of Python pickle an enum's members."""
    if not isinstance(cls, enum.EnumMeta) or name not in cls.__members__:
        raise pickle.UnpicklingError("it would run 'builtins.getattr'")
    return cls[name]


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        """Refuses a value that is not plain data, which torch would unpickle without a check."""
        load_plain_data(value, read_item.dest_index.fqn)
        value.seek(0)
        super().load_bytes(read_item, value)
