"""Tunes an arm's learning rate and beta1 on a grid, until no neighbour is better."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dist_mars.bench.convergence.arms import Run


class Point(NamedTuple):
    step: int
    loss: float  # on the held-out files


Curve = list[Point]  # empty for a run that diverged


def final_loss(curve: Curve) -> float:
    return curve[-1].loss if curve else math.inf


@dataclass(frozen=True)
class Search:
    start: Run
    rates: int  # the fewest to try; 1 keeps the first
    tune_beta1: bool
    seeds: int

    def plan(self, done: dict[str, Curve]) -> tuple[list[Run], list[Run]]:
        """Returns the tuning runs and the final runs, as far as the finished ones decide them."""
        if self.rates == 1 and not self.tune_beta1:
            return [], self._finals(self.start)
        tuning = [self.start]
        while tuning[-1].name in done:
            best = min(tuning, key=lambda run: final_loss(done[run.name]))
            untried = [run for run in self._candidates(best, tuning) if run not in tuning]
            if not untried:
                return tuning, self._finals(best)
            tuning.append(untried[0])
        return tuning, []

    def _finals(self, best: Run) -> list[Run]:
        """Returns the best run with new seeds, since the tuning seed would flatter it."""
        return [replace(best, seed=best.seed + 1 + n) for n in range(self.seeds)]

    def _candidates(self, best: Run, tuning: list[Run]) -> list[Run]:
        runs = []
        if self.rates > 1:
            runs += [replace(best, lr=best.lr * factor) for factor in (2, 0.5)]
        rates = sorted({run.lr for run in tuning})
        if len(rates) < self.rates:  # widen the grid on the side nearer its best rate
            nearer_low = best.lr / rates[0] < rates[-1] / best.lr
            runs.append(replace(best, lr=rates[0] / 2 if nearer_low else rates[-1] * 2))
        if self.tune_beta1:
            # The momentum remembers 1 / (1 - beta1) steps, so that is what halves and doubles.
            betas = {factor: round(1 - (1 - best.beta1) * factor, 9) for factor in (2, 0.5)}
            runs += [replace(best, beta1=beta1) for beta1 in betas.values()]
            if self.rates > 1:
                # A lower beta1 allows a higher learning rate, so the best is often on a diagonal.
                runs += [replace(best, lr=best.lr * f, beta1=beta1) for f, beta1 in betas.items()]
        return [run for run in runs if 0 <= run.beta1 < 1]
