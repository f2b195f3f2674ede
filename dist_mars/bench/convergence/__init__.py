"""Gives each optimizer the same search for its rate and beta1, then compares their validation
loss over new seeds. Finished runs are kept, so the same command goes on where it stopped."""

import argparse
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from dist_mars.bench.convergence import report
from dist_mars.bench.convergence.arms import ARMS, DEFAULT_ARMS, MODELS, SIZE, Run
from dist_mars.bench.convergence.runs import Pool, load_finished, run_missing, time_steps
from dist_mars.bench.convergence.search import Search
from dist_mars.bench.report import table
from dist_mars.train.errors import TrainError
from dist_mars.train.files import replace_file

TUNING_SEED = 0


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.rates < 3 or args.seeds < 1 or args.workers < 1:
        parser.error("needs at least 3 rates, 1 seed and 1 worker")
    searches = [
        _search(model, arm, args)
        for model in args.models
        for arm in args.arms or DEFAULT_ARMS[model]
    ]
    try:
        done = load_finished(args.out, searches, args.overrides)
        with Pool(args.workers) as pool:
            run_missing(pool, args.out, searches, args.overrides, done)
            seconds = time_steps(pool, args.out, [s.start for s in searches], args.overrides)
    except TrainError as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "stopped; the same command goes on from here\n")
    arms = {s.start.key: report.result(s, done, seconds[s.start.key]) for s in searches}
    about = {"overrides": [*SIZE.split(), *args.overrides], "torch": torch.__version__}
    text = table(list(map(report.row, arms.values()))) + "\n"
    replace_file(args.out / "results.json", json.dumps({**about, "arms": arms}, indent=1))
    replace_file(args.out / "results.md", text)
    report.plot(list(arms.values()), args.out / "results.png")
    print(f"\n{text}\nresults.md, results.json and results.png are in {args.out}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dist-mars bench convergence", description=__doc__)
    add: Callable[..., Any] = parser.add_argument
    add("--out", type=Path, default=Path("runs/convergence"), help="default: %(default)s")
    add("--models", type=_some(MODELS), default="gpt", help=f"of {', '.join(MODELS)}; default: gpt")
    add("--arms", type=_some(ARMS), help=f"with commas between, from: {', '.join(ARMS)}")
    add("--rates", type=int, default=3, help="the fewest tried, 2x apart; default: %(default)s")
    add("--lr", type=float, help="take this rate, and search for no other")
    add("--beta1", type=float, help="take this beta1, and search for no other")
    add("--seeds", type=int, default=3, help="run with the best settings; default: %(default)s")
    add("--workers", type=int, default=2, help="one-thread processes; default: %(default)s")
    add("overrides", nargs="*", help=f"for the trainer, on top of: {SIZE}")
    return parser


def _some(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(
                f"unknown {unknown[0]!r}; choose from {', '.join(choices)}"
            )
        return names

    return parse


def _search(model: str, arm: str, args: argparse.Namespace) -> Search:
    lr, beta1 = ARMS[arm].start(model)
    lr = lr if args.lr is None else args.lr
    beta1 = beta1 if args.beta1 is None else args.beta1
    return Search(
        Run(model, arm, lr, beta1, TUNING_SEED),
        rates=args.rates if args.lr is None else 1,
        tune_beta1=args.beta1 is None,
        seeds=args.seeds,
    )
