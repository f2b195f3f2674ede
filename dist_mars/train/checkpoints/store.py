"""Saves in the background, and resumes from the newest valid checkpoint.

The ranks write `step-N.partial`. Once all have finished, rank 0 adds the manifest and renames the
folder. Only then are older ones removed, so no crash or full disk costs the last good one.
"""

import glob
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException

from dist_mars import param_groups
from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.train.checkpoints.manifest import (
    Manifest,
    Progress,
    checkpoints_in,
    checksum,
    complete_checkpoints,
    folder_name,
    valid_checkpoints,
)
from dist_mars.train.checkpoints.named_state import (
    load_named_state,
    load_weights,
    named_state,
    shape_mismatch,
)
from dist_mars.train.checkpoints.reader import Reader
from dist_mars.train.checkpoints.run_folder import remove_partial_checkpoints
from dist_mars.train.data.corpus import Corpus
from dist_mars.train.errors import TrainError, warn_once
from dist_mars.train.files import sync
from dist_mars.train.models.huggingface import HuggingFaceLM
from dist_mars.train.settings.config import flatten
from dist_mars.train.settings.optimizers import Group, choose_groups
from dist_mars.train.settings.schedule import end_of_hold
from dist_mars.train.settings.schema import Config, MarsConfig, OptimizerConfig
from dist_mars.train.settings.stored import ORIGINS, same_path
from dist_mars.train.strategy import Strategy
from dist_mars.train.world import World

Failure = OSError | TrainError


