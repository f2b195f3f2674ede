"""Runs what the searches ask for in a pool of workers, and keeps what has finished."""

import json
import multiprocessing
import os
import shutil
import statistics
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dist_mars.bench.convergence.arms import ARMS, Run
from dist_mars.bench.convergence.search import Curve, Point, Search, final_loss
from dist_mars.train.data.batches import train_batch
from dist_mars.train.data.corpus import load_corpus
from dist_mars.train.errors import Diverged, TrainError
from dist_mars.train.files import replace_file
from dist_mars.train.loop import train, uses_autocast
from dist_mars.train.metrics import read_metrics
from dist_mars.train.models.build import build_model
from dist_mars.train.settings.config import flatten, load_config
from dist_mars.train.settings.optimizers import choose_groups
from dist_mars.train.step import read_outcomes, train_step
from dist_mars.train.strategy import Strategy
from dist_mars.train.world import World, join_world

TIMED_STEPS = 60


class Pool(ProcessPoolExecutor):
    """One-thread workers that outlive their runs, since starting one takes seconds."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers, multiprocessing.get_context("spawn"), _start_worker)
        self.workers = workers


def load_finished(out: Path, searches: list[Search], extra: list[str]) -> dict[str, Curve]:
    configs = {}
    for start in (search.start for search in searches):
        load_config(start.overrides(extra))  # refuses a bad rate or beta1 before any run
        # Runs of any rate and beta1 share a folder, since their names hold both.
        configs[start.key] = flatten(load_config(replace(start, lr=1, beta1=0.9).overrides(extra)))
    out.mkdir(parents=True, exist_ok=True)
    path = out / "configs.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    for arm, config in configs.items():
        for key, was in stored.get(arm, {}).items():
            if config.get(key) != was:
                raise TrainError(f"{out} holds runs with {key}={was}; use another --out")
    replace_file(path, json.dumps({**stored, **configs}, indent=1))
    return {
        path.parent.name: [Point(*point) for point in json.loads(path.read_text())]
        for path in out.glob("*/points.json")
    }


def run_missing(
    pool: Pool, out: Path, searches: list[Search], extra: list[str], done: dict[str, Curve]
) -> None:
    """Trains the runs that the searches ask for, and adds their curves to `done`."""
    running: dict[Future[Curve], Run] = {}
    while True:
        runs = [run for search in searches for part in search.plan(done) for run in part]
        waiting = [run for run in runs if run.name not in done and run not in running.values()]
        # No run is queued: after Ctrl-C, the pool would still start it.
        for run in waiting[: pool.workers - len(running)]:
            running[pool.submit(_train, run, extra, out / run.name)] = run
        if not running:
            return
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            name = running.pop(future).name
            done[name] = future.result()
            print(f"{name}: validation loss {final_loss(done[name]):.4f}", flush=True)


def time_steps(pool: Pool, out: Path, runs: list[Run], extra: list[str]) -> dict[str, float]:
    """Returns each arm's seconds a step. If one is new, all are timed again, to be comparable."""
    path = out / "step_seconds.json"
    seconds: dict[str, float] = json.loads(path.read_text()) if path.exists() else {}
    if any(run.key not in seconds for run in runs):
        seconds = dict(zip((run.key for run in runs), pool.submit(_time, runs, extra).result()))
        replace_file(path, json.dumps(seconds, indent=1))
    return seconds


def _start_worker() -> None:
    def leave_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    torch.set_num_threads(1)


@cache
def _world(device: str) -> World:
    """Joins a one-rank job, which a process can do only once."""
    return join_world(load_config([f"device={device}"]))


def set_adamw_beta1(beta1: float | None, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Sets beta1 of the AdamW groups before a step, as the config has one `betas` for all."""
    for group in optimizer.param_groups:
        if beta1 is not None and "betas" in group and group.get("mars_type", "adamw") == "adamw":
            for key in group.keys() & {"betas", "betas_1d"}:
                group[key] = (beta1, group["betas"][1])


def _train(run: Run, extra: list[str], run_dir: Path) -> Curve:
    cfg = load_config([*run.overrides(extra), f"run_dir={run_dir}"])
    shutil.rmtree(run_dir, ignore_errors=True)
    hook = partial(set_adamw_beta1, ARMS[run.arm].adamw_beta1)
    curve = []
    with register_optimizer_step_pre_hook(hook), suppress(Diverged):
        if train(cfg, _world(cfg.device)).step < cfg.steps:
            raise KeyboardInterrupt
        curve = [Point(r["step"], r["val_loss"]) for r in read_metrics(run_dir) if "val_loss" in r]
    if any(point.loss is None for point in curve):
        curve = []
    replace_file(run_dir / "points.json", json.dumps(curve))
    return curve


def _time(runs: list[Run], extra: list[str]) -> list[float]:
    """Returns each run's median seconds a step. Runs alternate, as a machine's speed drifts."""
    configs = [load_config(run.overrides(extra)) for run in runs]
    world = _world(configs[0].device)
    # CPU time leaves out the waits for a core that other work holds.
    clock = time.process_time if world.device.type == "cpu" else time.perf_counter
    arms = []
    for cfg in configs:
        cfg = replace(cfg, autocast=uses_autocast(cfg, world))
        blueprint = build_model(cfg)
        corpus = load_corpus(cfg.data, cfg.model, blueprint.vocab_size, False)
        strategy = Strategy(cfg, blueprint, world)
        strategy.build_optimizers(choose_groups(cfg.optimizer, strategy.model))
        arms.append((cfg, corpus, strategy))
    times: list[list[float]] = [[] for _ in arms]
    for step in range(1, min(TIMED_STEPS, configs[0].steps) + 1):
        for (cfg, corpus, strategy), own in zip(arms, times):
            batch = train_batch(corpus.train, cfg, world, step)
            began = clock()
            read_outcomes([train_step(strategy, batch, cfg, world, step)], world)
            own.append(clock() - began)
    return [statistics.median(own) for own in times]
