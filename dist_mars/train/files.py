"""Keeps a crash, or a second writer, from spoiling a file."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from dist_mars.train.errors import TrainError


@contextmanager
def replacing(path: Path, partial: Path | None = None, mode: int = 0o666) -> Iterator[BinaryIO]:
    """The file appears whole, or the old one stays. Until then it is called `partial`."""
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
    """A file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock(path: Path, stack: ExitStack, busy: str | None = None) -> bool:
    """Holds it until `stack` closes. False on a file system without locks, as clusters have."""
    try:
        # A soft lock would outlive a lost node. The file stays, since it marks a run folder.
        stack.enter_context(FileLock(path, blocking=busy is None, preserve_lock_file=True))
    except Timeout:
        raise TrainError(busy) from None
    except OSError as error:
        if error.filename:
            raise
        return False
    return True
