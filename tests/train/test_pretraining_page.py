"""docs/guides/pretraining.md, as its reader would follow it."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
import ranks
import torch
from torch.nn import functional as F
from trainer_runs import ROOT, column, last_step, started, wait_until

from dist_mars import cli
from dist_mars.train import launch
from dist_mars.train.data.batches import val_batches
from dist_mars.train.data.corpus import load_corpus
from dist_mars.train.settings.config import load_config
from dist_mars.train.world import World


def be_a_rank(rank, _, command, size, port, log):
    """What the launcher would start. The page's first command goes through the launcher itself."""
    os.chdir(log.parent)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")
    with open(log, "a") as sys.stdout, pytest.raises(SystemExit, match=r"^0$"):
        cli.main(command)


@pytest.mark.slow
def test_the_page_trains_stops_resumes_exports_and_loads(tmp_path, monkeypatch):
    blocks = re.findall(
        r"```\w+\n(.*?)```", (ROOT / "docs/guides/pretraining.md").read_text(), re.DOTALL
    )
    _install, corpus, recipe, *commands, load = blocks
    start, resume, export = (shlex.split(command)[1:] for command in commands)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run, log = Path("runs/llama"), tmp_path / "log"

    exec(corpus, {})
    assert Path("corpus/00.jsonl.zst").read_bytes().startswith(b"\x28\xb5\x2f\xfd")
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/recipe/llama.yaml").write_text(recipe)
    with started(["dist-mars", *start], log) as job:
        wait_until(lambda: last_step(run) >= 3, job)
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130
    stopped = last_step(run)
    size = load_config(resume[1:]).nproc
    store = launch._loopback_store()
    ranks.run(size, be_a_rank, resume, size, store.port, log, backend=None)
    assert re.findall(r"^ranks +(\d)", log.read_text(), re.M) == ["2", "3"]
    assert f"from step {stopped}\n" in log.read_text() and stopped < 60
    assert column(run, "step") == list(range(1, 61))
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(export)
    names = {}
    exec(load, names)

    cfg = load_config(start[1:])
    held_out = load_corpus(cfg.data, cfg.model, 256, progress=False).val
    batches = val_batches(held_out, cfg, World(0, 1, torch.device("cpu"), None))
    tokens = torch.cat([micro.tokens for micro in batches])
    loss = F.cross_entropy(names["model"](tokens[:, :-1]).logits.transpose(1, 2), tokens[:, 1:])
    (logged,) = column(run, "val_loss")
    assert abs(loss - logged) < 1e-5 and logged < 3
