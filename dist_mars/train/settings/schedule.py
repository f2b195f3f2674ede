"""Computes the learning rate from the step alone, so that a resume has no state to restore."""

import math

from dist_mars.train.settings.schema import Config


def learning_rate(cfg: Config, step: int) -> float:
    """Returns the learning rate of `step`, which counts from 1."""
    schedule = cfg.schedule
    if step <= schedule.warmup_steps:
        return cfg.optimizer.lr * step / schedule.warmup_steps
    start = end_of_hold(cfg) or schedule.warmup_steps
    if step <= start:
        return cfg.optimizer.lr
    done = (step - start) / (cfg.steps - start)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    floor = schedule.final_lr_factor
    return cfg.optimizer.lr * (floor + (1 - floor) * left.get(schedule.decay, 1 - done))


def end_of_hold(cfg: Config) -> int | None:
    """Returns the last step before the decay under the wsd schedule, and otherwise None."""
    schedule = cfg.schedule
    if schedule.decay != "wsd":
        return None
    return last_held_step(cfg.steps, schedule.warmup_steps, schedule.decay_fraction)


def last_held_step(steps: int, warmup_steps: int, decay_fraction: float) -> int:
    return max(warmup_steps, steps - math.ceil(round(steps * decay_fraction, 6)))
