"""The trainer's error types, exit statuses and warnings."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EACCES, EEXIST, EISDIR, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, EPERM
from pathlib import Path
from typing import Any, NoReturn, TextIO

from tqdm import tqdm

# tqdm's own lock is a semaphore, which a rank that is killed would leave behind with a warning.
tqdm.set_lock(threading.RLock())

EXIT_REFUSED = 2
# As if ended by SIGTERM: the work is not done, so a scheduler should run it again.
EXIT_STOPPED = 143
WRONG_PATH = {EACCES, EEXIST, EISDIR, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, EPERM}

LESS_MEMORY = (
    "lower micro_batch_size or the model's sizes, or try model.activation_checkpointing=true "
    "or strategy=fsdp2"
)
# Maps a pattern in an error of torch or ShardedMars to the message shown instead.
ADVICE = {
    "Expected to have finished reduction|did not pass through DDP's hook": (
        "some parameters got no gradient; add model.find_unused_parameters=true"
    ),
    "out of memory|can't allocate memory|bad_alloc": f"out of memory; {LESS_MEMORY}",
    "cannot be converted to type .* without overflow": (
        "the optimizer's options overflow fp32; lower optimizer.lr or optimizer.weight_decay"
    ),
    "dropout probability has to be between 0 and 1": "{}; mend the model's config",
    r"No working C\+\+ compiler|Failed to find C compiler|Cannot find a working triton": (
        "cannot compile: {}; install it, or set compile=false"
    ),
}


class TrainError(Exception):
    """An error that the user can fix. It is shown as one message, without a traceback."""


class Diverged(TrainError):
    """Raised when the loss or the gradient is no longer finite."""


class Console:
    """A stream that ignores write errors. Ctrl-C also ends `tee`, and the save must go on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def exit_status(error: TrainError | OSError) -> int:
    """Returns 2 for the user's mistake, and 1 for a file system error that a retry may fix."""
    return EXIT_REFUSED if isinstance(error, TrainError) or error.errno in WRONG_PATH else 1


def report(error: TrainError | OSError) -> int:
    """Prints the error, and returns the exit status."""
    print(f"error: {error}", file=sys.stderr)
    return exit_status(error)


@contextmanager
def explain_errors() -> Iterator[None]:
    """Turns the torch errors that the user can fix into a one-line `TrainError`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = "out of memory" if isinstance(error, MemoryError) else str(error)
        for pattern, advice in ADVICE.items():
            if found := re.search(pattern, text):
                raise TrainError(advice.format(found[0])) from None
        raise


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def warn_once(message: str) -> None:
    """Warns on rank 0 only, for a problem that every rank detects."""
    if os.environ.get("RANK", "0") == "0":
        warn(message)


def exit_rank(message: str, status: int, linger: float = 0) -> NoReturn:
    """Ends this rank. Only a node's first failure is printed, as the others follow from it."""
    if _is_first_failure():
        print(message, file=sys.stderr, flush=True)
    else:
        time.sleep(1)  # once a rank exits, torchrun kills the one that is still printing
    time.sleep(linger)
    sys.stdout.flush()
    os._exit(status)  # an orderly exit would wait for threads that wait for dead peers


def _is_first_failure() -> bool:
    # torchrun makes a folder for each attempt, with one for each rank inside it.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.name != "error.json":
        return True
    try:
        (error_file.parent.parent / "reported").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
