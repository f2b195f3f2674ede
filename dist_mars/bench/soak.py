"""Kills a training run at random moments, resumes it each time, and checks that it ends bit-equal
to a run that was left alone. Needs Linux."""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from dist_mars.train.checkpoints.manifest import complete_checkpoints
from dist_mars.train.errors import TrainError
from dist_mars.train.metrics import read_metrics
from dist_mars.train.settings.config import load_config

# With dropout, a random state that a resume loses changes the result.
SMALL_RUN = (
    "model.width=32 model.seq_len=32 model.dropout=0.1 batch_size=8 steps=600 "
    "eval.sequences=8 checkpoint.every=10"
)


class Job:
    """One start of `dist-mars train`."""

    def __init__(self, overrides: list[str], run_dir: Path, timeout: float) -> None:
        self.run_dir = run_dir
        self._started = time.time()
        self._log = run_dir.with_suffix(".log")
        self._deadline = time.monotonic() + timeout
        command = [sys.executable, "-m", "dist_mars.cli", "train", *overrides, f"run_dir={run_dir}"]
        with open(self._log, "a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

    def step(self) -> int:
        return max((row["step"] for row in read_metrics(self.run_dir)), default=0)

    def saving(self) -> bool:
        """Returns whether this start, and not an earlier one, has a checkpoint half written."""
        with contextlib.suppress(FileNotFoundError):
            partial = self.run_dir.glob("checkpoints/*.partial")
            return any(folder.stat().st_mtime > self._started for folder in partial)
        return False

    def wait_until(self, reached: Callable[[], bool]) -> bool:
        """Waits until `reached()` is true. Returns False if the job finished first."""
        while self._process.poll() is None:
            if reached():
                return True
            if time.monotonic() > self._deadline:
                sys.exit(f"error: the run hangs, or needs a longer --timeout; see {self._log}")
            time.sleep(0.002)
        if self._process.returncode != 0:
            last_words = self._log.read_text().splitlines()[-1:]
            sys.exit(f"error: the run failed by itself; see {self._log}\n{''.join(last_words)}")
        return False

    def ranks(self) -> list[int]:
        return [child.pid for child in psutil.Process(self._process.pid).children()]

    def kill(self, ranks: list[int], *, launcher: bool) -> None:
        for pid in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if launcher:
            self._process.kill()
        self._process.wait(max(10, self._deadline - time.monotonic()))

    def close(self) -> None:
        if self._process.poll() is None:
            self.kill(self.ranks(), launcher=True)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("dist-mars bench soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the moments; default: %(default)s")
    parser.add_argument("--out", type=Path, help="a new folder; default: a temporary one")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each start")
    parser.add_argument("overrides", nargs="*", help=f"for the trainer, on top of: {SMALL_RUN}")
    args = parser.parse_intermixed_args(argv)
    overrides = [*SMALL_RUN.split(), *args.overrides, "log.every=1"]
    try:
        cfg = load_config(overrides)
    except TrainError as error:
        parser.error(str(error))
    # The last stretch is left alone, so that a kill never comes too late.
    latest = cfg.steps - 2 * cfg.checkpoint.every
    if not (cfg.checkpoint.every and cfg.checkpoint.keep and 0 < args.kills < latest):
        parser.error("needs checkpoints, and 0 < --kills < steps - 2 * checkpoint.every")
    out = args.out or Path(tempfile.mkdtemp(prefix="dist-mars-soak-"))
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()):
        parser.error(f"{out} is not empty")

    def start(name: str) -> contextlib.closing[Job]:
        return contextlib.closing(Job(overrides, out / name, args.timeout))

    with start("undisturbed") as job:
        job.wait_until(lambda: False)
    chance = random.Random(args.seed)
    in_saves = 0
    for index, step in enumerate(sorted(chance.sample(range(1, latest), args.kills))):
        with start("killed") as job:
            in_saves += _kill_once(job, step, chance, aim_at_save=index % 2 == 0)
    with start("killed") as job:
        job.wait_until(lambda: False)

    if difference := first_difference(out / "undisturbed", out / "killed"):
        sys.exit(f"FAILED: {difference} differs; the runs are in {out}")
    print(
        f"bit-equal after {args.kills} kills, {in_saves} of them in mid-save: "
        f"weights, optimizer state and the losses of all {cfg.steps} steps"
    )


def _kill_once(job: Job, step: int, chance: random.Random, aim_at_save: bool) -> bool:
    """Kills the job after `step`. Returns whether that left a checkpoint half written."""
    # metrics.jsonl still holds the previous start's steps until this one has resumed.
    beyond = max(step, job.step() + 1)
    running = job.wait_until(lambda: job.step() >= beyond)
    ranks = job.ranks() if running else []
    if running and aim_at_save:
        running = job.wait_until(job.saving)
    if not running or not ranks:
        sys.exit("error: the run ended before its last kill; raise steps")
    time.sleep(chance.uniform(0, 0.02))
    everything = chance.random() < 0.5
    job.kill(ranks if everything else [chance.choice(ranks)], launcher=everything)
    in_save = job.saving()
    victim = "every process" if everything else "one rank"
    print(f"killed {victim} after step {job.step()}" + ", in mid-save" * in_save, flush=True)
    return in_save


def first_difference(one: Path, other: Path) -> str | None:
    """Compares two run folders' metrics, timings aside, and their newest checkpoints."""
    ours, theirs = _outcome(one), _outcome(other)
    return min((key for key in ours | theirs if ours.get(key) != theirs.get(key)), default=None)


def read_checkpoint(run_dir: Path) -> dict[str, Any]:
    """Returns the newest checkpoint, as full tensors."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about loading in a single process, which is the point
        dcp_to_torch_save(complete_checkpoints(run_dir / "checkpoints")[0], f"{scratch}/whole.pt")
        return torch.load(f"{scratch}/whole.pt", weights_only=True)


def _outcome(run_dir: Path) -> dict[str, Any]:
    state = read_checkpoint(run_dir)
    tensors = dict(state["model"])
    for name, entry in state["optimizer"].items():
        tensors.update({f"{key} of {name}": value for key, value in entry.items()})
    outcome: dict[str, Any] = {
        name: value.reshape(-1).view(torch.uint8).numpy().tobytes()
        for name, value in tensors.items()
    }
    for number, row in enumerate(read_metrics(run_dir), start=1):
        outcome[f"row {number} of metrics.jsonl"] = {**row, "tokens_per_second": None, "mfu": None}
    return outcome
