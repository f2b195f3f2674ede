"""How the trainer tells its user that something is wrong."""

import sys
import threading

from tqdm import tqdm

# tqdm's own lock is a semaphore, which a rank that is killed would leave behind with a warning.
tqdm.set_lock(threading.RLock())

EXIT_REFUSED = 2
EXIT_STOPPED = (
    143  # as if ended by SIGTERM: the work is not done, so a scheduler should run it again
)


class TrainError(Exception):
    """A fault that the user can mend. It is shown as one message, without a traceback."""


class Diverged(TrainError):
    """The loss or the gradient is no longer finite."""


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)
