"""Finds checkpoints, verifies their manifests, and checks that a run may resume from them."""

import json
import math
import os
import re
import stat
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from dist_mars.train.errors import TrainError, warn_once
from dist_mars.train.files import replace_file
from dist_mars.train.settings.schedule import last_held_step
from dist_mars.train.settings.stored import has_required_keys, with_later_keys
from dist_mars.train.world import World

FORMAT_VERSION = 1
NAME = re.compile(r"step-\d{8,}")
FILE = re.compile(r"\.metadata|__\d+_\d+\.distcp")
MODEL_FILES = {"config.json", "generation_config.json"}
MAX_BYTES = 1 << 24

# Keys, and groups of keys, that a resumed run may change. Data is compared by its tokens
# instead of its path, so that it can move.
MAY_CHANGE = re.compile(
    r"nproc|device|run_dir|steps|micro_batch_size|autocast|max_skipped_in_a_row|timeout_seconds"
    r"|compile|init_from|branch_from|schedule\.decay_fraction|(eval|checkpoint|log|strategy|data)\..*"
    r"|model\.(find_unused_parameters|activation_checkpointing)"
    r"|optimizer\.(foreach|fused|skip_nonfinite|state_dtype)"
)
# Under wsd these are free to change, until the decay begins.
DECAY_KEYS = ("steps", "schedule.decay", "schedule.decay_fraction", "schedule.final_lr_factor")


class Damaged(TrainError):
    """Raised when a checkpoint's files are not as they were written."""


@dataclass
class Progress:
    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


