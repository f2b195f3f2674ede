import json
import math
import multiprocessing
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import manual
import pytest
import ranks
import torch
from trainer_runs import Forked, tiny

from dist_mars import Mars, cli, param_groups
from dist_mars.bench import soak
from dist_mars.bench.convergence import _parser
from dist_mars.bench.convergence.arms import ARMS, Run
from dist_mars.bench.convergence.runs import set_adamw_beta1
from dist_mars.bench.convergence.search import Point, Search
from dist_mars.train.settings.config import load_config

START = Run("gpt", "mars", lr=1.0, beta1=0.9, seed=0)


def finish(search, lr, beta1):
    """Plays a search out on a bowl around these settings. Rates far above diverge."""
    done = {}
    while True:
        tuning, finals = search.plan(done)
        if finals:
            return tuning, finals
        run = tuning[-1]
        loss = abs(math.log(run.lr / lr)) + abs(run.beta1 - beta1)
        done[run.name] = [] if run.lr > 4 * lr else [Point(9, loss)]


@pytest.mark.parametrize("lr", [0.25, 1, 8])
@pytest.mark.parametrize(("lower", "beta1", "higher"), [(0.2, 0.6, 0.8), (0.9, 0.95, 0.975)])
def test_the_search_ends_with_its_best_inside_the_grid(lr, lower, beta1, higher):
    tuning, finals = finish(Search(START, rates=3, tune_beta1=True, seeds=3), lr, beta1)
    tried = {(run.lr, run.beta1) for run in tuning}
    assert len(tried) == len(tuning) and {run.seed for run in tuning} == {0}
    assert tried > {(lr / 2, beta1), (lr * 2, beta1), (lr, lower), (lr, higher)}
    assert finals == [Run("gpt", "mars", lr, beta1, seed) for seed in (1, 2, 3)]


def test_the_search_follows_a_diagonal_valley():
    search, done = Search(START, rates=3, tune_beta1=True, seeds=1), {}
    valley = {(1, 0.9): 2, (2, 0.8): 1}
    while not (plan := search.plan(done))[1]:
        run = plan[0][-1]
        done[run.name] = [Point(9, valley.get((run.lr, run.beta1), 3))]
    assert plan[1] == [Run("gpt", "mars", 2, 0.8, 1)]


def test_the_search_leaves_alone_what_is_fixed():
    tuning, _ = finish(Search(START, rates=5, tune_beta1=False, seeds=1), 1, 0.6)
    assert sorted(run.lr for run in tuning) == [0.25, 0.5, 1, 2, 4]
    assert {run.beta1 for run in tuning} == {0.9}
    tuning, (final,) = finish(Search(START, rates=1, tune_beta1=False, seeds=1), 4, 0.6)
    assert (tuning, final.lr, final.beta1) == ([], 1, 0.9)


def test_the_arms_are_distinct_and_get_the_same_treatment():
    arms = {arm: load_config(Run("gpt", arm, 0.1, 0.8, 0).overrides([])).optimizer for arm in ARMS}
    assert len(set(map(str, arms.values()))) == len(ARMS)
    del arms["mars_lion"]  # its decay makes up for its lower rate
    shared = {
        (o.lr, o.betas[0], o.weight_decay, o.decay_embeddings, o.max_grad_norm)
        for o in arms.values()
    }
    assert len(shared) == 1
    assert (arms["muon"].momentum, arms["normuon"].gamma) == (0.8, 0.2)


def test_nesterov_arms_give_adamw_its_own_beta1():
    model = torch.nn.Sequential(torch.nn.Embedding(2, 4), torch.nn.Linear(4, 4))
    ours = Mars(param_groups(model.append(torch.nn.Linear(4, 2)), "normuon"), betas=(0.8, 0.99))
    adamw = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.99))
    for optimizer in (ours, adamw, torch.optim.Muon([model[1].weight])):
        set_adamw_beta1(0.95, optimizer)
    betas = {(group["mars_type"], *group["betas"]) for group in ours.param_groups}
    assert betas == {("normuon", 0.8, 0.99), ("adamw", 0.95, 0.99)}
    assert ours.param_groups[0]["betas_1d"] == adamw.param_groups[0]["betas"] == (0.95, 0.99)


@pytest.mark.slow
def test_convergence_reports_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: ranks.CONTEXT)
    out = tmp_path / "out"
    options = ["--arms=muon,mars", "--beta1=0.9", "--seeds=2", "--workers=1", f"--out={out}"]
    command = [
        *manual.arguments("bench convergence"),
        "--models=gpt",
        *options,
        *tiny(tmp_path, "unused"),
    ]
    cli.main(command)
    results = json.loads((out / "results.json").read_text())
    runs = sum(len(result["tried"]) + 2 for result in results["arms"].values())
    assert capsys.readouterr().out.count(": validation loss") == runs
    for result in results["arms"].values():
        assert result["lr"] == min(result["sweep"], key=lambda tried: tried[1])[0]
        assert len(set(result["losses"])) == 2 and max(result["losses"]) < math.log(256)
        assert result["step_seconds"] > 0
    assert (out / "results.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"\| mars +\|", (out / "results.md").read_text())

    cli.main(command)
    assert ": validation loss" not in capsys.readouterr().out
    assert json.loads((out / "results.json").read_text()) == results
    with pytest.raises(SystemExit):
        cli.main([*command, "steps=7"])
    assert "holds runs with steps=6" in capsys.readouterr().err


def test_the_manuals_studies_name_arms_and_options_that_exist():
    commands = manual.commands(manual.ROOT / "docs/convergence.md")
    for words in (words for words in commands if words[2] == "convergence"):
        args = _parser().parse_intermixed_args(words[3:])
        for arm in args.arms:
            load_config(Run("gpt", arm, 0.1, 0.9, 0).overrides(args.overrides))


@pytest.mark.slow
def test_soak_with_one_kill(tmp_path, monkeypatch, capsys):
    def popen(command, stdout, stderr):
        assert command[:3] == [sys.executable, "-m", "dist_mars.cli"]
        return Forked(command[3:], Path(stdout.name), dict(os.environ))

    monkeypatch.setattr(soak, "subprocess", SimpleNamespace(Popen=popen))
    run = tiny(tmp_path, "unused", "nproc=1", "steps=60", "checkpoint.every=10")
    cli.main(
        [
            *manual.arguments("bench soak"),
            "--kills=1",
            "--timeout=90",
            f"--out={tmp_path}/out",
            *run,
        ]
    )
    assert "bit-equal after 1 kills" in capsys.readouterr().out
