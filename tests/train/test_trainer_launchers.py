"""Several processes make one job, and one node's fault is known to all."""

import os
import signal
import socket
import time
from contextlib import ExitStack

import pytest
from trainer_runs import ROOT, started, tiny, wait_until

from dist_mars.train.errors import TrainError
from dist_mars.train.launchers import adopt_launcher


def environment(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1", ["5", "8", "1"]),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=0", ["2", "4", ""]),
        ("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0", ["0", "2", "0"]),
        ("RANK=0 WORLD_SIZE=1 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8", ["0", "1", None]),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", [None] * 3),  # a batch script itself
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", [None] * 3),
    ],
)
def test_a_launchers_variables_become_torchs(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", environment(given))
    adopt_launcher()
    assert list(map(os.environ.get, ("RANK", "WORLD_SIZE", "LOCAL_RANK"))) == expected


@pytest.mark.parametrize("given", ["WORLD_SIZE=2", "RANK=1", "PMIX_RANK=0", "SLURM_PROCID=3"])
def test_a_rank_of_a_job_of_unknown_size_is_refused(monkeypatch, given):
    monkeypatch.setattr(os, "environ", environment(given))
    with pytest.raises(TrainError, match=f"{given} makes this process one of several"):
        adopt_launcher()


@pytest.mark.slow
def test_under_srun_a_bad_corpus_on_one_node_is_named_on_the_other(tmp_path):
    (tmp_path / "bad.jsonl").write_text("{")
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free.getsockname()[1]} SLURM_STEP_NUM_TASKS=2"
    command = ["dist-mars", "train", *tiny(tmp_path, "run")]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started([*command, *own], tmp_path / f"{i}.log", **environment(job), SLURM_PROCID=i)
            )
            for i, own in {"0": ["data.path=bad.jsonl"], "1": []}.items()
        ]
        assert [rank.wait(120) for rank in ranks] == [2, 2]
    for log in tmp_path.glob("*.log"):
        (line,) = log.read_text().splitlines()
        assert "on rank 0" in line and "bad.jsonl: line 1" in line


@pytest.mark.parametrize(
    ("case", "requeues"),
    [("quick save", 1), ("slow save", 1), ("slow save, no end time", 1), ("cancelled", 0)],
)
def test_slurm_requeues_once_at_the_time_limit(tmp_path, case, requeues):
    fakes = {
        "srun": "touch running; until [ -e saved ]; do sleep 0.05; done; exit 143",
        "scancel": "touch signalled",
        "scontrol": '[ "$1" = show ] && echo 127.0.0.1 || echo "$@" >> requeued',
    }
    for name, text in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = environment(
        "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=a SLURM_JOB_NUM_NODES=1 SLURM_SUBMIT_DIR=."
    )
    job["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    if "no end" not in case:
        job["SLURM_JOB_END_TIME"] = str(int(time.time()) + (15 if "slow" in case else 300))
    with started(["bash", ROOT / "launch/slurm.sh"], tmp_path / "log", **job) as script:
        wait_until((tmp_path / "running").exists, script, timeout=20)
        if requeues:
            script.send_signal(signal.SIGUSR1)
            wait_until((tmp_path / "signalled").exists, script, timeout=20)
        if "no end" in case or not requeues:
            script.terminate()
        if "slow" in case:
            wait_until((tmp_path / "requeued").exists, script, timeout=20)
        (tmp_path / "saved").touch()
        assert script.wait(20) == 143
    assert [path.read_text() for path in tmp_path.glob("requeued")] == ["requeue 7\n"] * requeues
