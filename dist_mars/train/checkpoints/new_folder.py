"""Fills a new or empty folder so that a crash leaves nothing that looks finished."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dist_mars.train.errors import TrainError
from dist_mars.train.files import lock, sync

SCRATCH = ".dist-mars-partial"


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields a scratch folder whose files move to `out` on success. Clears a failed attempt's."""
    # One that exists may be a mount or a shell's working folder, and so cannot be replaced.
    inside = out.exists()
    scratch = out / SCRATCH if inside else out.with_name(f".{out.name}{SCRATCH}")
    files, moved = scratch / "files", scratch / "moved"
    if inside and {p.name for p in out.iterdir()} - {SCRATCH, *_names_in(moved)}:
        raise TrainError(f"{out} is not empty; export to a new folder")

    def undo() -> None:
        for name in sorted(_names_in(moved), key=_is_main_file, reverse=True):
            (out / name).unlink(missing_ok=True)
        for folder in files, moved:
            shutil.rmtree(folder, ignore_errors=True)

    with ExitStack() as stack:
        scratch.mkdir(parents=True, exist_ok=True)
        lock(scratch / "lock", stack, busy=f"another export is writing {out}")
        try:
            undo()
            files.mkdir()
            yield files
            for path in filter(Path.is_file, files.rglob("*")):
                path.chmod(files.stat().st_mode & 0o666)  # safetensors ignores the umask
                sync(path)
            if inside:
                moved.mkdir()
                for name in sorted(_names_in(files), key=_is_main_file):
                    (moved / name).touch()  # so that a retry knows it may remove this file
                    (files / name).rename(out / name)
            else:
                files.rename(out)
        except BaseException:
            with suppress(OSError):
                undo()
                shutil.rmtree(scratch)
            raise
    shutil.rmtree(scratch, ignore_errors=True)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*")]


def _is_main_file(name: str) -> bool:
    return name in ("model.safetensors", "model.safetensors.index.json")
