"""`dist-mars train --multirun`."""

import os
import re
from pathlib import Path

import pytest
from trainer_runs import column, started, tiny

from dist_mars.train import launch, sweep
from dist_mars.train.settings.config import load_config

pytestmark = pytest.mark.timeout(200)


def table(output):
    rows = output.rpartition("\n\n")[2].splitlines()[1:]
    return [re.split(" {2,}", row) for row in rows]


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """What each job's ranks would see. The seed is the job's exit status."""
    seen = []

    def torchrun(nproc, overrides):
        seen.append((load_config(overrides), os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]))
        return seen[-1][0].seed

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", raising=False)
    monkeypatch.setattr(launch, "_torchrun", torchrun)
    return seen


@pytest.mark.slow
def test_a_diverged_job_does_not_lose_the_next(tmp_path):
    folder = tmp_path / "a,b $$"
    (folder / "recipe").mkdir(parents=True)
    (folder / "recipe/mine.yaml").write_text("# @package _global_\nnproc: 1\nseed: 7\n")
    overrides = ["-cd", folder, *tiny(folder, "sweep", "recipe=mine", "optimizer.lr=1e30,0.01")]
    command = ["dist-mars", "train", *overrides, "--multirun"]
    with started(command, tmp_path / "log") as job:
        assert job.wait(150) == 2
    first, second = table((tmp_path / "log").read_text())
    run = folder / "sweep/optimizer.lr=0.01"
    losses = [f"{column(run, key)[-1]:.4f}" for key in ("loss", "val_loss")]
    assert first[:2] == ["optimizer.lr=1e+30", "diverged"]
    assert second == ["optimizer.lr=0.01", "finished", "6", *losses, str(run)]
    assert "\nseed: 7\n" in (run / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ("a=1,2 b=x c=range(2)", "a=1,c=0 a=1,c=1 a=2,c=0 a=2,c=1"),
        ("a=[1,2],[3,4] b=[5,6] c='x,y'", "a=[1,2] a=[3,4]"),
        ("optimizer=glob(*muon,exclude=mars*)", "optimizer=muon"),
        ("a=1,2 a=3 b=4,4", "b=4"),
        ("data.path=a,b.txt run_dir=range(2) -cd a=1,2 --config-dir=b,c", "job"),
        ("data.path=choice(a.txt,'b,c.txt')", "data.path=a.txt data.path=b,c.txt"),
    ],
)
def test_the_grammar_is_hydras_but_paths_stay_paths(overrides, names):
    assert list(sweep.expand(overrides.split())) == names.split()


@pytest.mark.parametrize(
    ("seeds", "status", "outcomes"),
    [
        ("2,1,0", 1, "failed failed finished"),
        ("-1,0", 2, "refused finished"),
        ("0,143,1", 143, "finished stopped not run"),
    ],
)
def test_only_a_signal_ends_a_sweep_early(jobs, capsys, seeds, status, outcomes):
    assert launch.launch(["-m", f"seed={seeds}", "run_dir=sweep"]) == status
    assert " ".join(row[1] for row in table(capsys.readouterr().out)) == outcomes


def test_each_job_has_its_own_folder_and_environment(jobs):
    long = "x" * 300
    paths = f"data.path=choice(../a/b,{long}1,{long}2)"
    assert launch.launch(["-m", paths, "timeout_seconds=5,6"]) == 0
    (root,) = Path("runs").iterdir()
    folders = {Path(cfg.run_dir) for cfg, _ in jobs}
    assert len(folders) == 6 and {folder.parent for folder in folders} == {root}
    assert max(len(folder.name) for folder in folders) < 255
    assert [timeout for _, timeout in jobs] == ["5", "6"] * 3


def test_a_sweeps_folder_is_not_interpolated(jobs):
    assert launch.launch(["-m", "seed=choice(0)", r"run_dir=it's \${x} ${steps}"]) == 0
    assert jobs[0][0].run_dir == r"it's \${x} ${steps}/seed=0"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sed=0,1", "did you mean seed?"),
        ("seed=interval(0,1)", "use range("),
        ("seed=range(0)", "has no values"),
        ("seed=range(1000000000000)", "at most 1000 jobs"),
    ],
)
def test_a_mistake_in_a_sweep_is_one_line(jobs, capsys, override, message):
    assert launch.launch(["-m", override]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), jobs, os.listdir()) == ("", 1, [], []) and message in err
