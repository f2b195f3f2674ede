"""Reads the documents of JSON lines and Parquet files, one at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from io import BufferedReader
from itertools import islice
from pathlib import Path

from dist_mars.train.data.streams import BUFFER_BYTES, arrow_reading, unpacked
from dist_mars.train.data.text import ADVICE, open_text
from dist_mars.train.errors import TrainError

# Without a limit, a corpus saved as one JSON array would be read whole before it is refused.
MAX_LINE_CHARS = 1 << 27
# Parsed, a value of three characters can take 70 bytes.
MAX_LINE_VALUES = 1 << 22
PARQUET_BATCH_ROWS = 128
RAW = "each line must be one JSON object; data.text_field=null reads the file as plain text"


def read_json_lines(raw: BufferedReader, field: str, encoding: str | None) -> Iterator[str]:
    # Bad bytes become surrogates and are refused below, where their line is known.
    with open_text(raw, encoding, "surrogateescape") as file:
        lines = iter(lambda: file.readline(MAX_LINE_CHARS), "")
        for number, line in enumerate(lines, start=1):
            try:
                if len(line) == MAX_LINE_CHARS:
                    raise TrainError(f"over {MAX_LINE_CHARS:,} characters long; {RAW}")
                if "\0" in line or not _is_unicode(line):
                    raise TrainError(f"not {file.encoding} text; {ADVICE}")
                # Files joined with `cat` have a byte-order mark at each seam.
                if line := line.lstrip("\ufeff").rstrip():
                    yield _document(line, field)
            except TrainError as error:
                raise TrainError(f"{raw.name}: line {number}: {error}") from None


def read_parquet(file: BufferedReader, field: str) -> Iterator[str]:
    with arrow_reading(file.name, "Parquet") as pyarrow:
        # By default pyarrow holds a whole row group, which may be the whole file.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        if field not in table.schema_arrow.names:
            raise TrainError(f"{file.name}: {_no_field(field, table.schema_arrow.names)}")
        batches = table.iter_batches(PARQUET_BATCH_ROWS, columns=[field], use_threads=False)
        cells = (cell for batch in batches for cell in batch.column(0))
        for number, cell in enumerate(cells, start=1):
            try:
                value = cell.as_py()
                # Some writers store text without marking it as such.
                yield _text(value.decode() if isinstance(value, bytes) else value, field)
            except (TrainError, UnicodeDecodeError) as error:
                raise TrainError(f"{file.name}: row {number}: {error}") from None


def check_not_json_lines(path: Path, encoding: str | None) -> None:
    """Refuses a text file whose first two lines are JSON objects."""
    with open(path, "rb") as raw, unpacked(raw) as stream:
        # Most files end here, undecoded. The bytes are those of blanks and byte-order marks.
        if not stream.peek().lstrip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff").startswith(b"{"):
            return
    with open(path, "rb") as raw, open_text(raw, encoding, "replace") as file:
        lines = (x.strip("\ufeff \t\n") for x in iter(lambda: file.readline(MAX_LINE_CHARS), ""))
        try:
            first, second = map(_object, islice(filter(None, lines), 2))
        except (TrainError, ValueError):
            return
    fields = ", ".join(map(repr, first | second))
    raise TrainError(
        f"{path}: holds JSON lines (fields: {fields:.400}), but would be read as plain text; name "
        "it .jsonl, or set data.text_field=null if that is meant"
    )


def _has_too_many_values(line: str) -> bool:
    if len(line) <= MAX_LINE_VALUES:
        return False
    line = line.replace("\\\\", "").replace('\\"', "")
    if line.count('"') > 2 * MAX_LINE_VALUES:
        return True
    return sum(map(re.sub('"[^"]*"', "", line).count, ",[{")) > MAX_LINE_VALUES


def _object(line: str) -> dict[str, object]:
    if _has_too_many_values(line):
        raise TrainError(f"holds over {MAX_LINE_VALUES:,} values; {RAW}")
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 column", "column")
        raise TrainError(f"not JSON ({cause}) in {line[:40]!r}; {RAW}") from None
    if not isinstance(row, dict):
        raise TrainError(f"not an object: {line[:40]!r}; {RAW}")
    return row


def _document(line: str, field: str) -> str:
    if field not in (row := _object(line)):
        raise TrainError(_no_field(field, row))
    text = _text(row[field], field)
    if not _is_unicode(text):
        raise TrainError(f"{field!r} holds half of a surrogate pair, which is no character")
    return text


def _text(value: object, field: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else f"{value!r:.40}"
        raise TrainError(f"{field!r} is {found}, not a string")
    return value


def _no_field(field: str, found: Iterable[str]) -> str:
    names = ", ".join(map(repr, found)) or "none"
    return f"no field {field!r}; set data.text_field to one of those found: {names:.400}"


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
