"""Finds the files that `data.path` names."""

import glob
import os
import re
import sysconfig
import unicodedata
from pathlib import Path

from dist_mars.train.data.cache import is_cache_file
from dist_mars.train.errors import TrainError

# Tests hold files in broken encodings on purpose, and the rest is generated or not the library's.
NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
RUN_FILES = re.compile(
    r"(config\.yaml|metrics\.jsonl|loss\.png|checkpoints|tensorboard|earlier-\d{8}-.*)(\.partial)?"
)
# macOS puts a hidden `.name.icloud` in the place of `name`, so a shard would go missing unseen.
ICLOUD = ".icloud"


def find_files(key: str, pattern: str, cache: Path | None = None) -> list[Path]:
    """Returns the files of a path, a folder or a glob, in the same order on every machine."""
    expanded = os.path.expanduser(pattern)
    # A name that exists is taken as it is, even with brackets in it.
    matches = [expanded] if os.path.exists(expanded) else glob.glob(expanded, recursive=True)
    folder, name = os.path.split(expanded)
    matches += glob.glob(os.path.join(folder, f".{name}{ICLOUD}"), recursive=True)
    files = set()
    for match in map(Path, matches):
        for path in _visible_files(match) if match.is_dir() else [match]:
            if _written_by_a_run(path) or (cache and is_cache_file(path, cache)):
                continue
            if path.suffix == ICLOUD:
                raise TrainError(f"{key}: {path} is a placeholder for a file in iCloud; fetch it")
            if not path.exists():
                raise TrainError(f"{key}: {path} is a link to a file that is missing")
            if not path.is_file():
                raise TrainError(f"{key}: {path} is not a regular file")
            files.add(Path(os.path.abspath(path)))
    if not files:
        raise TrainError(f"{key}: no file found at {pattern}")
    return sorted(files, key=lambda path: unicodedata.normalize("NFC", str(path)))


def stdlib_files(val_fraction: float) -> tuple[list[Path], list[Path]]:
    """Returns the running Python's own source, as training files and held-out files."""
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for folder, folders, names in os.walk(root):
        folders[:] = set(folders) - NOT_STDLIB
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    files = sorted(path for path in files if path.is_file() and path.stat().st_size)
    if len(files) < 2:
        raise TrainError(f"this Python has no library source in {root}; set data.path")
    held_out = files[:: max(2, round(1 / val_fraction))]
    return sorted(set(files) - set(held_out)), held_out


def _visible_files(root: Path) -> list[Path]:
    files, seen = [], set()
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links can form a loop
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(folder, name) for name in names if name[0] != "." or name.endswith(ICLOUD)]
    return files


def _written_by_a_run(path: Path) -> bool:
    """Returns whether `path` is the output of a run, whose folder is known by its lock file."""
    return any(
        RUN_FILES.fullmatch(part.name) and part.with_name(".lock").exists()
        for part in (path, *path.parents)
    )
