"""Turns text and rows into tokens, a batch of bounded size at a time."""

import itertools
import sys
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from tqdm import tqdm

from dist_mars.train.data.formats import Format, Source
from dist_mars.train.data.rows import read_json_lines, read_parquet
from dist_mars.train.data.streams import BUFFER_BYTES
from dist_mars.train.data.text import CHUNK_CHARS, cut_between_words, read_text
from dist_mars.train.errors import TrainError
from dist_mars.train.models.huggingface import load_tokenizer
from dist_mars.train.settings.schema import DataConfig
from dist_mars.train.world import cores

# A tokenizer needs over 100 bytes for each character that it is given at once.
MAX_WHOLE_ROW_CHARS = 1 << 22
MAX_BATCH_CHUNKS = 64
PIECE_COST_CHARS = 64  # so that a run of empty rows fills a batch too
BAR_DELAY_SECONDS = 0.5


class Piece(NamedTuple):
    path: Path
    text: str
    starts: bool  # it starts a document, so the BOS tokens go before it
    ends: bool  # the end-of-text token follows


class Tokenizer:
    """Encodes text as UTF-8 bytes, or with a Hugging Face tokenizer on all cores."""

    def __init__(self, name: str, bos: bool = False) -> None:
        self._name = name
        self._pretrained = None if name == "bytes" else load_tokenizer(name)
        self._end = 0 if self._pretrained is None else self._pretrained.eos_token_id
        self.start: list[int] = []
        if bos and self._pretrained is not None:
            first = self._pretrained("a", add_special_tokens=False)["input_ids"][0]
            prompt = self._pretrained("a")["input_ids"]
            self.start = prompt[: prompt.index(first)]
        size = 256 if self._pretrained is None else len(self._pretrained)
        self.dtype = np.min_scalar_type(size - 1).newbyteorder("<")

    def encode_files(
        self, sources: list[Source], data: DataConfig, progress: bool
    ) -> Iterator[tuple[Path, np.ndarray]]:
        """Yields the tokens in order, in arrays, each with the path of its file."""
        batch, chars = [], 0
        # A chunk of text is one thread's job, and two for each core keep them all busy.
        limit = CHUNK_CHARS * (
            1 if self._pretrained is None else min(MAX_BATCH_CHUNKS, 2 * cores())
        )
        sizes = [source.path.stat().st_size for source in sources]
        with _bar(sum(sizes), progress) as bar:
            for source, before in zip(sources, itertools.accumulate(sizes, initial=0)):
                with open(source.path, "rb", BUFFER_BYTES) as file:
                    for piece in self._pieces(source, cast(BufferedReader, file), data):
                        batch.append(piece)
                        chars += len(piece.text) + PIECE_COST_CHARS
                        if chars >= limit:
                            yield from self._encode(batch)
                            batch, chars = [], 0
                            if not file.closed:  # a reader closes it after the last text
                                bar.update(before + file.tell() - bar.n)
            if batch:
                yield from self._encode(batch)

    def _pieces(self, source: Source, file: BufferedReader, data: DataConfig) -> Iterator[Piece]:
        path, field = source.path, data.text_field
        if source.format is Format.TEXT or field is None:
            text = ""
            for index, text in enumerate(read_text(file, data.encoding)):
                yield Piece(path, text, index == 0, False)
            if text and self._pretrained is not None and self._end is not None:
                yield Piece(path, "", False, True)
            return
        if self._end is None:
            raise TrainError(f"model.tokenizer={self._name} has no end-of-text token to end rows")
        if source.format is Format.PARQUET:
            rows = read_parquet(file, field)
        else:
            rows = read_json_lines(file, field, data.encoding)
        for row in rows:
            if len(row) <= MAX_WHOLE_ROW_CHARS:
                yield Piece(path, row, True, True)
            else:
                chunks = (row[at : at + CHUNK_CHARS] for at in range(0, len(row), CHUNK_CHARS))
                for index, text in enumerate(cut_between_words(chunks)):
                    yield Piece(path, text, index == 0, False)
                yield Piece(path, "", False, True)

    def _encode(self, batch: list[Piece]) -> Iterator[tuple[Path, np.ndarray]]:
        texts = [piece.text for piece in batch]
        if self._pretrained is None:
            encoded = [text.encode() for text in texts]
        else:
            encoded = self._pretrained(
                texts, add_special_tokens=False, return_attention_mask=False, verbose=False
            )["input_ids"]
        for path, pairs in itertools.groupby(zip(batch, encoded), lambda pair: pair[0].path):
            tokens: bytearray | list[int] = bytearray() if self._pretrained is None else []
            for piece, ids in pairs:
                if piece.starts and list(ids[: len(self.start)]) != self.start:
                    tokens.extend(self.start)
                tokens.extend(ids)
                if piece.ends:
                    tokens.append(self._end)
            yield path, np.asarray(tokens, self.dtype)


def _bar(total: int, shown: bool) -> tqdm:
    return tqdm(
        desc="tokenizing",
        total=total,
        unit="B",
        unit_scale=True,
        disable=not shown,
        delay=BAR_DELAY_SECONDS,
        mininterval=0.1 if sys.stderr.isatty() else 10,  # a log keeps every redraw
        leave=False,  # or it would share its line with an error
    )
