"""Formats what a run prints: its set-up before the first step, and its result after the last."""

import shlex
from pathlib import Path

import torch.distributed as dist

from dist_mars import Mars
from dist_mars.engine.summary import table
from dist_mars.train.checkpoints.manifest import run_of
from dist_mars.train.data.corpus import Corpus
from dist_mars.train.metrics import Row
from dist_mars.train.settings.schema import Config
from dist_mars.train.strategy import Strategy
from dist_mars.train.world import World

STRATEGIES = {
    "sharded_backward": "ShardedMars, stepped inside DDP's comm hook",
    "sharded_reduce": "ShardedMars, reduced in DDP's comm hook and stepped after backward",
    "sharded": "ShardedMars after DDP's own all-reduce",
    "ddp": "all state on every rank",
    "zero": "torch's ZeroRedundancyOptimizer",
    "fsdp2": "weights, gradients and state sharded",
}


def summary(
    cfg: Config, world: World, strategy: Strategy, corpus: Corpus, step: int, source: Path | None
) -> str:
    weights = sum(p.numel() for p in strategy.model.parameters())
    precision = "bf16 autocast" if cfg.autocast else "fp32"
    if cfg.strategy.param_dtype == "bfloat16":
        precision = "bf16 weights in forward and backward"
    lines = {
        "back end": f"{dist.get_backend()} on {world.device.type}, {precision}",
        "ranks": str(world.size),
        "strategy": f"{strategy.name} ({STRATEGIES[strategy.name]})",
        "model": f"{weights:,} parameters",
        "data": f"{len(corpus.train):,} training tokens, {len(corpus.val):,} held out",
    }
    optimizer = strategy.local_optimizers[0]
    if isinstance(optimizer, Mars):
        scope = ", on rank 0's tensors" if strategy.name == "zero" else ""
        account = [table(lines | {"optimizer": type(optimizer).__name__ + scope})]
        account.append(optimizer.summary())
    else:
        account = [table(lines | {"optimizer": f"torch's {cfg.optimizer.kind}"})]
    lines = {"run folder": str(cfg.run_dir)}
    if source is not None and run_of(source) == Path(str(cfg.run_dir)):
        lines["resumed"] = f"from step {step}"
    elif source is not None:
        lines["branched" if step else "weights"] = f"from {source}"
    return "\n".join([*account, table(lines)])


def last_line(cfg: Config, step: int, row: Row) -> str:
    """Returns the run's closing message, given the last metrics that were logged."""
    keys = [key for key in ("loss", "aux_loss", "val_loss") if row.get(key) is not None]
    losses = ", ".join(f"{key} {row[key]:.4f}" for key in keys)
    losses = losses and f" at {losses}"
    if step == cfg.steps:
        return f"finished {step} steps{losses}; the results are in {cfg.run_dir}"
    if cfg.checkpoint.keep == 0:
        why = "nothing was saved, as checkpoint.keep=0"
        return f"stopped after step {step}{losses}; {why}; the metrics are in {cfg.run_dir}"
    run_dir = shlex.quote(f"run_dir={cfg.run_dir}")
    return f"stopped after step {step}{losses}; to go on, add {run_dir}"
