"""The scripts in examples/ train."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys

import pytest
import ranks
import torch
import torch.distributed as dist
from manual import ROOT

pytestmark = pytest.mark.slow


def run(name, folder, *args):
    """As a rank of torchrun would, without the time that it takes to import torch again."""
    os.chdir(folder)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    ranks.pose_as_torchrun()
    dist.barrier()
    dist.destroy_process_group()
    sys.argv = [name, *args]
    with contextlib.redirect_stdout(io.StringIO()) as said:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    (folder / f"said-{os.environ['RANK']}").write_text(said.getvalue())


@pytest.mark.parametrize("name", ["fsdp2.py", "hsdp.py", "zero.py", "hf_trainer.py"])
def test_the_loss_falls(name, tmp_path):
    if name == "hf_trainer.py":
        pytest.importorskip("transformers")
    ranks.run(2, run, name, tmp_path)
    losses = re.findall(r"\bloss\W+(\d[\d.e-]*)", (tmp_path / "said-0").read_text())
    assert float(losses[-1]) < 0.7 * float(losses[0])


def test_ddp_resumes_under_torchrun_as_if_it_had_not_stopped(tmp_path):
    ranks.run(2, run, "ddp.py", tmp_path, "--steps=8", "--checkpoint=whole.pt")
    ranks.run(2, run, "ddp.py", tmp_path, "--steps=4")
    torchrun = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    command = [sys.executable, "-m", *torchrun.split(), ROOT / "examples/ddp.py", "--steps=8"]
    environment = os.environ | dict(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=200)
    whole, resumed = (torch.load(tmp_path / name) for name in ("whole.pt", "runs/ddp.pt"))
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)
