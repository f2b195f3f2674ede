"""How the trainer tells its user that something is wrong."""

import sys
import threading
from contextlib import suppress
from typing import Any, TextIO

from tqdm import tqdm

# tqdm's own lock is a semaphore, which a rank that is killed would leave behind with a warning.
tqdm.set_lock(threading.RLock())

EXIT_REFUSED = 2
# As if ended by SIGTERM: the work is not done, so a scheduler should run it again.
EXIT_STOPPED = 143


class TrainError(Exception):
    """A fault that the user can mend. It is shown as one message, without a traceback."""


class Diverged(TrainError):
    """The loss or the gradient is no longer finite."""


class Console:
    """Drops what a stream cannot take. Ctrl-C also ends `tee`, and that must not stop the save."""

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
    """A fault of the file system may pass, so it counts as a crash. A wrong path does not pass."""
    wrong_path = (FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError)
    return EXIT_REFUSED if isinstance(error, (TrainError, *wrong_path)) else 1


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)
