"""Caches tokenized corpora and other slow results, keyed by their files' sizes and times."""

import errno
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from dist_mars.train.errors import TrainError
from dist_mars.train.files import lock, replacing

VERSION = 2
_OWN_NAME = re.compile(r"[0-9a-f]{24}\.(tokens|json|lock|[0-9a-f]{32}\.partial)")


def cache_folder(cache_dir: str | None) -> Path:
    if cache_dir:
        return Path(cache_dir).expanduser()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dist_mars").expanduser()
    with suppress(OSError):  # it may hold copies that version 0.1 left open to everyone
        folder.chmod(folder.stat().st_mode & 0o700)
    return folder


def is_cache_file(path: Path, folder: Path) -> bool:
    return bool(_OWN_NAME.fullmatch(path.name)) and path.parent.resolve() == folder.resolve()


def cache_entry(folder: Path, paths: list[Path], *settings: str | None) -> Path:
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    key = hashlib.sha256(json.dumps([VERSION, stamps, settings]).encode()).hexdigest()
    return folder / f"{key[:24]}.tokens"


def cached(entry: Path, work: Callable[[], Any]) -> Any:
    """Returns the cached result of `work`. The first rank computes it while the others wait."""
    # Looked for before the lock is taken, since a warm cache may be read-only.
    if (result := _stored_result(entry)) is not None:
        return result
    try:
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise TrainError(f"cannot make {entry.parent}: {error}; set data.cache_dir") from None
    try:
        with ExitStack() as stack:
            alone = lock(entry.with_suffix(".lock"), stack)
            if (result := _stored_result(entry)) is None:
                if alone:  # a rank that was killed may have left most of a corpus
                    for leftover in entry.parent.glob(f"{entry.stem}.*.partial"):
                        leftover.unlink(missing_ok=True)
                result = work()
                with writing(entry.with_suffix(".json")) as file:
                    file.write(json.dumps(result).encode())
            return result
    except OSError as error:
        denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        if not (denied and entry.stem in str(error.filename)):
            raise
        raise TrainError(
            f"{entry.parent} lacks this corpus and cannot be written ({error.strerror}); "
            "set data.cache_dir"
        ) from None


def writing(entry: Path) -> AbstractContextManager[BinaryIO]:
    """Opens a cache file for an atomic write. It is private, as tokens reveal the text.

    The temporary name is unique, since without file locks several ranks write at once."""
    return replacing(entry, entry.with_suffix(f".{uuid.uuid4().hex}.partial"), 0o600)


def _stored_result(entry: Path) -> Any:
    try:
        result = json.loads(entry.with_suffix(".json").read_text())
        return result if "bytes" not in result or entry.stat().st_size == result["bytes"] else None
    except (OSError, ValueError, TypeError):
        return None  # absent or damaged: make it again
