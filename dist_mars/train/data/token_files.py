"""Reads token files through memory maps: bare `.bin`, llm.c shards and `.npy`."""

import bisect
import itertools
import math
import re
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dist_mars.train.errors import TrainError

# By magic number, the version and the tokens' type: GPT-2's shards, and Llama 3's.
LLMC_FORMS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
LLMC_HEADER_BYTES = 1024
SCAN_TOKENS = 1 << 20
SAMPLE_BLOCK_BYTES = 4096
CONTROL_CODES = bytes(set(range(32)) - set(b"\t\n\f\r"))


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    offset: int
    count: int

    def read(self, start: int, count: int) -> np.ndarray:
        # A map that stayed open would keep each page it touched in this process's resident set,
        # and a thousand shards would use up the file descriptors.
        offset = self.offset + start * self.dtype.itemsize
        try:
            return np.array(np.memmap(self.path, self.dtype, "r", offset, (count,)))
        except (FileNotFoundError, ValueError) as error:
            raise TrainError(f"{self.path}: changed or vanished while in use ({error})") from None

    def bounds(self) -> tuple[int, int]:
        """Returns the smallest and the largest token. It reads the whole file."""
        lows, highs = [], []
        for start in range(0, self.count, SCAN_TOKENS):
            tokens = self.read(start, min(SCAN_TOKENS, self.count - start))
            lows.append(int(tokens.min()))
            highs.append(int(tokens.max()))
        return min(lows), max(highs)


class TokenStream:
    """One sequence of tokens over several files, however the tokens were divided among them."""

    def __init__(self, files: list[TokenFile], bos: int | None = None) -> None:
        self._files, self.bos = files, bos
        self._edges = [0, *itertools.accumulate(file.count for file in files)]
        self._start, self._stop = 0, self._edges[-1]

    def __len__(self) -> int:
        return self._stop - self._start

    def split(self, at: int) -> tuple["TokenStream", "TokenStream"]:
        before, after = copy(self), copy(self)
        before._stop = after._start = self._start + at
        return before, after

    def read(self, start: int, count: int) -> np.ndarray:
        position, stop = self._start + start, self._start + start + count
        pieces = []
        while position < stop:
            index = bisect.bisect_right(self._edges, position) - 1
            size = min(stop, self._edges[index + 1]) - position
            piece = self._files[index].read(position - self._edges[index], size)
            pieces.append(piece.astype(np.int64))
            position += size
        return np.concatenate(pieces)


def open_token_file(path: Path, bare_dtype: str | None = None) -> TokenFile:
    size = path.stat().st_size
    with open(path, "rb") as stream:
        head = stream.read(LLMC_HEADER_BYTES)
    if not head:
        raise TrainError(f"{path}: the file is empty")
    if path.suffix.lower() == ".npy" or head.startswith(b"\x93NUMPY"):
        file = _open_npy(path)
    elif int.from_bytes(head[:4], "little") in LLMC_FORMS:
        file = _open_llmc(path, head)
    elif re.fullmatch(r"chunk-\d+-\d+\.bin", path.name) and path.with_name("index.json").exists():
        raise TrainError(f"{path}: LitData's chunks are not bare tokens; save the tokens as .npy")
    else:
        file = _open_bare(path, head, size, np.dtype(bare_dtype or "uint16").newbyteorder("<"))
    expected = file.offset + file.count * file.dtype.itemsize
    if size != expected:
        cause = "truncated" if size < expected else "longer than its header says"
        raise TrainError(
            f"{path}: {cause}: {file.count:,} tokens need {expected:,} bytes, and it has {size:,}"
        )
    if file.count == 0:
        raise TrainError(f"{path}: the file is empty but for its header")
    return file


def _open_npy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r")
    except Exception:  # the header is Python source, so its parser can raise anything
        raise TrainError(
            f"{path}: truncated, or its .npy header or type is unknown. If it has no header, as "
            "Dolma's and OLMo's have not, name it .bin and set data.token_dtype"
        ) from None
    if array.dtype.kind not in "iu":
        raise TrainError(f"{path}: holds {array.dtype}, but tokens must be integers")
    if not array.flags.c_contiguous:
        raise TrainError(f"{path}: is in Fortran order; save np.ascontiguousarray(tokens)")
    return TokenFile(path, array.dtype, array.offset, array.size)


def _open_llmc(path: Path, head: bytes) -> TokenFile:
    if len(head) < LLMC_HEADER_BYTES:
        raise TrainError(f"{path}: truncated inside its llm.c header")
    magic, version, count = np.frombuffer(head, "<i4", 3).tolist()
    known, dtype = LLMC_FORMS[magic]
    if version != known:
        raise TrainError(
            f"{path}: unknown header: llm.c version {version}; only {known} goes with {magic}"
        )
    return TokenFile(path, np.dtype(dtype), LLMC_HEADER_BYTES, count)


def _open_bare(path: Path, head: bytes, size: int, dtype: np.dtype) -> TokenFile:
    """Opens a file without a header. Any bytes would pass, so it checks for common mistakes."""
    if len(head) == LLMC_HEADER_BYTES:
        magic, _, count = np.frombuffer(head, "<i4", 3).tolist()
        counts_the_rest = count > 0 and size - len(head) in (2 * count, 4 * count)
        if not any(head[16:]) and (counts_the_rest or 20_000_000 < magic < 21_000_000):
            known = " or ".join(map(str, LLMC_FORMS))
            raise TrainError(f"{path}: unknown header: it starts with {magic}, not {known}")
    sample = _sample(path, size)
    if dtype.itemsize > 1 and _looks_like_text(sample):
        raise TrainError(
            f"{path}: holds plain text ({head[:24]!r}), not {dtype.name} tokens; "
            "name it .txt, or set data.token_dtype=uint8 to take its bytes as tokens"
        )
    if _looks_wider(sample, dtype):
        bits = 8 * dtype.itemsize
        raise TrainError(
            f"{path}: every second {dtype.name} is 0 or nearly, so its tokens look wider than "
            f"{bits} bits; set data.token_dtype (uint{min(64, 2 * bits)}, for instance)"
        )
    return TokenFile(path, dtype, 0, math.ceil(size / dtype.itemsize))


def _sample(path: Path, size: int) -> bytes:
    """Returns blocks from all over the file, since its start may be padding."""
    last = (size - 1) // SAMPLE_BLOCK_BYTES
    starts = sorted({last * index // 15 * SAMPLE_BLOCK_BYTES for index in range(16)})
    return b"".join(np.fromfile(path, "u1", SAMPLE_BLOCK_BYTES, offset=at).data for at in starts)


def _looks_like_text(sample: bytes) -> bool:
    """Detects text by its lack of control codes, the low byte of a tenth of all tokens."""
    controls = len(sample) - len(sample.translate(None, CONTROL_CODES))
    # A few tokens may lack them by chance, and so may one token that is repeated.
    telling = len(sample) >= (12 if sample.isascii() else 256) and len(set(sample)) > 2
    return telling and controls < len(sample) / 100


def _looks_wider(sample: bytes, dtype: np.dtype) -> bool:
    pairs = len(sample) // (2 * dtype.itemsize)
    if len(sample) < 256:
        return False
    high, low = sorted(np.frombuffer(sample, dtype, 2 * pairs).reshape(-1, 2).max(axis=0).tolist())
    # The high half of a 32-bit token is below 16 in any vocabulary of up to a million.
    return (low > 0 and high == 0) or (low > 255 and high < 16)
