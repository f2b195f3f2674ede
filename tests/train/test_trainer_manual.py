"""The manual's shell commands, with fewer and smaller steps."""

import gzip
import json
import os
import re
import shlex
import sys
from pathlib import Path

import manual
import pytest
import ranks
from trainer_runs import TEXT, last_step, started, train_here

from dist_mars import cli
from dist_mars.train import launch
from dist_mars.train.settings.config import load_config

SMALL = "device=cpu batch_size=4 eval.sequences=2 schedule.warmup_steps=0 log.progress=false"
# Only their configs can be checked.
NEEDS_A_DOWNLOAD = r"gpt2|model=hf"
NEEDS_A_CLUSTER = r"node0|sbatch|srun"
# By this suite itself, and by the tests of the benchmarks, of 8-bit state and of pretraining.md.
RUN_ELSEWHERE = r"^(make|pip) |dist-mars bench|dcp_to_torch"
PAGES = [page for page in manual.PAGES if page.name != "pretraining.md" and manual.commands(page)]


def few_ranks(nproc, overrides):
    """Stands in for torchrun, which takes longer to start than these take to run."""
    cfg = load_config(overrides)
    shortened = [*overrides, *SMALL.split(), f"steps={2 * max(cfg.steps // 500, 1)}"]
    if cfg.strategy.replicas > 1:
        ranks.run(nproc, in_folder, os.getcwd(), shortened)
    else:
        assert train_here(shortened).step > 0
    return 0


def in_folder(folder, overrides):
    os.chdir(folder)
    assert train_here(overrides).step > 0


def write_the_users_files():
    books = "mes livres/été.txt", "books/a.txt", "books/held_out.txt"
    for name in *books, "poems.txt", "a.txt", "b.txt":
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(TEXT, encoding="utf-8")
    Path("c4").mkdir()
    for split in "train", "validation":
        rows = "".join(json.dumps({"text": line}) + "\n" for line in TEXT.splitlines())
        Path(f"c4/c4-{split}.00000.json.gz").write_bytes(gzip.compress(rows.encode()))
    Path("my_models.py").write_text(
        "import torch\nNet = lambda depth: torch.nn.Embedding(256, 256)\n"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_commands_run(page, tmp_path, monkeypatch, one_rank):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "manual-cache"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHON", raising=False)  # make passes on its own, which the scripts read
    monkeypatch.setattr(launch, "_torchrun", few_ranks)
    Path("launch").symlink_to(manual.ROOT / "launch")
    write_the_users_files()
    for number, words in enumerate(manual.commands(page)):
        line = shlex.join(words)
        if re.search(f"{RUN_ELSEWHERE}|{NEEDS_A_CLUSTER}", line):
            continue
        if re.search(NEEDS_A_DOWNLOAD, line):
            load_config(words[2:])
        elif words[0] == "dist-mars":
            with pytest.raises(SystemExit, match=r"^0$"):
                cli.main(words[1:])
        else:
            line = line.replace("torchrun", "torchrun --local-addr=127.0.0.1")
            # One rank for the launch script: test_trainer_processes.py runs it with two.
            script = f"{line} {SMALL} nproc=1 steps=2 run_dir=own-{number}"
            with started(["bash", "-c", script], tmp_path / "log") as job:
                assert job.wait(120) == 0
            assert last_step(Path(f"own-{number}")) == 2
