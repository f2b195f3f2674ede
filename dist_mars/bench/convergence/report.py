"""Formats the study's results as JSON, a table and a plot."""

import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from dist_mars.bench.convergence.arms import ARMS, Run
from dist_mars.bench.convergence.search import Curve, Search

Result = dict[str, Any]


def result(search: Search, done: dict[str, Curve], step_seconds: float) -> Result:
    def loss(run: Run) -> float | None:
        return done[run.name][-1].loss if done[run.name] else None

    tuning, finals = search.plan(done)
    best = finals[0]
    sweep = sorted((run for run in tuning if run.beta1 == best.beta1), key=lambda run: run.lr)
    return {
        "model": best.model,
        "arm": best.arm,
        "lr": best.lr,
        "beta1": best.beta1,
        "tried": [[run.lr, run.beta1, loss(run)] for run in tuning],
        "sweep": [[run.lr, loss(run)] for run in sweep],
        "losses": [loss(run) for run in finals],
        "curves": [{point.step: point.loss for point in done[run.name]} for run in finals],
        "step_seconds": step_seconds,
    }


def row(r: Result) -> dict[str, Any]:
    """Returns an arm's line of the table."""
    losses = [math.inf if loss is None else loss for loss in r["losses"]]
    return {
        "Model": r["model"],
        "Arm": r["arm"],
        "Settings tried": len(r["tried"]),
        "Rate": f"{r['lr']:g}",
        "beta1": f"{r['beta1']:g}",
        "Validation loss, mean": statistics.fmean(losses),
        "Lowest to highest seed": f"{min(losses):.3f} to {max(losses):.3f}",
        "ms a step": 1000 * r["step_seconds"],
    }


def plot(results: list[Result], path: Path) -> None:
    models = list(dict.fromkeys(r["model"] for r in results))
    figure = Figure(figsize=(14, 4 * len(models)), layout="constrained")
    rows = dict(zip(models, figure.subplots(len(models), 3, squeeze=False, sharey="row")))
    pairs = [colormaps["tab20"](index) for index in range(20)]
    colors = dict(zip(ARMS, pairs[::2] + pairs[1::2]))
    lines = {}
    for r in results:
        color = colors[r["arm"]]
        sweep, by_step, by_time = rows[r["model"]]
        rates = [rate for rate, _ in r["sweep"]]
        losses = [math.nan if loss is None else loss for _, loss in r["sweep"]]
        (lines[r["arm"]],) = sweep.plot(rates, losses, "o-", color=color)
        if curves := [curve for curve in r["curves"] if curve]:
            seeds = list(zip(*(curve.values() for curve in curves)))
            low, mean, high = ([f(at) for at in seeds] for f in (min, statistics.fmean, max))
            for axes, unit in ((by_step, 1), (by_time, r["step_seconds"])):
                x = [step * unit for step in curves[0]]
                axes.plot(x, mean, ".-", color=color)
                axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    for model, (sweep, by_step, by_time) in rows.items():
        sweep.set(xlabel="learning rate", ylabel="validation loss")
        sweep.set_title(f"{model}: the search, at the best beta1")
        if any(np.isfinite(line.get_ydata()).any() for line in sweep.lines):
            sweep.set_xscale("log")  # fails without a point
            tried = sorted({lr for r in results if r["model"] == model for lr, _ in r["sweep"]})
            sweep.set_xticks(tried, [f"{lr:g}" for lr in tried])
            sweep.set_xticks([], minor=True)
        by_step.set(xlabel="step", title=f"{model}: mean and range of the new seeds")
        by_time.set(xlabel="seconds in training steps", title=f"{model}: the same against time")
        for axes in (sweep, by_step, by_time):
            axes.grid(alpha=0.3)
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    figure.savefig(path, dpi=100)
