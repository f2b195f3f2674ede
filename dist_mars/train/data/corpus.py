"""Loads the training and validation tokens that `data.*` names, and caches the slow work."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dist_mars.train.data.cache import cache_entry, cache_folder, cached, is_cache_file, writing
from dist_mars.train.data.formats import Format, Source, check_no_held_out_split, identify
from dist_mars.train.data.sources import find_files, stdlib_files
from dist_mars.train.data.token_files import TokenFile, TokenStream, open_token_file
from dist_mars.train.data.tokenizer import Tokenizer
from dist_mars.train.errors import TrainError, warn_once
from dist_mars.train.settings.schema import DataConfig, ModelConfig


@dataclass
class Corpus:
    train: TokenStream
    val: TokenStream

    def fingerprint(self) -> str:
        """Returns a checksum of a sample of the training tokens, whatever their path."""
        size = min(256, len(self.train))
        checksum = 0
        for index in range(64):
            start = (len(self.train) - size) * index // 63
            checksum = zlib.crc32(self.train.read(start, size).tobytes(), checksum)
        return f"{len(self.train)} tokens, checksum {checksum:08x}"


def load_corpus(
    data: DataConfig, model: ModelConfig, vocab_size: int, progress: bool, strict: bool = True
) -> Corpus:
    """Loads the corpus. `strict` refuses training files that are named as held-out data."""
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


def _find_sources(data: DataConfig, strict: bool) -> tuple[list[Source], list[Source]]:
    """Returns the files to train on, and those to validate on, if any."""
    cache = cache_folder(data.cache_dir)

    def find(key: str, pattern: str) -> list[Path]:
        return find_files(key, pattern, lambda path: is_cache_file(path, cache))

    if data.path is None:
        train_files, val_files = stdlib_files(data.val_fraction)
    else:
        train_files, val_files = find("data.path", data.path), []
    if data.val_path is not None:
        val_files = find("data.val_path", data.val_path)
        held_out = {path.resolve() for path in val_files}
        train_files = [path for path in train_files if path.resolve() not in held_out]
        if not train_files:
            raise TrainError(f"data.val_path={data.val_path} leaves no file to train on")
    train = identify(train_files, data.text_field)
    if strict and data.path is not None:
        check_no_held_out_split(train)
    return train, identify(val_files, data.text_field)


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
    if raw := tokenizer.rows_read_as_text:
        warnings.append(
            f"{raw[0]} looks like JSON lines, but is read as plain text; name it .jsonl, "
            "or set data.text_field=null if that is meant"
        )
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
