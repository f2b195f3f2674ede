"""Reads text in bounded memory, however it was saved."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from itertools import chain

import chardet

from dist_mars.train.data.streams import unpacked
from dist_mars.train.errors import TrainError

CHUNK_CHARS = 1 << 18
# UTF-8 is known by its structure, and the others by their BOM. Any other would be a guess.
UTFS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
ADVICE = "save it as UTF-8, or set data.encoding (cp1252 or utf-16-le, for instance)"
_UP_TO_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


def read_text(raw: BufferedReader, encoding: str | None) -> Iterator[str]:
    """Yields the text in pieces that split no word, with every line ending as `\\n`."""
    with open_text(raw, encoding) as file:
        chunks = iter(lambda: file.read(CHUNK_CHARS), "")
        # Files joined with `cat` have a byte-order mark at each seam.
        for piece in refuse_utf8(cut_between_words(chunks, drop="\ufeff"), file, raw.name):
            if "\0" in piece:
                raise TrainError(
                    f"{raw.name}: holds NUL characters, so it is not {file.encoding} text; "
                    f"{ADVICE}. Token files must end in .bin or .npy, and compressed ones in .gz "
                    "or .zst"
                )
            yield piece


def refuse_utf8(
    pieces: Iterable[str], file: TextIOWrapper, name: str, after: int = 0
) -> Iterator[str]:
    """Yields the pieces. Raises if, past `after` characters, a non-UTF file looks like UTF-8."""
    pieces = iter(pieces)
    for piece in pieces:
        after -= len(piece)
        if not piece.isascii():
            raw = piece.encode(file.encoding, "replace")
            suspect = after < 0 and not codecs.lookup(file.encoding).name.startswith("utf")
            if suspect and not raw.isascii() and "\ufffd" not in raw.decode(errors="replace"):
                raise TrainError(
                    f"{name}: is UTF-8 after all, not {file.encoding}; "
                    "give it a byte-order mark, or convert the other files and drop data.encoding"
                )
            yield from chain([piece], pieces)
        else:
            yield piece


def cut_between_words(chunks: Iterable[str], drop: str = "") -> Iterator[str]:
    """Re-cuts the chunks between words. Cuts affect tokens, so stored runs rely on these places."""
    rest = ""
    for chunk in chunks:
        text = rest + chunk.replace(drop, "")
        words = _UP_TO_LAST_WORD.match(text) if len(chunk) == CHUNK_CHARS else None
        cut = words.end() if words else len(text)
        rest = text[cut:]
        if cut:
            yield text[:cut]
    if rest:
        yield rest


@contextmanager
def open_text(
    raw: BufferedReader, declared: str | None, errors: str = "strict"
) -> Iterator[TextIOWrapper]:
    with unpacked(raw) as file:
        # Without "ascii" among them, a start that tells nothing would count as UTF-8.
        found = chardet.detect(
            file.peek(),
            include_encodings=("ascii", *UTFS),
            no_match_encoding=None,
            compat_names=False,
        )["encoding"]
        encoding = found if found in UTFS else declared or "utf-8"
        try:
            yield TextIOWrapper(file, encoding, errors)
        except UnicodeError as error:
            cause = str(error)
            if isinstance(error, UnicodeDecodeError):  # its position counts from a buffer's start
                near = error.object[max(0, error.start - 20) : error.end + 20]
                cause = f"{error.reason} in {near!r}"
            raise TrainError(f"{raw.name}: not {encoding} text ({cause}); {ADVICE}") from None
