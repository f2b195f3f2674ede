"""The real commands, on real processes that talk over loopback."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import ranks
from trainer_runs import (
    ROOT,
    before_step,
    column,
    family,
    kill_family,
    last_step,
    started,
    tiny,
    train_here,
    wait_until,
)

from dist_mars.bench.soak import first_difference
from dist_mars.train import launch
from dist_mars.train.checkpoints.manifest import complete_checkpoints

pytestmark = pytest.mark.slow
DIST_MARS = Path(sys.executable).with_name("dist-mars")


def test_one_node_trains_on_loopback_and_saves_on_sigterm(tmp_path):
    # The default data and run folder, from a folder that is not the checkout.
    overrides = [w for w in tiny(tmp_path, "") if not w.startswith(("data.path", "run_dir", "log"))]
    log = tmp_path / "log"
    with started([DIST_MARS, "train", *overrides, "steps=100000"], log) as job:
        wait_until(lambda: any(last_step(run) > 4 for run in tmp_path.glob("runs/*")), job)
        members = [psutil.Process(job.pid), *family(job)]
        addresses = {c.laddr.ip for member in members for c in member.net_connections()}
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 143
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert len(members) == 3 and not any(member.is_running() for member in members)
    (run,) = tmp_path.glob("runs/*")
    assert complete_checkpoints(run / "checkpoints")[0].name == f"step-{last_step(run):08d}"
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert "nproc: null" in (run / "config.yaml").read_text()  # a resume takes every GPU again
    output = log.read_text()
    for expected in ("gloo on cpu", "stepped inside DDP's comm hook", "fused-cpu", " unsharded"):
        assert output.count(expected) == 1
    assert "Traceback" not in output and "Warning" not in output


def lose_the_console_at_step_3(rank, folder, overrides):
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.dup2(writer, 2)

    def interrupt(number, batch):
        if number == 3:
            os.close(reader)  # as when Ctrl-C ends `tee`
            signal.raise_signal(signal.SIGINT)

    before_step(pytest.MonkeyPatch(), interrupt)
    os.environ.update(RANK="0", WORLD_SIZE="1")
    assert launch.launch(overrides) == 143
    sys.stdout.flush()  # Python does this at exit, and an error would change the status
    sys.stderr.flush()


def test_a_rank_whose_console_is_gone_still_saves(tmp_path):
    overrides = tiny(tmp_path, "run", "steps=100000", "checkpoint.every=0", "log.progress=true")
    ranks.run(1, lose_the_console_at_step_3, overrides, backend=None)
    (saved,) = complete_checkpoints(tmp_path / "run/checkpoints")
    assert saved.name == "step-00000003" and last_step(tmp_path / "run") == 3


def test_a_bad_file_is_one_message_and_is_not_retried(tmp_path):
    (tmp_path / "empty.txt").touch()
    command = [ROOT / "launch/one_node.sh", *tiny(tmp_path, "run", "data.path=empty.txt")]
    with started(command, tmp_path / "log", PYTHON=sys.executable, RUN_DIR="run") as job:
        assert job.wait(120) == 2
    assert (tmp_path / "log").read_text() == f"error: {tmp_path}/empty.txt: the file is empty\n"


def test_two_nodes_survive_a_killed_worker_and_then_a_lost_node(tmp_path):
    size = ["steps=200", "checkpoint.every=20", "checkpoint.keep=99", "eval.every=0"]
    run, whole = tmp_path / "run", tmp_path / "whole"
    ranks.run(2, train_here, tiny(tmp_path, "whole", *size))
    command = [ROOT / "launch/multi_node.sh", *tiny(tmp_path, "run", *size, "log.progress=true")]
    environment = {
        "PYTHON": sys.executable,
        "RUN_DIR": str(run),
        "NNODES": "1:2",
        "NPROC": "1",
        "NODE_ADDR": "127.0.0.1",
        "RDZV_ENDPOINT": f"127.0.0.1:{ranks.free_port()}",
    }
    timing = "last_call_timeout=6,keep_alive_interval=1,keep_alive_max_attempt=5"

    def node(host):
        conf = f"is_host={host},{timing}"
        return started(command, tmp_path / "log", **environment, RDZV_CONF=conf)

    with node(1) as first, node(0) as second:
        wait_until(lambda: last_step(run) > 30, first, second)
        family(second)[0].kill()
        wait_until(lambda: last_step(run) > 130, first, second)
        kill_family(second)
        assert first.wait(150) == 0

    lines = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert [words[1] for words in lines if words[:1] == ["ranks"]] == ["2", "2", "1"]
    assert column(run, "step") == list(range(1, 201))
    assert column(run)[:100] == column(whole)[:100]
    assert column(run) == pytest.approx(column(whole), rel=1e-3)
    # Up to the loss of the node, the weights and the state are those of the undisturbed run too.
    for folder in (run, whole):
        (folder / "metrics.jsonl").unlink()
        for later in complete_checkpoints(folder / "checkpoints")[:5]:
            later.rename(later.with_suffix(".later"))
    assert first_difference(run, whole) is None
