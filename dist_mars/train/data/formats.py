"""Identifies the format of each data file, and the files that are not data at all."""

import os
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from dist_mars.train.data.streams import COMPRESSIONS
from dist_mars.train.errors import TrainError, warn_once


class Format(Enum):
    TEXT = "text"
    JSON_LINES = "JSON lines"
    PARQUET = "Parquet"
    TOKENS = "tokens"


@dataclass(frozen=True)
class Source:
    path: Path
    format: Format


SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), Format.JSON_LINES),  # C4: .json
    **dict.fromkeys((".parquet", ".parq", ".pq"), Format.PARQUET),
    **dict.fromkeys((".bin", ".npy"), Format.TOKENS),
}
UNREADABLE = {".7z", ".arrow", ".bz2", ".lz4", ".rar", ".tar", ".tgz", ".xz", ".zip"}
UNFINISHED = {".aria2", ".crdownload", ".download", ".gstmp", ".incomplete", ".part", ".partial"}
TRAIN = {"train", "training"}
# In a tree of code, train.py and test.py are no splits.
CODE = {".c", ".cpp", ".go", ".h", ".ipynb", ".java", ".js", ".py", ".rs", ".sh", ".ts", ".yaml"}
POINTER_BYTES = 1024  # a pointer is shorter
POINTERS = {
    b"version https://git-lfs.github.com/spec/": "git lfs pull",
    b"/annex/objects/": "git annex get",
    b"# xet version ": "git xet checkout",
}
# Magic bytes, and the suffixes that a file which starts with them must have.
SIGNATURES = {
    b"\x1f\x8b\x08": (".gz", ".gzip"),
    b"\x28\xb5\x2f\xfd": (".zst", ".zstd"),
    b"PAR1\x15": (".parquet", ".parq", ".pq"),
}
SIDE_FILE = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|urls|manifest|checksums?|(md5|sha\d*)(sums?)?)"
    r"(\.(md|txt|rst|cff|json))?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state|metadata|index|stats)\.json"
    r"|.*\.(md5|sha\d+|crc|idx|lock|metadata|dvc|torrent)(\.txt)?|.*:zone\.identifier"
    r"|_success|_(common_)?metadata|_(started|committed)_\d+|wget-log(\.\d+)?|nohup\.out"
    r"|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)


def identify(paths: list[Path], text_field: str | None) -> list[Source]:
    """Returns the files to read with their formats. Either all hold tokens, or none does."""
    for path in paths:
        _check_is_readable(path, alone=len(paths) == 1)
    _check_no_unpacked_copy(paths)
    data = [path for path in paths if not SIDE_FILE.fullmatch(path.name)] or paths
    side = sorted(set(paths) - set(data))
    sources = [Source(path, _format(path, text_field)) for path in data]
    texts = [source.path for source in sources if source.format is Format.TEXT]
    others = [source for source in sources if source.format is not Format.TEXT]

    packed = any(path.suffix.lower() in COMPRESSIONS for path in data)
    if texts and not packed and all(other.path.suffix.lower() == ".json" for other in others):
        # In a tree of prose or code, a README or a package.json is text like the rest.
        if side:
            warn_once(f"reading {_some(side)} as text; to leave such files out, use a glob")
        return [Source(path, Format.TEXT) for path in paths]

    _check_one_kind(sources)
    if side:
        warn_once(f"left out {_some(side)}: not data, by name")
    if texts and others:
        warn_once(f"reading {_some(texts)} as plain text, beside files of rows")
    return sources


def check_no_held_out_split(sources: list[Source]) -> None:
    """Refuses training files such as `val.bin` or `test/*`, which a glob easily takes in."""
    root = os.path.commonpath([source.path for source in sources])
    data = [source for source in sources if _inner_suffix(source.path) not in CODE]
    names = {source: str(source.path)[len(root) :].lower() for source in data}
    words = {source: set(re.findall(r"[^\W\d_]+", name)) for source, name in names.items()}
    splits = {"val", "valid", "validation"}
    if beside_train := any(found & TRAIN for found in words.values()):
        splits |= {"test", "testing", "dev", "eval"}
    held = [
        source.path
        for source, found in words.items()
        if found & splits and not found & TRAIN
        # One word in the title of a text says little.
        if beside_train
        or source.format is not Format.TEXT
        or splits & {*re.split(r"[/.]", names[source])}
    ]
    if 0 < len(held) < len(sources):
        raise TrainError(
            f"{_some(held)}: named as held-out data, but data.path takes it in for training; give "
            "it as data.val_path, narrow data.path with a glob, or rename it"
        )


def _format(path: Path, text_field: str | None) -> Format:
    found = SUFFIXES.get(_inner_suffix(path), Format.TEXT)
    if found in (Format.PARQUET, Format.TOKENS) and path.suffix.lower() in COMPRESSIONS:
        raise TrainError(f"{path}: {found.value} cannot be read while compressed; unpack it")
    if text_field is None and found is Format.PARQUET:
        raise TrainError(f"{path}: Parquet cannot be read raw; set data.text_field to a column")
    return Format.TEXT if text_field is None and found is Format.JSON_LINES else found


def _inner_suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _check_is_readable(path: Path, alone: bool) -> None:
    if (suffix := _inner_suffix(path)) in UNREADABLE:
        raise TrainError(
            f"{path}: cannot read {suffix} files; unpack or convert it to text or JSON lines "
            "(plain, or compressed with gzip or zstd), or to Parquet"
        )
    # aria2 writes under the final name, and keeps a file beside it until it is done.
    if (suffix in UNFINISHED and not alone) or os.path.exists(f"{path}.aria2"):
        raise TrainError(f"{path}: an unfinished download; finish it, or leave it out with a glob")
    with open(path, "rb") as file:
        head = file.read(POINTER_BYTES)
    for start, command in POINTERS.items():
        if head.startswith(start) and len(head) < POINTER_BYTES:
            raise TrainError(f"{path}: a pointer (placeholder), not the data; run {command}")
    for start, endings in SIGNATURES.items():
        if head.startswith(start) and path.suffix.lower() not in endings:
            raise TrainError(f"{path}: is a {endings[0]} file inside; give it that ending")
    if head.startswith(b"PK\3\4"):
        raise TrainError(
            f"{path}: is a zip archive inside, as torch.save and np.savez write; unpack it, or "
            "save its tokens with np.save"
        )


def _check_no_unpacked_copy(paths: list[Path]) -> None:
    """Refuses a file beside its unpacked copy, as `zstd -d` leaves it. Both would be read."""
    found = set(paths)
    for path in paths:
        if path.suffix.lower() in COMPRESSIONS and (copy := path.with_suffix("")) in found:
            raise TrainError(f"{path}: its unpacked copy {copy.name} is named too; use a glob")


def _check_one_kind(sources: list[Source]) -> None:
    first = {source.format: source.path for source in reversed(sources)}
    if Format.TOKENS in first and len(first) > 1:
        other = next(source for source in sources if source.format is not Format.TOKENS)
        raise TrainError(
            f"{first[Format.TOKENS]} holds tokens and {other.path} {other.format.value}; "
            f"name one kind, with a glob such as '*{first[Format.TOKENS].suffix}'"
        )
    if rows := first.get(Format.JSON_LINES) or first.get(Format.PARQUET):
        for source in sources:
            if source.format is Format.TEXT and _inner_suffix(source.path) != ".txt":
                raise TrainError(
                    f"{rows} holds rows and {source.path} does not; name the data with a glob "
                    f"such as '*{rows.suffix}', or read all as text with data.text_field=null"
                )


def _some(paths: list[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else str(paths[0])