@dataclass
class Manifest:
    progress: Progress
    config: dict[str, Any]
    data: str
    checksums: dict[str, int]
    # As `choose_groups` gave them. Version 0.1 did not store them.
    groups: list[dict[str, Any]] | None = None
    # For an export, which may run in another folder, or after model.name is gone.
    tokenizer: str | None = None
    model_files: dict[str, str] = field(default_factory=dict)
    # The fingerprint of the validation tokens. Version 0.2 did not store it.
    held_out: str | None = None

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        fields["checksum"] = _own_checksum(fields)
        replace_file(folder / "manifest.json", json.dumps(fields, indent=1))

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            if _require_regular(folder / "manifest.json").stat().st_size > MAX_BYTES:
                raise Damaged(f"manifest.json is over {MAX_BYTES:,} bytes")
            fields = json.loads((folder / "manifest.json").read_bytes())
            # Checked first, since the changed byte may be the version.
            if "checksum" in fields and fields["checksum"] != _own_checksum(fields):
                raise Damaged("manifest.json fails its checksum")
            if fields["format_version"] > FORMAT_VERSION:
                raise TrainError(
                    f"{folder} has format version {fields['format_version']}, and this release "
                    f"reads up to {FORMAT_VERSION}; upgrade dist-mars"
                )
            if "checksum" not in fields:
                raise Damaged("manifest.json has no checksum")
            known = {key: fields[key] for key in Manifest.__annotations__ if key in fields}
            progress = known["progress"] = Progress(**fields["progress"])
            manifest = Manifest(**known)
            if odd := manifest._malformed_field():
                raise Damaged(f"manifest.json has {odd} that no run writes")
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise Damaged(f"manifest.json cannot be read ({error!s:.200})") from None
        # A copy that the user keeps for a branch or an export may have any other name.
        if NAME.fullmatch(folder.name) and folder.name != folder_name(progress.step):
            raise Damaged(f"manifest.json is that of step {progress.step}")
        return manifest

    def _malformed_field(self) -> str | None:
        """Names the first malformed field. A checksum can be forged, and the fields name files."""
        names = [name for group in self.groups or () for name in group["params"]]
        texts = [self.data, self.tokenizer or "", *self.model_files.values(), *names]
        sound = {
            "progress": all(type(n) is int and n >= 0 for n in vars(self.progress).values()),
            "checksums": ".metadata" in self.checksums and all(map(FILE.fullmatch, self.checksums)),
            "model_files": self.model_files.keys() <= MODEL_FILES,
            "a config": has_required_keys(self.config),
            "a value": all(isinstance(text, str) for text in texts),
        }
        return next((name for name, holds in sound.items() if not holds), None)

    def verify(self, folder: Path, part: int, parts: int) -> None:
        """Checks the checksums of every `parts`-th file, starting at index `part`."""
        for name in sorted(self.checksums)[part::parts]:
            try:
                if checksum(folder / name) != self.checksums[name]:
                    raise Damaged(f"{name} fails its checksum")
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None
            except OSError as error:
                raise Damaged(str(error)) from None

    def differences(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the stored value of each key that `config` changes but may not."""
        free = DECAY_KEYS if self.same_until_decay(config) else ()
        stored = dict.fromkeys(config) | with_later_keys(self.config)
        return {
            key: was
            for key, was in stored.items()
            if config.get(key) != was and key not in free and not MAY_CHANGE.fullmatch(key)
        }

    def same_validation(self, config: dict[str, Any], data: str, held_out: str) -> bool:
        """Returns whether a run with this config and these fingerprints extends `val_loss`."""
        changed = {key for key, value in config.items() if value != self.config.get(key)}
        if self.held_out is not None:
            return held_out == self.held_out and "eval.sequences" not in changed
        keys = {"eval.sequences", "data.val_path", "data.val_fraction"}
        return not changed & keys and (data == self.data or config["data.val_path"] is not None)

    def same_until_decay(self, config: dict[str, Any]) -> bool:
        """Returns whether the stored schedule and that of `config` agree until a wsd decay."""
        decays = {self.config["schedule.decay"], config["schedule.decay"]}
        return decays - {"constant"} == {"wsd"}

    def overrun(self, folder: Path, config: dict[str, Any]) -> str | None:
        """Returns a message if this checkpoint is past the step where `config` departs from it."""
        step = self.progress.step
        if config["steps"] < step:
            return f"steps={config['steps']} contradicts {folder}, which is further on"
        changed = [key for key in DECAY_KEYS if config[key] != self.config.get(key)]
        if changed and self.same_until_decay(config):
            held = min(_last_held_step(config), _last_held_step(self.config))
            if step > held:
                return (
                    f"{changed[0]}={config[changed[0]]} contradicts {folder}, as the two schedules "
                    f"part after step {held}"
                )
        return None

    def check_config(self, folder: Path, config: dict[str, Any], advice: str) -> None:
        for key, was in self.differences(config).items():
            raise TrainError(
                f"{key}={config.get(key)} contradicts {folder}, which has {key}={was}; {advice}"
            )

    def check_continues(self, folder: Path, config: dict[str, Any], data: str) -> None:
        advice = "restore that, or use another run_dir"
        self.check_config(folder, config, advice)
        if data != self.data:
            raise TrainError(
                f"the training data ({data}) contradicts {folder} ({self.data}); {advice}"
            )
        if overrun := self.overrun(folder, config):
            raise TrainError(
                f"{overrun}; to go on from an earlier checkpoint, add "
                f"branch_from={folder.parents[1]} and use another run_dir"
            )


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoints_in(path: str, what: str) -> list[Path]:
    """Returns a run folder's checkpoints, newest first, or `path` itself if it is one."""
    folder = Path(os.path.realpath(os.path.expanduser(path)))
    if (folder / ".metadata").exists():
        return [folder]
    if found := complete_checkpoints(folder / "checkpoints") or complete_checkpoints(folder):
        return found
    raise TrainError(f"{what} {'holds no checkpoint' if folder.exists() else 'does not exist'}")


def valid_checkpoints(folders: list[Path], world: World | None) -> Iterator[tuple[Path, Manifest]]:
    """Yields the undamaged checkpoints and warns of the others. Ranks share the reading."""
    part, parts = (world.rank, world.size) if world else (0, 1)
    for folder in folders:
        try:
            with world.raise_on_all_ranks() if world else nullcontext():
                manifest = Manifest.read(folder)
                manifest.verify(folder, part, parts)
            yield folder, manifest
        except Damaged as damage:
            warn_once(f"{folder} is damaged: {damage}")


def run_of(checkpoint: Path) -> Path:
    """Returns the checkpoint's run folder, or the checkpoint itself if it was copied out of one."""
    return checkpoint.parents[1] if checkpoint.parent.name == "checkpoints" else checkpoint


def complete_checkpoints(root: Path) -> list[Path]:
    """Returns the finished checkpoints in `root`, newest first."""
    folders = [path for path in root.glob("step-*") if NAME.fullmatch(path.name)]
    return sorted(folders, key=lambda path: -int(path.name[len("step-") :]))


def _last_held_step(config: dict[str, Any]) -> float:
    if config["schedule.decay"] == "constant":
        return math.inf
    return last_held_step(
        config["steps"], config["schedule.warmup_steps"], config["schedule.decay_fraction"]
    )


def _own_checksum(fields: dict[str, Any]) -> int:
    others = {key: value for key, value in fields.items() if key != "checksum"}
    return zlib.crc32(json.dumps(others, sort_keys=True).encode())


def _require_regular(path: Path) -> Path:
    """Returns `path` if it is a regular file. A pipe or a device would be read without end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise Damaged(f"{path.name} is not a regular file")
    return path


def checksum(path: Path) -> int:
    value = 0
    with open(_require_regular(path), "rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value
