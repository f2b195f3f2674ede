"""Creates and locks a run's folder, without touching any file that a run did not write."""

import os
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import yaml

from dist_mars.train.checkpoints.manifest import (
    NAME,
    Damaged,
    Manifest,
    checkpoints_in,
    complete_checkpoints,
)
from dist_mars.train.errors import TrainError
from dist_mars.train.files import lock
from dist_mars.train.settings.config import load_config
from dist_mars.train.settings.schema import Config
from dist_mars.train.settings.yaml_files import read_yaml

FILES = ("config.yaml", "metrics.jsonl", "loss.png")
# Every release's config.yaml has these.
CONFIG_KEYS = {"run_dir", "max_skipped_in_a_row", "schedule", "checkpoint", "optimizer", "strategy"}


def run_config(overrides: list[str]) -> Config:
    """Returns the command's config, on top of that of the run it resumes or branches from."""
    runs = []

    def stored_in(run: str) -> dict[str, Any] | None:
        if stored := stored_config(run):
            runs.append(run)
        return stored

    try:
        return load_config(overrides, stored_in)
    except TrainError as error:
        if not runs:
            raise
        origin = f"the keys left out come from the newest manifest.json in {runs[0]}"
        raise TrainError(f"{error} ({origin})") from None


def stored_config(run: str | None) -> dict[str, Any] | None:
    """Returns the config in the newest readable manifest. The ranks report damage later."""
    with suppress(TrainError, OSError):
        for folder in checkpoints_in(run, run) if run else ():
            with suppress(Damaged):
                return Manifest.read(folder).config
    return None


def new_run_dir() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return _new_folder(Path("runs"), "")


def set_aside(run_dir: Path, config: str) -> Path | None:
    """Moves the logs of a run that left no checkpoint into a subfolder, and returns that."""
    own = run_dir / "config.yaml"
    found = [run_dir / name for name in FILES[1:] if (run_dir / name).exists()]
    has_rows = any(path.name == "metrics.jsonl" and path.stat().st_size for path in found)
    if not own.exists() or (not has_rows and own.read_bytes() == config.encode()):
        return None
    folder = _new_folder(run_dir, "earlier-")
    for path in *found, own:  # the config goes last, as it shows that the others are a run's
        path.rename(folder / path.name)
    return folder


def _new_folder(parent: Path, prefix: str) -> Path:
    # The random ending keeps runs apart that start in the same second.
    folder = Path(tempfile.mkdtemp(prefix=time.strftime(f"{prefix}%Y%m%d-%H%M%S-"), dir=parent))
    folder.chmod(parent.stat().st_mode)
    return parent / folder.name


def claim(run_dir: Path, stack: ExitStack) -> None:
    """Locks the folder until `stack` closes. Refuses it if a run would overwrite foreign files."""
    if foreign := _foreign_files(run_dir):
        raise TrainError(
            f"{foreign[0]} was not written by a run, or is damaged, and this one would replace it; "
            "move it, or use another run_dir"
        )
    lock(run_dir / ".lock", stack, busy=f"a run is using {run_dir}")
    # Before anything is written: a save that was cut short may have filled the disk.
    remove_partial_checkpoints(run_dir / "checkpoints")


def remove_partial_checkpoints(root: Path) -> None:
    for folder in root.glob("step-*.partial"):
        if NAME.fullmatch(folder.stem):
            shutil.rmtree(folder, ignore_errors=True)


def _foreign_files(run_dir: Path) -> list[Path]:
    """Returns the files that a run would overwrite, but that no run wrote.

    A run creates its lock, then its config, and only then the rest."""
    root, config = run_dir / "checkpoints", run_dir / "config.yaml"
    saved = any((folder / "manifest.json").exists() for folder in complete_checkpoints(root))
    begun = saved or (run_dir / ".lock").exists()
    configured = begun and _is_our_config(config)
    paths = [] if configured else [config]
    if not begun:
        paths += [run_dir / f"{name}.partial" for name in FILES[:2]]
    if not (configured or saved):
        paths += [*(run_dir / name for name in FILES[1:]), *root.glob(f"step-{'[0-9]' * 8}*")]
    return [path for path in paths if os.path.lexists(path)]


def _is_our_config(path: Path) -> bool:
    try:
        tree = path.is_file() and yaml.safe_load(read_yaml(path))
    except (TrainError, ValueError, yaml.YAMLError):
        return False
    return isinstance(tree, dict) and tree.keys() >= CONFIG_KEYS
