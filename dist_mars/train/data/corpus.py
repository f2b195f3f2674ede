"""Loads the training and validation tokens that `data.*` names, and caches the slow work."""

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dist_mars.train.data.cache import cache_entry, cache_folder, cached, writing
from dist_mars.train.data.formats import Format, Source, check_no_held_out_split, identify
from dist_mars.train.data.rows import check_not_json_lines
from dist_mars.train.data.sources import find_files, stdlib_files
from dist_mars.train.data.token_files import TokenFile, TokenStream, open_token_file
from dist_mars.train.data.tokenizer import Tokenizer
from dist_mars.train.errors import TrainError, warn_once
from dist_mars.train.settings.schema import DataConfig, ModelConfig


@dataclass
class Corpus:
    train: TokenStream
    val: TokenStream

    def fingerprint(self, held_out: bool = False) -> str:
        """Returns a checksum of a sample of the training or held-out tokens, whatever the path."""
        stream = self.val if held_out else self.train
        size = min(256, len(stream))
        checksum = 0
        for index in range(64):
            start = (len(stream) - size) * index // 63
            checksum = zlib.crc32(stream.read(start, size).tobytes(), checksum)
        return f"{len(stream)} tokens, checksum {checksum:08x}"


def load_corpus(
    data: DataConfig, model: ModelConfig, vocab_size: int, progress: bool, strict: bool = True
) -> Corpus:
    """Loads the corpus. `strict` refuses files whose names suggest that they are misread."""
    train, val = _find_sources(data, strict)

    def load(sources: list[Source], name: str | None, needed: int) -> TokenStream:
        if sources[0].format is Format.TOKENS:
            stream = _open_tokens([source.path for source in sources], data, vocab_size)
        else:
            stream = _open_text(sources, data, model.tokenizer, vocab_size, progress)
        if len(stream) < needed:
            raise TrainError(
                f"{name or sources[0].path}: too short: {len(stream):,} tokens, "
                f"but model.seq_len={model.seq_len} needs at least {needed:,}"
            )
        return stream

    window = model.seq_len + 1
    if val:
        return Corpus(load(train, data.path, window), load(val, data.val_path, window))
    stream = load(train, data.path, 2 * window)
    held = min(max(window, int(len(stream) * data.val_fraction)), len(stream) - window)
    return Corpus(*stream.split(len(stream) - held))


def check_keeps_held_out(data: DataConfig, source: dict[str, Any]) -> None:
    """Refuses a branch that would train on a file that its source, with this config, held out."""
    held_out: list[Path] = []
    with suppress(TrainError):  # files that are gone cannot be trained on
        if pattern := source.get("data.val_path"):
            held_out = find_files("data.val_path", pattern)
        elif source.get("data.path") is None:
            held_out = stdlib_files(source["data.val_fraction"])[1]
    train = {*map(Path.resolve, _find_files(data)[0])}
    if pattern and not held_out and Path(pattern).name:  # it may be relative to another folder
        held_out = [f for f in train if any(path.match(pattern) for path in (f, *f.parents))]
    if leaked := {*map(Path.resolve, held_out)} & train:
        raise TrainError(
            f"{min(leaked)}: the run in branch_from held it out, but this one would train on it; "
            "give it as data.val_path, or narrow data.path with a glob"
        )


def _find_sources(data: DataConfig, strict: bool) -> tuple[list[Source], list[Source]]:
    """Returns the files to train on and to validate on, with their formats."""
    train, val = (identify(files, data.text_field) for files in _find_files(data))
    if strict and data.path is not None:
        check_no_held_out_split(train)
    for source in train + val:
        if strict and data.text_field is not None and source.format is Format.TEXT:
            check_not_json_lines(source.path, data.encoding)
    return train, val


def _find_files(data: DataConfig) -> tuple[list[Path], list[Path]]:
    """Returns the files to train on, and those to validate on, if any."""
    cache = cache_folder(data.cache_dir)
    if data.path is None:
        train_files, val_files = stdlib_files(data.val_fraction)
    else:
        train_files, val_files = find_files("data.path", data.path, cache), []
    if data.val_path is not None:
        val_files = find_files("data.val_path", data.val_path, cache)
        held_out = {path.resolve() for path in val_files}
        train_files = [path for path in train_files if path.resolve() not in held_out]
        if not train_files:
            raise TrainError(f"data.val_path={data.val_path} leaves no file to train on")
    return train_files, val_files


def _open_tokens(paths: list[Path], data: DataConfig, vocab_size: int) -> TokenStream:
    files = [open_token_file(path, data.token_dtype) for path in paths]
    entry = cache_entry(cache_folder(data.cache_dir), paths, data.token_dtype)
    bounds = cached(entry, lambda: [file.bounds() for file in files])
    for file, (smallest, largest) in zip(files, bounds):
        _check_token(file.path, smallest if smallest < 0 else largest, vocab_size)
        # Downloaders reserve a file's room before they fill it.
        if largest == 0 and file.count >= 512:
            raise TrainError(f"{file.path}: holds only zeros, as an unfinished download does")
    return TokenStream(files)


def _open_text(
    sources: list[Source], data: DataConfig, tokenizer: str, vocab_size: int, progress: bool
) -> TokenStream:
    # A tokenizer in a folder can change under the same name.
    own = sorted(Path(tokenizer).glob("*.*")) if os.path.isdir(tokenizer) else []
    paths = [source.path for source in sources] + own
    settings = tokenizer, data.encoding, data.text_field, *["bos"] * data.bos
    entry = cache_entry(cache_folder(data.cache_dir), paths, *settings)
    result = cached(entry, lambda: _tokenize(sources, data, tokenizer, entry, progress))
    for warning in result["warnings"]:
        warn_once(warning)
    _check_token(result["largest_in"], result["largest"], vocab_size)
    file = TokenFile(entry, np.dtype(result["dtype"]), 0, result["count"])
    return TokenStream([file], bos=result.get("bos"))


def _tokenize(
    sources: list[Source], data: DataConfig, name: str, entry: Path, progress: bool
) -> dict[str, Any]:
    tokenizer = Tokenizer(name, data.bos)
    count, largest, largest_in, filled = 0, 0, sources[0].path, set()
    with writing(entry) as out:
        for path, tokens in tokenizer.encode_files(sources, data, progress):
            if len(tokens):
                out.write(tokens.tobytes())
                count += len(tokens)
                filled.add(path)
                if tokens.max() > largest:
                    largest, largest_in = int(tokens.max()), path
        if count == 0:
            raise TrainError(f"{sources[0].path}: the file is empty")
    warnings = []
    if empty := [source.path for source in sources if source.path not in filled]:
        warnings.append(f"left out {len(empty)} empty file(s), the first being {empty[0]}")
    return {
        "dtype": tokenizer.dtype.str,
        "bos": next(iter(tokenizer.start), None),
        "count": count,
        "bytes": entry.stat().st_size,
        "largest": largest,
        "largest_in": str(largest_in),
        "warnings": warnings,
    }


def _check_token(name: Path | str, token: int, vocab_size: int) -> None:
    if not 0 <= token < vocab_size:
        raise TrainError(f"{name}: token {token} is beyond the model's vocabulary of {vocab_size}")
