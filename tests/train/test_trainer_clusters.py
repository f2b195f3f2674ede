"""Ranks that a scheduler starts, on loopback or in network namespaces of the test's own."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ranks
import torch
from trainer_runs import ROOT, column, started, tiny

from dist_mars.train import launch, stop, world
from dist_mars.train.errors import TrainError
from dist_mars.train.settings.config import load_config

pytestmark = pytest.mark.timeout(200)

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--uts"]
# Two Debian nodes: each one's own name is 127.0.1.1, and its first interface leads nowhere.
NODE = """
set -eu
hostname "node$RANK"
printf '127.0.0.1 localhost\n127.0.1.1 node%s\n' "$RANK" > "hosts$RANK"
if [ "$RANK" = 1 ]; then echo '10.77.0.1 node0' >> hosts1; fi
mount --bind "hosts$RANK" /etc/hosts
ip link set lo up
ip link add name idle0 type veth peer name idle1
ip address add "10.88.$RANK.1/24" dev idle0
ip link set idle0 up
if [ "$RANK" = 0 ]; then
  RANK=1 unshare --net --mount --uts sh "$0" "$@" &
  until [ -e hosts1 ]; do kill -0 $!; sleep 0.05; done
  ip link add name wire0 type veth peer name wire1 netns $!
fi
until ip link show "wire$RANK" > /dev/null 2>&1; do kill -0 $PPID; sleep 0.05; done
ip address add "10.77.0.$((RANK + 1))/24" dev "wire$RANK"
ip link set "wire$RANK" up
"$@"
if [ "$RANK" = 0 ]; then wait $!; fi
"""


@pytest.mark.slow
def test_two_debian_nodes_train_as_one_job(tmp_path, monkeypatch):
    script = tmp_path / "node.sh"
    script.write_text(NODE)
    nodes = [*UNSHARE, "sh", script]
    if not shutil.which("unshare"):
        pytest.skip("needs Linux's unshare")
    with started([*nodes, "true"], tmp_path / "probe", RANK="0") as probe:
        if probe.wait(30):
            pytest.skip("cannot make network namespaces here")
    (tmp_path / "hosts1").unlink()

    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    overrides = tiny(tmp_path, "run", "nproc=3", "timeout_seconds=60", "log.progress=true")
    command = [*nodes, Path(sys.executable).with_name("dist-mars"), "train", *overrides]
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    with started(command, tmp_path / "log", **job) as first:
        assert first.wait(150) == 0
    output = (tmp_path / "log").read_text()
    lines = [line.split() for line in output.splitlines()]
    assert [words[1] for words in lines if words[:1] == ["ranks"]] == ["2"]
    assert output.count("warning: nproc=3 is ignored") == 1
    assert column(tmp_path / "run", "step") == list(range(1, 7))


def join_and_check_interface(rank, folder, port, chosen):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # rank 0's own would not stay on loopback
    del os.environ["GLOO_SOCKET_IFNAME"]
    if chosen and rank == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = chosen
    cfg = load_config(["device=cpu", "timeout_seconds=30"])
    if chosen == "absent0":
        with pytest.raises(TrainError, match=r"absent0, but the node of rank 1 has only .*\blo\b"):
            world.join_world(cfg)
    else:
        joined = world.join_world(cfg)
        assert joined.gather(os.environ["GLOO_SOCKET_IFNAME"]) == ["lo", chosen or "lo"]


@pytest.mark.parametrize("chosen", [None, "lo,", "absent0"])  # the comma tells it from our "lo"
def test_ranks_of_one_machine_take_loopback_unless_the_user_chose(chosen):
    store = launch._loopback_store()
    ranks.run(2, join_and_check_interface, str(store.port), chosen, backend=None)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "set MASTER_ADDR and MASTER_PORT"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK=2 must be below WORLD_SIZE=2"),
        ({"RANK": "$ID", "WORLD_SIZE": "2"}, "must be a whole number"),
    ],
)
def test_half_a_job_is_refused(monkeypatch, environment, message):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(TrainError, match=message):
        world.join_world(load_config(["device=cpu"]))


@pytest.mark.parametrize(
    ("environment", "gpus", "index"),
    [
        ({"LOCAL_RANK": "2", "SLURM_LOCALID": "0"}, 4, 2),
        ({"SLURM_LOCALID": "3"}, 4, 3),
        ({"SLURM_LOCALID": "3"}, 1, 0),
        ({}, 4, 1),
    ],
)
def test_rank_5_finds_its_gpu(monkeypatch, environment, gpus, index):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert world._gpu_index(5) == index


@pytest.mark.parametrize("environment", [{}, {"TORCHELASTIC_RUN_ID": "job"}])
def test_only_torchruns_ranks_stop_when_their_parent_leaves(monkeypatch, one_rank, environment):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(stop, "_PARENT", -1)
    with stop.stop_requests(30) as requested:
        assert requested() == bool(environment)


def test_each_rank_has_a_private_triton_cache_unless_the_user_chose(tmp_path, monkeypatch):
    def cache(rank, **chosen):
        monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home"), **chosen})
        world._use_own_triton_cache(rank)
        return os.environ.get("TRITON_CACHE_DIR")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = Path(cache(0)).parent
    assert folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700
    assert cache(0) != cache(1)
    assert cache(0, TRITON_CACHE_DIR="mine") == "mine" and cache(0, TRITON_HOME="mine") is None
    folder.chmod(0o777)
    assert Path(cache(0)).is_relative_to(tmp_path / "home")


def test_multi_node_hands_each_rank_its_arguments_as_typed(tmp_path):
    from torch.distributed import run
    from torch.distributed.elastic.utils.api import macros

    python = tmp_path / "python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    typed = ["-cd", "my configs", "--config-dir=b", "data.path=$$ & $local_rank.txt"]
    variables = {"NNODES": "1", "RDZV_ENDPOINT": "127.0.0.1:1", "RUN_DIR": "$$", "PYTHON": python}
    command = [ROOT / "launch/multi_node.sh", *typed]
    words = subprocess.check_output(command, env=os.environ | variables, text=True, timeout=30)
    args = run.parse_args(words.splitlines()[2:]).training_script_args
    assert macros.substitute(args, "0") == ["run_dir=$$", *typed]