class Checkpoints:
    """Saves and loads a run's checkpoints. Every rank calls each method, in the same order."""

    def __init__(self, cfg: Config, corpus: Corpus, strategy: Strategy, world: World) -> None:
        self._cfg, self._strategy, self._world = cfg, strategy, world
        self._data, self._held_out = corpus.fingerprint(), corpus.fingerprint(held_out=True)
        self._config, self._root = flatten(cfg), Path(str(cfg.run_dir), "checkpoints")
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[Failure | None] | None = None
        self.source: Path | None = None  # the checkpoint that `start` loaded
        self.resumed = False  # whether that is the run's own
        self.same_validation = True  # whether its val_loss can be compared with this run's

    def start(self) -> Progress:
        """Loads the run's own newest checkpoint, or else what the config starts it from.

        The optimizers are built here, since a run keeps the groups with which it began."""
        cfg = self._cfg
        # Rank 0's listing counts, since a network file system may show the others an older one.
        if folders := self._world.gather(complete_checkpoints(self._root))[0]:
            self.resumed = True
            return self._resume(folders)
        if cfg.branch_from is not None:
            return self._branch(cfg.branch_from, f"branch_from={cfg.branch_from}")
        if cfg.init_from is not None:
            self._init_from(cfg.init_from, f"init_from={cfg.init_from}")
        self._strategy.build_optimizers(choose_groups(cfg.optimizer, self._strategy.model))
        return Progress()

    def _resume(self, folders: list[Path]) -> Progress:
        for folder, manifest in self._valid(folders):
            manifest.check_continues(folder, self._config, self._data)
            for key in ORIGINS:
                if (typed := self._config[key]) and not same_path(typed, manifest.config.get(key)):
                    raise TrainError(
                        f"{key}={typed} contradicts {folder}, which did not start from there; "
                        f"leave {key} out to resume, or use another run_dir"
                    )
            self._restore(folder, manifest)
            if self._world.rank == 0:
                # Kept for inspection, but no longer counted.
                for damaged in folders[: folders.index(folder)]:
                    shutil.rmtree(damaged.with_suffix(".damaged"), ignore_errors=True)
                    damaged.rename(damaged.with_suffix(".damaged"))
            return manifest.progress
        raise TrainError(f"no checkpoint in {self._root} is whole; remove it to start again")

    def _branch(self, source: str, what: str) -> Progress:
        why = "none is whole"
        for folder, manifest in self._valid(checkpoints_in(source, what)):
            manifest.check_config(folder, self._config, "restore that, or use init_from")
            if overrun := manifest.overrun(folder, self._config):
                why = overrun
            elif manifest.progress.step == self._cfg.steps:
                why = f"{folder} has done all {self._cfg.steps} steps"
            else:
                if manifest.data != self._data:
                    warn_once(f"the branch trains on other data than {source} did")
                self._restore(folder, manifest)
                return manifest.progress
        raise TrainError(f"{what} has no checkpoint to go on from: {why}")

    def _restore(self, folder: Path, manifest: Manifest) -> None:
        steps = manifest.config["steps"]
        if steps != self._cfg.steps and not manifest.same_until_decay(self._config):
            warn_once(f"steps was {steps}; the schedule now follows the new")
        reader, model = self._reader(folder), self._strategy.model
        if difference := shape_mismatch(self._strategy, reader):
            raise TrainError(f"{folder} is of another model: {difference}")
        groups = manifest.groups or _legacy_groups(self._cfg.optimizer, model, reader)
        trained = {name for name, p in model.named_parameters() if p.requires_grad}
        if odd := trained ^ {name for group in groups for name in group["params"]}:
            raise TrainError(f"{min(odd)} is frozen here or in {folder}; use init_from")
        try:
            self._strategy.build_optimizers(groups)
        except (ValueError, TypeError) as error:
            raise TrainError(f"the groups in {folder} do not fit: {error}; use init_from") from None
        load_named_state(self._strategy, reader)
        self.same_validation = manifest.same_validation(self._config, self._data, self._held_out)
        if not self.same_validation:
            warn_once("the validation set has changed, so earlier losses become old_val_loss")
        self.source = folder

    def _init_from(self, source: str, what: str) -> None:
        for folder, manifest in self._valid(checkpoints_in(source, what)):
            changed = manifest.differences(self._config).items()
            had = " ".join(f"{key}={was}" for key, was in changed if key.startswith("model."))
            if difference := shape_mismatch(self._strategy, reader := self._reader(folder)):
                raise TrainError(
                    f"{what} is another model: {difference}; it had {had or 'other code'}"
                )
            if had:
                warn_once(f"the weights fit, but {what} had {had}")
            load_weights(self._strategy, reader)
            self.source = folder
            return
        raise TrainError(f"no checkpoint of {what} is whole")

    def _reader(self, folder: Path) -> Reader:
        with self._world.raise_on_all_ranks():
            return Reader(folder)

    def _valid(self, folders: list[Path]) -> Iterator[tuple[Path, Manifest]]:
        return valid_checkpoints(self._world.gather(folders)[0], self._world)

    def save(self, progress: Progress) -> None:
        """Starts a save in the background, and returns as soon as the state has been copied."""
        if self._cfg.checkpoint.keep == 0:
            return
        if failure := self.wait():
            warn_once(f"{failure}; earlier checkpoints are kept")
        if self._world.rank == 0:
            remove_partial_checkpoints(self._root)
        self._world.gather(None, self._world.background)  # a barrier: no rank writes before that
        folder = self._root / f"{folder_name(progress.step)}.partial"
        # To copy ahead, the writer's thread would open a CUDA context on GPU 0, on every rank.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        writing = dcp.async_save(
            named_state(self._strategy), storage_writer=writer, process_group=self._world.background
        )
        self._pending = self._thread.submit(self._finish, writing, folder, replace(progress))

    def failure_so_far(self) -> Failure | None:
        """Returns the error of a save that has already ended. It waits for no other rank."""
        return self.wait() if self._pending is not None and self._pending.done() else None

    def wait(self) -> Failure | None:
        """Waits for the save in progress. Returns why it failed, if it did."""
        pending, self._pending = self._pending, None
        return pending.result() if pending else None

    def _finish(self, writing: Any, folder: Path, progress: Progress) -> Failure | None:
        world = self._world
        try:
            with world.raise_on_all_ranks(world.background):
                own = self._checksums(writing, folder)
            parts = world.gather(own, world.background)
            with world.raise_on_all_ranks(world.background):
                if world.rank == 0:
                    self._publish(folder, progress, {k: v for x in parts for k, v in x.items()})
        except (OSError, TrainError) as error:
            kind = OSError if isinstance(error, OSError) else TrainError  # OSError exits with 1
            return kind(f"the checkpoint of step {progress.step} was not saved: {error}")
        finally:
            if world.rank == 0:
                remove_partial_checkpoints(self._root)
        return None

    def _checksums(self, writing: Any, folder: Path) -> dict[str, int]:
        """Waits for this rank's files to be written, and returns their checksums."""
        try:
            writing.result()
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            free = shutil.disk_usage(self._root.parent).free
            raise OSError(f"{cause} ({free:,} bytes are free)") from None
        rank = self._world.rank
        own = [*folder.glob(f"__{rank}_*"), *([folder / ".metadata"] if rank == 0 else [])]
        return {path.name: checksum(path) for path in own}

    def _publish(self, folder: Path, progress: Progress, checksums: dict[str, int]) -> None:
        if missing := [name for name in checksums if not (folder / name).exists()]:
            raise TrainError(f"rank 0 cannot see {missing[0]}; all nodes must share run_dir")
        manifest = Manifest(progress, self._config, self._data, checksums, self._strategy.groups)
        manifest.held_out = self._held_out
        if isinstance(model := self._strategy.model, HuggingFaceLM):
            manifest.model_files = model.config_files
            if os.path.isdir(tokenizer := self._cfg.model.tokenizer):
                manifest.tokenizer = os.path.abspath(tokenizer)
        manifest.write(folder)
        sync(folder)
        folder.rename(folder.with_suffix(""))
        sync(self._root)
        before_decay = folder_name(end_of_hold(self._cfg) or 0)  # kept for branch_from
        for old in complete_checkpoints(self._root)[self._cfg.checkpoint.keep :]:
            if old.name != before_decay:
                old.rename(old.with_suffix(".partial"))  # so that a half-deleted one is ignored


def _legacy_groups(cfg: OptimizerConfig, model: nn.Module, reader: Reader) -> list[Group]:
    """Rebuilds the groups of a version 0.1 checkpoint. Its state shows each tensor's rule."""
    overrides: dict[str, Group] = {}
    if isinstance(cfg, MarsConfig) and cfg.auto_groups and not is_elementwise(cfg.mars_type):
        decay = cfg.weight_decay
        keys = {key.removesuffix("_codes") for key in reader.metadata.state_dict_metadata}
        for group in param_groups(model, cfg.mars_type):
            for name in group["param_names"]:
                rule = "adamw" if f"optimizer.{name}.exp_avg_sq" in keys else cfg.mars_type
                if rule != group["mars_type"]:
                    overrides[glob.escape(name)] = {"mars_type": rule, "weight_decay": decay}
    return choose_groups(cfg, model, _legacy_embeddings, overrides)


def _legacy_embeddings(model: nn.Module, with_head: bool) -> set[Tensor]:
    """Returns the tensors that version 0.1 took for the embeddings and the head."""
    embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    last = [m for m in model.modules() if with_head and isinstance(m, nn.Linear)][-1:]
    heads = [m for m in last if m.out_features in {table.num_embeddings for table in embeddings}]
    return {m.weight for m in embeddings} | {m.weight for m in heads}
