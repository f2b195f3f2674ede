"""Decompresses files as they are read. Only this imports pyarrow, which is optional."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from dist_mars.train.errors import TrainError, first_line

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
BUFFER_BYTES = 1 << 18


@contextmanager
def unpacked(file: BufferedReader) -> Iterator[BufferedReader]:
    if compression := COMPRESSIONS.get(Path(file.name).suffix.lower()):
        with arrow_reading(file.name, compression) as pyarrow:
            yield BufferedReader(pyarrow.input_stream(file, compression), BUFFER_BYTES)
    else:
        yield file


@contextmanager
def arrow_reading(path: str, form: str) -> Iterator[Any]:
    """Yields `pyarrow`, and turns its complaints about `path` into one line."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise TrainError(f"{path}: {form} needs: pip install pyarrow") from None
    try:
        yield pyarrow
    except (OSError, pyarrow.ArrowException) as error:
        if getattr(error, "errno", None):  # a file system error, which a retry may fix
            raise
        cause = first_line(error)
        if "too much memory" in cause:
            cause = "its window is over 128 MiB; unpack it with zstd -d --long=31 --rm"
        raise TrainError(f"{path}: cannot be read as {form}: {cause}") from None
