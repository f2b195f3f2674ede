"""Atomic writes and file locks, so that neither a crash nor a second writer corrupts a file."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from dist_mars.train.errors import TrainError


@contextmanager
def replacing(path: Path, partial: Path | None = None, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yields a temporary file, `partial`, which atomically replaces `path` on success."""
    partial = partial or path.with_name(f"{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # a link left there would be followed
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_file(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock(path: Path, stack: ExitStack, busy: str | None = None) -> bool:
    """Locks `path` until `stack` closes. Returns False if the file system has no locks.

    If another process holds it, this waits, or raises `TrainError(busy)` if `busy` is given."""
    try:
        # A SoftFileLock would outlive a crashed node. The file is kept, as it marks a run folder.
        stack.enter_context(FileLock(path, blocking=busy is None, preserve_lock_file=True))
    except Timeout:
        raise TrainError(busy) from None
    except OSError as error:
        if error.filename:
            raise
        return False
    return True
