"""What a training step of each arm costs."""

import statistics
import time
from dataclasses import replace

from dist_mars.train.data.batches import train_batch
from dist_mars.train.data.corpus import load_corpus
from dist_mars.train.loop import uses_autocast
from dist_mars.train.models.build import build_model
from dist_mars.train.settings.optimizers import choose_groups
from dist_mars.train.settings.schema import Config
from dist_mars.train.step import read_outcomes, train_step
from dist_mars.train.strategy import Strategy
from dist_mars.train.world import World

STEPS = 60


def step_seconds(configs: list[Config], world: World) -> list[float]:
    """The medians. The arms take turns step by step, since a machine's speed drifts by more from
    one run to the next than the arms differ."""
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
    for step in range(1, min(STEPS, configs[0].steps) + 1):
        for (cfg, corpus, strategy), own in zip(arms, times):
            batch = train_batch(corpus.train, cfg, world, step)
            began = clock()
            read_outcomes([train_step(strategy, batch, cfg, world, step)], world)
            own.append(clock() - began)
    return [statistics.median(own) for own in times]
