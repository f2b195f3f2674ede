"""Makes a folder a run's own, without touching a file that no run wrote."""

import os
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import yaml
from filelock import Timeout

from dist_mars.train.checkpoints.manifest import NAME, complete_checkpoints
from dist_mars.train.errors import TrainError
from dist_mars.train.files import lock

FILES = ("config.yaml", "metrics.jsonl", "loss.png")
# Every release's config.yaml has these.
CONFIG_KEYS = {"run_dir", "max_skipped_in_a_row", "schedule", "checkpoint", "optimizer", "strategy"}


def new_run_dir() -> Path:
    Path("runs").mkdir(exist_ok=True)
    # The random ending keeps runs apart that start in the same second.
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
    folder.chmod(Path("runs").stat().st_mode)
    return Path("runs", folder.name)


def claim(run_dir: Path, stack: ExitStack) -> None:
    """Holds the folder until `stack` closes."""
    if foreign := _foreign_files(run_dir):
        raise TrainError(
            f"{foreign[0]} was not written by a run, and this one would replace it; "
            "move it, or use another run_dir"
        )
    try:
        lock(run_dir / ".lock", stack, wait=False)
    except Timeout:
        raise TrainError(f"a run is using {run_dir}") from None
    # Before anything is written: a save that was cut short may have filled the disk.
    remove_partial_checkpoints(run_dir / "checkpoints")


def remove_partial_checkpoints(root: Path) -> None:
    for folder in root.glob("step-*.partial"):
        if NAME.fullmatch(folder.stem):
            shutil.rmtree(folder, ignore_errors=True)


def _foreign_files(run_dir: Path) -> list[Path]:
    """A run takes the lock first, then writes its config, and only then the rest."""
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
        tree = yaml.safe_load(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, yaml.YAMLError):
        return False
    return isinstance(tree, dict) and tree.keys() >= CONFIG_KEYS
