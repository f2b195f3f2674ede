"""Runs `--multirun`: a job for each combination of values, in sequence, then a table of results."""

import itertools
import math
import re
import signal
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException

from dist_mars.train.checkpoints.run_folder import new_run_dir, run_config
from dist_mars.train.errors import EXIT_REFUSED, Console, TrainError, report, warn
from dist_mars.train.metrics import read_metrics
from dist_mars.train.settings.config import CONFIG_DIR, TEXT_KEYS, literal, load_config
from dist_mars.train.settings.schema import Config

MAX_JOBS = 1000
MAX_NAME = 200  # file systems allow 255 bytes


@dataclass
class Job:
    name: str
    overrides: list[str]
    cfg: Config | None = None  # None if its config was refused
    folder: Path | None = None
    status: int | None = None


def run(overrides: list[str], start: Callable[[Config, list[str]], int]) -> int:
    """Runs the sweep and returns its exit status. `start` runs one job and returns that job's."""
    from torch.distributed.elastic.multiprocessing.api import SignalException

    jobs = _check_jobs(overrides)
    console = Console(sys.stdout)
    root = new_run_dir() if any(job.cfg and job.cfg.run_dir is None for job in jobs) else None
    stopped = 0
    try:
        for number, job in enumerate(jobs, start=1):
            if job.cfg is None:
                continue
            job.folder = Path(job.cfg.run_dir or root or "").expanduser() / _folder_name(job.name)
            print(f"job {number} of {len(jobs)}: {job.name}", file=console, flush=True)
            try:
                own = [*job.overrides, f"run_dir={literal(job.folder)}"]
                job.status = start(run_config(own), own)
            except (TrainError, OSError) as error:
                job.status = report(error)
            if job.status > 128:
                stopped = job.status
                break
    except SignalException as stop:  # torchrun's handlers outlive its job
        stopped = 128 + stop.sigval
    except KeyboardInterrupt:
        stopped = 128 + signal.SIGINT
    finally:
        print(f"\n{_table(jobs)}", file=console, flush=True)
    if stopped and root:
        print(f"to go on, add run_dir={root}", file=console, flush=True)
    # A crash (1) takes priority over a refusal (2), because only a crash is worth a retry.
    return stopped or min((job.status for job in jobs if job.status), default=0)


def expand(overrides: list[str]) -> dict[str, list[str]]:
    """Returns each job's overrides, under a name made of those that are swept."""
    folders = [b for a, b in itertools.pairwise(overrides) if a in ("--config-dir", "-cd")]
    folders += [a.partition("=")[2] for a in overrides if a.startswith(("--config-dir=", "-cd="))]
    last = {override.partition("=")[0]: i for i, override in enumerate(overrides)}
    axes: list[list[str]] = []
    swept = []
    for i, override in enumerate(overrides):
        choices = None if override in folders else _choices(override, folders)
        if choices is None:
            axes.append([override])
        elif last[override.partition("=")[0]] == i:  # as in Hydra, a key's last override counts
            swept.append(len(axes))
            axes.append(choices)
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise TrainError(f"a sweep may have at most {MAX_JOBS} jobs")
    jobs = itertools.product(*axes)
    return {",".join(job[i] for i in swept) or "job": list(job) for job in jobs}


def _choices(override: str, config_dirs: list[str]) -> list[str] | None:
    """Returns one override for each value of a sweep, or None if `override` is no sweep."""
    key, _, value = override.partition("=")
    is_path = key.lstrip("+") in TEXT_KEYS
    if is_path and not re.fullmatch(r"choice\(.*\)", value):
        return None
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return None  # load_config accepts it, or explains what is wrong
    if not parsed.is_sweep_override():
        return None
    try:
        values = _values(parsed, is_path, config_dirs)
    except (HydraException, ValueError) as error:
        raise TrainError(f"cannot sweep {override}: {error}") from None
    if not values:
        raise TrainError(f"{override} has no values")
    return [f"{key}={value}" for value in values]


def _values(sweep: Override, is_path: bool, config_dirs: list[str]) -> list[str]:
    if isinstance(pattern := sweep.value(), Glob):
        groups = [Path(folder, sweep.key_or_group) for folder in (CONFIG_DIR, *config_dirs)]
        names = {file.stem for group in groups for file in group.expanduser().glob("*.yaml")}
        return pattern.filter(sorted(names))
    if sweep.is_interval_sweep():
        raise ValueError("an interval has no list of values; use range(START,STOP,STEP)")
    if is_path:  # load_config takes a bare path as it is, so Hydra's escapes must not stay in it
        return ["null" if path is None else str(path) for path in sweep.sweep_iterator()]
    return list(itertools.islice(sweep.sweep_string_iterator(), MAX_JOBS + 1))


def _check_jobs(overrides: list[str]) -> list[Job]:
    """Loads every job's config, to report bad ones now and not hours later. The rest still run."""
    jobs = [Job(name, own) for name, own in expand(overrides).items()]
    refusals = {}
    for job in jobs:
        try:
            job.cfg = load_config(job.overrides)
        except TrainError as error:
            job.status, refusals[job.name] = EXIT_REFUSED, error
    if len(refusals) == len(jobs):
        raise refusals[jobs[0].name]
    for name, refusal in refusals.items():
        warn(f"{name} will not run: {refusal}")
    return jobs


def _folder_name(job: str) -> str:
    """Names a job's folder by its values, so that an extended sweep still finds its runs."""
    name = quote(job, safe="=,+", errors="surrogateescape")
    if len(name) <= MAX_NAME:
        return name
    return f"{name[:MAX_NAME]}-{zlib.crc32(name.encode()):08x}"


def _table(jobs: list[Job]) -> str:
    rows = [["job", "status", "step", "loss", "val_loss", "folder"]]
    rows += [[job.name, *_outcome(job), str(job.folder or "-")] for job in jobs]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _outcome(job: Job) -> list[str]:
    if job.status is None or job.folder is None:
        return ["not run" if job.status is None else "refused", "-", "-", "-"]
    try:
        last = read_metrics(job.folder)[-1]
    except (OSError, IndexError):
        last = {}
    if job.status == EXIT_REFUSED and None in (last.get("loss", 0), last.get("val_loss", 0)):
        return ["diverged", str(last["step"]), "-", "-"]
    if 0 < job.status <= 128:  # its rows may be those of an earlier run in that folder
        return ["failed", "-", "-", "-"]
    losses = ["-" if last.get(key) is None else f"{last[key]:.4f}" for key in ("loss", "val_loss")]
    return ["stopped" if job.status else "finished", str(last.get("step", "-")), *losses]
