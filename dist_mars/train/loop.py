"""The training loop: sets a run up on one rank, then steps, validates, logs and saves."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch

from dist_mars.train.checkpoints.manifest import Progress, checkpoints_in, run_of
from dist_mars.train.checkpoints.run_folder import claim, new_run_dir, set_aside, stored_config
from dist_mars.train.checkpoints.store import Checkpoints
from dist_mars.train.data.batches import train_batch, val_batches
from dist_mars.train.data.corpus import Corpus, check_keeps_held_out, load_corpus
from dist_mars.train.errors import Diverged, TrainError, explain_errors, warn
from dist_mars.train.files import replace_file
from dist_mars.train.metrics import Metrics, Row, plot_loss
from dist_mars.train.models.build import build_model
from dist_mars.train.models.costs import check_fits
from dist_mars.train.settings.config import flatten, to_yaml
from dist_mars.train.settings.schedule import end_of_hold, learning_rate
from dist_mars.train.settings.schema import Config
from dist_mars.train.step import Outcome, read_outcomes, train_step, validate
from dist_mars.train.stop import stop_requests
from dist_mars.train.strategy import Strategy
from dist_mars.train.summary import last_line, summary
from dist_mars.train.world import World, ranks_on_this_node

# Keys that may differ between nodes. The data is compared by its tokens, not by its paths.
PER_NODE = ("nproc", "data.path", "data.val_path", "data.cache_dir")


@explain_errors()
def train(cfg: Config, world: World) -> Progress:
    """Trains until `cfg.steps` or until asked to stop, and returns how far it got."""
    with ExitStack() as stack:
        # A folder that exists is claimed first, which may free the disk. A new one is made last,
        # so that a refusal leaves none behind.
        given = Path(cfg.run_dir).expanduser().absolute() if cfg.run_dir is not None else None
        claimed = None
        with world.raise_on_all_ranks():
            if world.rank == 0 and given is not None and given.exists():
                claim(claimed := given, stack)
            elif world.rank == 0:  # before the corpus is tokenized, which may take hours
                for key in ("init_from", "branch_from"):
                    if (origin := getattr(cfg, key)) is not None:
                        checkpoints_in(origin, f"{key}={origin}")
        cfg = replace(cfg, autocast=uses_autocast(cfg, world))
        # A stored run's files are not checked again: its manifest shows if they have changed.
        resumed = stored_config(cfg.run_dir)
        stored = resumed or stored_config(cfg.branch_from) or {}
        paths = [stored.get("data.path"), stored.get("data.val_path")]
        known = bool(resumed) or paths == [cfg.data.path, cfg.data.val_path]
        with world.raise_on_all_ranks():
            blueprint = build_model(cfg, strict=not stored and cfg.init_from is None)
            here = replace(cfg, nproc=ranks_on_this_node())
            check_fits(blueprint.model, blueprint.vocab_size, here, world.device, world.size)
        with world.abort_on_error():
            vocab_size, shown = blueprint.vocab_size, cfg.log.progress
            if stored and not resumed:
                check_keeps_held_out(cfg.data, stored)
            corpus = load_corpus(cfg.data, cfg.model, vocab_size, shown, strict=not known)
            _check_ranks_agree(cfg, corpus.fingerprint(), world)
        strategy = Strategy(cfg, blueprint, world)
        with world.raise_on_all_ranks():
            if world.rank == 0 and claimed is None:
                claim(claimed := given or new_run_dir().absolute(), stack)
        run_dir = world.gather(claimed or Path())[0]
        cfg = replace(cfg, run_dir=str(run_dir))

        checkpoints = Checkpoints(cfg, corpus, strategy, world)
        progress = checkpoints.start()
        must_stop = stack.enter_context(stop_requests(cfg.timeout_seconds))
        chosen = summary(cfg, world, strategy, corpus, progress.step, checkpoints.source)
        metrics = None
        with world.raise_on_all_ranks():
            if world.rank == 0:
                if cfg.log.progress:
                    print(chosen, flush=True)
                if not checkpoints.resumed and (aside := set_aside(run_dir, to_yaml(cfg))):
                    warn(f"no checkpoint, so starting again; the old metrics are in {aside}")
                replace_file(run_dir / "config.yaml", to_yaml(cfg))
                source = run_of(checkpoints.source) if checkpoints.source else run_dir
                metrics = Metrics(cfg, run_dir, progress.step, source, checkpoints.same_validation)
                stack.enter_context(closing(metrics))
        failure: Exception | None = None
        try:
            _run_steps(cfg, world, strategy, corpus, checkpoints, metrics, progress, must_stop)
        except Diverged as diverged:
            failure = diverged
        if unsaved := checkpoints.wait():
            failure = failure or unsaved
        if metrics is not None:
            metrics.close()
            plot_loss(run_dir)
        # torchrun ends all ranks as soon as one leaves with an error, so wait for all.
        world.gather(None)
    if failure:
        raise failure
    if metrics is not None and cfg.log.progress:
        print(last_line(cfg, progress.step, metrics.last_row))
    return progress


def _run_steps(
    cfg: Config,
    world: World,
    strategy: Strategy,
    corpus: Corpus,
    checkpoints: Checkpoints,
    metrics: Metrics | None,
    progress: Progress,
    must_stop: Callable[[], bool],
) -> None:
    """Runs the remaining steps. It syncs with the device only when it reads their outcomes."""
    unread: list[Outcome] = []
    began = time.perf_counter()
    for step in range(progress.step + 1, cfg.steps + 1):
        batch = train_batch(corpus.train, cfg, world, step)
        unread.append(train_step(strategy, batch, cfg, world, step))
        if metrics is not None:
            metrics.advance()
        stop = must_stop()
        last = step == cfg.steps or stop
        saving = last or _due(step, cfg.checkpoint.every) or step == end_of_hold(cfg)
        # After a signal, the time that is left goes to the save.
        validating = step == cfg.steps or (_due(step, cfg.eval.every) and not stop)
        if not (step == 1 or saving or validating or _due(step, cfg.log.every)):
            continue

        outcomes, unread = read_outcomes(unread, world), []
        seconds = max(time.perf_counter() - began, 1e-9) / len(outcomes)  # never 0
        for outcome in outcomes:
            row = _count_step(cfg, progress, outcome, seconds, strategy.peak_speed)
            newest = progress.step == step
            if newest and validating:
                batches = val_batches(corpus.val, cfg, world)
                row["val_loss"] = validate(strategy.model, batches, cfg, world)
            divergence = _divergence(cfg, progress, row)
            may_skip = cfg.optimizer.skip_nonfinite and not (last and newest)
            fatal = not may_skip or progress.skipped_in_a_row >= cfg.max_skipped_in_a_row
            if metrics is not None and outcome["skipped"]:
                warn(f"step {progress.step}: skipped an update, as the gradient held inf or NaN")
            if metrics is not None and (newest or divergence or outcome["skipped"]):
                metrics.write(row, sync=saving and newest)
            if divergence and fatal:
                raise Diverged(
                    f"stopped at step {progress.step}, which is not saved: {divergence}. The run "
                    "has probably diverged; try a lower optimizer.lr or a longer warm-up, in a "
                    "new run_dir"
                )
        if metrics is not None and (failure := checkpoints.failure_so_far()):
            warn(f"{failure}; earlier checkpoints are kept")
        if saving and not divergence:
            checkpoints.save(progress)
        if last:
            return
        began = time.perf_counter()


def _count_step(
    cfg: Config, progress: Progress, outcome: Row, seconds: float, peak: float | None
) -> Row:
    """Advances `progress` by one step, and returns that step's metrics."""
    progress.step += 1
    progress.skipped_steps += bool(outcome["skipped"])
    progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if outcome["skipped"] else 0
    tokens = cfg.batch_size * cfg.model.seq_len
    row = {
        "step": progress.step,
        **{key: value for key, value in outcome.items() if key != "skipped"},
        "lr": learning_rate(cfg, progress.step),
        "tokens": tokens * progress.step,
        "tokens_per_second": round(tokens / seconds),
        "skipped_steps": progress.skipped_steps,
    }
    if peak is not None:
        row["mfu"] = tokens / seconds / peak
    return row


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _divergence(cfg: Config, progress: Progress, row: Row) -> str | None:
    """Returns why the run seems to have diverged, if it does. Such weights are not saved."""
    if progress.skipped_in_a_row >= min(2, cfg.max_skipped_in_a_row):
        return (
            f"the gradient held inf or NaN for {progress.skipped_in_a_row} steps in a row "
            f"(max_skipped_in_a_row={cfg.max_skipped_in_a_row})"
        )
    for key in ("loss", "val_loss"):
        if not math.isfinite(row.get(key, 0)):
            return f"{key} is {row[key]}"
    return None


def uses_autocast(cfg: Config, world: World) -> bool:
    if cfg.autocast is not None:
        return cfg.autocast
    return world.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _check_ranks_agree(cfg: Config, fingerprint: str, world: World) -> None:
    own = {key: value for key, value in flatten(cfg).items() if key not in PER_NODE}
    first, *others = world.gather({**own, "data": fingerprint})
    for rank, theirs in enumerate(others, start=1):
        for key, value in first.items():
            if theirs.get(key) != value:
                raise TrainError(f"rank 0 has {key}={value}, but rank {rank} has {theirs.get(key)}")
