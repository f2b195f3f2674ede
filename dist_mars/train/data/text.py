"""Reads text in bounded memory, however it was saved."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper

import chardet

from dist_mars.train.data.streams import unpacked
from dist_mars.train.errors import TrainError

CHUNK_CHARS = 1 << 18
MARKED = ("utf-8-sig", "utf-16", "utf-32")  # known by their byte-order mark
SAMPLE_CHARS = 1000  # so many characters beyond ASCII tell UTF-8 from another encoding
ADVICE = "save it as UTF-8, or set data.encoding (cp1252 or utf-16-le, for instance)"
_UP_TO_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


def read_text(raw: BufferedReader, encoding: str | None) -> Iterator[str]:
    """Yields the text in pieces that split no word, with every line ending as `\\n`."""
    with open_text(raw, encoding) as file:
        chunks = iter(lambda: file.read(CHUNK_CHARS), "")
        # Files joined with `cat` have a byte-order mark at each seam.
        for piece in cut_between_words(chunks, drop="\ufeff"):
            if "\0" in piece:
                raise TrainError(
                    f"{raw.name}: holds NUL characters, so it is not {file.encoding} text; "
                    f"{ADVICE}. Token files must end in .bin or .npy, and compressed ones in .gz "
                    "or .zst"
                )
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
        found = chardet.detect(
            file.peek()[:4],
            include_encodings=("utf-8", *MARKED),
            compat_names=False,
            no_match_encoding=None,
        )
        encoding = found["encoding"]
        if encoding not in MARKED:
            encoding = declared if declared and not _is_utf8(raw.name) else "utf-8"
        try:
            yield TextIOWrapper(file, encoding, errors)
        except UnicodeError as error:
            cause = str(error)
            if isinstance(error, UnicodeDecodeError):  # its position counts from a buffer's start
                near = error.object[max(0, error.start - 20) : error.end + 20]
                cause = f"{error.reason} in {near!r}"
            raise TrainError(f"{raw.name}: not {encoding} text ({cause}); {ADVICE}") from None


def _is_utf8(path: str) -> bool:
    """Returns whether most of a file's first characters beyond ASCII are valid UTF-8.

    They may stand anywhere, and a few of another encoding can be valid by chance."""
    sample = ""
    with open(path, "rb") as raw, unpacked(raw) as file:
        text = TextIOWrapper(file, "utf-8", "surrogateescape")
        while len(sample) < SAMPLE_CHARS and (chunk := text.read(CHUNK_CHARS)):
            sample += re.sub("[\0-\x7f]+", "", chunk)
    return 2 * len(re.findall("[\udc80-\udcff]", sample)) < len(sample)
