"""Records a run on rank 0: the progress bar, metrics.jsonl, TensorBoard and loss.png."""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dist_mars.train.errors import warn
from dist_mars.train.files import replace_file, replacing
from dist_mars.train.settings.schema import Config

Row = dict[str, Any]
MAX_ROW_BYTES = 1 << 16


def read_metrics(run_dir: Path) -> list[Row]:
    """Returns the records of metrics.jsonl, without those that a kill or a full disk damaged."""
    path = run_dir / "metrics.jsonl"
    if not path.is_file():
        return []
    rows = []
    with open(path, "rb") as file:
        for line in iter(lambda: file.readline(MAX_ROW_BYTES), b""):
            with suppress(ValueError, RecursionError, KeyError, TypeError, OverflowError):
                row = json.loads(line)
                if type(row["step"]) is int and all(
                    x is None or math.isfinite(x) for x in row.values()
                ):
                    rows.append(row)
    return rows


class Metrics:
    def __init__(
        self, cfg: Config, run_dir: Path, start: int, source: Path, same_validation: bool = True
    ) -> None:
        """Starts the log with the records up to step `start` from the run folder `source`."""
        self._run_dir = run_dir
        self._path = run_dir / "metrics.jsonl"
        self._failing = False
        # The steps after the checkpoint are about to be run, and logged, again.
        kept = [row for row in read_metrics(source) if row["step"] <= start]
        for row in kept:
            if "val_loss" in row and not same_validation:
                row["old_val_loss"] = row.pop("val_loss")
        self.last_row: Row = kept[-1] if kept else {}
        replace_file(self._path, "".join(json.dumps(row) + "\n" for row in kept))
        self._board = None
        if cfg.log.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            with self._board_may_fail():
                self._board = SummaryWriter(str(run_dir / "tensorboard"), purge_step=start + 1)
                if not same_validation:  # TensorBoard breaks a line at NaN
                    self._board.add_scalar("val_loss", math.nan, start + 1)
        self._shown: dict[str, str] = {}
        self._bar = tqdm(
            total=cfg.steps,
            initial=start,
            unit="step",
            disable=not cfg.log.progress,
            mininterval=0.2 if sys.stderr.isatty() else 10,  # a log file keeps every redraw
        )

    def advance(self) -> None:
        self._bar.update()

    def write(self, row: Row, *, sync: bool) -> None:
        self.last_row = row
        self._shown.update({key: f"{row[key]:.3f}" for key in ("loss", "val_loss") if key in row})
        self._bar.set_postfix(self._shown, refresh=False)
        # JSON has no NaN.
        line = json.dumps({key: x if math.isfinite(x) else None for key, x in row.items()})
        try:
            with open(self._path, "a") as file:
                # A failed write may have left half a line.
                file.write("\n" * self._failing + line + "\n")
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            self._failing = False
        except OSError as error:
            if not self._failing:
                warn(f"cannot write {self._path}: {error}; training goes on")
            self._failing = True
        if self._board is not None:
            with self._board_may_fail():
                for key in row.keys() - {"step"}:
                    self._board.add_scalar(key, row[key], row["step"])

    def close(self) -> None:
        self._bar.close()
        if self._board is not None:
            with self._board_may_fail():
                self._board.close()

    @contextmanager
    def _board_may_fail(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._board = None
            warn(f"cannot write {self._run_dir / 'tensorboard'}: {error}; going on without it")


def plot_loss(run_dir: Path) -> None:
    try:
        with replacing(run_dir / "loss.png") as file:
            draw(read_metrics(run_dir)).savefig(file, format="png", dpi=120)
    except OSError as error:
        warn(f"cannot write {run_dir / 'loss.png'}: {error}")


def draw(rows: list[Row]) -> Any:
    """Returns a figure of the losses, the learning rate and the gradient norm."""
    from matplotlib.figure import Figure

    def curve(key: str) -> tuple[list[int], list[float]]:
        shown = [row for row in rows if row.get(key) is not None]
        return [row["step"] for row in shown], [row[key] for row in shown]

    figure = Figure(figsize=(7, 7), layout="constrained")
    loss, rate, norm = figure.subplots(3, sharex=True, height_ratios=(3, 1, 1))
    loss.plot(*curve("loss"), linewidth=0.8, label="training")
    loss.plot(*curve("val_loss"), "o-", label="validation")
    if (old := curve("old_val_loss"))[0]:
        loss.plot(*old, "x", label="earlier validation sets")
    loss.set(ylabel="loss (nats per token)")
    loss.legend()
    # Crop the first steps and any spikes from the y axis, as they would flatten the rest.
    losses = curve("loss")[1]
    if late := sorted(losses[len(losses) // 10 :]):
        ends = [losses[-1], *curve("val_loss")[1][-1:]]
        low, high = min(losses + curve("val_loss")[1]), max(late[len(late) * 19 // 20], *ends)
        if span := high - low:
            loss.set_ylim(low - span / 20, high + span / 5)
    rate.plot(*curve("lr"))
    rate.set(ylabel="rate", ylim=(0, None))
    norm.plot(*curve("grad_norm"), linewidth=0.8)
    scale = "log" if any(curve("grad_norm")[1]) else "linear"
    norm.set(xlabel="step", ylabel="gradient norm", yscale=scale)
    for axes in (loss, rate, norm):
        axes.grid(alpha=0.3)
    return figure
