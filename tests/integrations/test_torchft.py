"""Under torchft: as DiLoCo's inner optimizer, in its HSDP, and when a replica is lost."""

import contextlib
import os
import runpy
import socket
import time
from datetime import timedelta
from functools import partial

import pytest
import ranks
import torch
import torch.distributed as dist
from manual import ROOT
from models import mlp
from oracles import whole
from torch.distributed.fsdp import fully_shard

from dist_mars import Mars, ShardedMars
from dist_mars.compat import private

pytestmark = pytest.mark.slow
torchft = pytest.importorskip("torchft")
EXAMPLE, LIMIT = ROOT / "examples/diloco.py", timedelta(seconds=60)


@contextlib.contextmanager
def lighthouse(replicas):
    from torchft.coordination import LighthouseServer

    address = f"127.0.0.1:{ranks.free_port()}"
    server = LighthouseServer(address, replicas, join_timeout_ms=100, heartbeat_timeout_ms=2000)
    yield f"http://{address}"
    server.shutdown()


def run_example(rank, folder, output):
    """Runs it as a script, but forks its ranks, which would each import torch again."""
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), 1)
    torch.multiprocessing.spawn = partial(
        torch.multiprocessing.start_processes, start_method="fork"
    )
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_example_trains(tmp_path):
    ranks.run(1, run_example, output := tmp_path / "output", backend=None)
    losses = [float(line.split()[-1]) for line in output.read_text().splitlines() if "loss" in line]
    assert losses[-1] < 0.7 * losses[0]


def moments(optimizer):
    return [private.local(t).clone() for entry in optimizer.state.values() for t in entry.values()]


def replica(number, rank, port, address, folder, dies):
    """Runs the example's loop, and notes what its optimizer sends and loads."""
    torch.set_num_threads(1)
    save, load, step = ShardedMars.shard_state_dict, ShardedMars.load_state_dict, Mars.zero_grad

    def note(method, name):
        def noted(optimizer, *args):
            result = method(optimizer, *args)
            weights = [p.detach() for group in optimizer.param_groups for p in group["params"]]
            torch.save([weights, moments(optimizer)], folder / f"{name}-{rank}")
            return result

        return noted

    def wait_for(name):
        while not (folder / name).exists():
            time.sleep(0.05)
        time.sleep(0.5)  # for its heartbeat to reach the lighthouse

    def after_step(optimizer):
        step(optimizer)
        count = int(next(iter(optimizer.state.values()))["step"])
        if dies and count == 5:
            os._exit(9)
        if number == 1 and count == 1:
            (folder / ("up" if dies else "back")).touch()
        elif number == 0 and count == 1:  # or it might reach step 12 before its peer has started
            wait_for("up")
        elif number == 0 and count == 12:  # it has synced alone, and now lets its peer come back
            (folder / "alone").touch()
            wait_for("back")

    ShardedMars.shard_state_dict, ShardedMars.load_state_dict = (
        note(save, "sent"),
        note(load, "got"),
    )
    Mars.zero_grad = after_step
    model = runpy.run_path(str(EXAMPLE))["train"](number, rank, port, address, 12, 2)
    torch.save(model.state_dict(), folder / f"end-{number}-{rank}")
    os._exit(0)


def test_a_replica_that_is_killed_comes_back_with_its_peers_weights_and_moments(tmp_path):
    started = []

    def start(number, dies=False):
        shared = ranks.free_port(), address, tmp_path, dies
        pair = [ranks.CONTEXT.Process(target=replica, args=(number, r, *shared)) for r in range(2)]
        for process in pair:
            process.start()
            started.append(process)
        return pair

    def exit_codes(processes):
        return [process.join(100) or process.exitcode for process in processes]

    with lighthouse(1) as address:
        try:
            survivor, victim = start(0), start(1, dies=True)
            assert 9 in exit_codes(victim)
            deadline = time.monotonic() + 100
            while not (tmp_path / "alone").exists():
                assert time.monotonic() < deadline
                time.sleep(0.05)
            assert exit_codes([*start(1), *survivor]) == [0] * 4
        finally:
            for process in started:
                process.kill()
    for rank in range(2):
        sent, got = (torch.load(tmp_path / f"{name}-{rank}") for name in ("sent", "got"))
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
    first, *others = map(torch.load, tmp_path.glob("end-*"))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def under_fsdp2(number, folder, way, ports, address):
    from torchft.local_sgd import DiLoCo

    socket.gethostname = lambda: "localhost"  # where torchft serves its state
    index, rank = divmod(number, 2)
    store = dist.TCPStore("127.0.0.1", ports[index], 2, rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=LIMIT)
    model = mlp().to(torch.bfloat16 if way == "diloco" else torch.float32)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    inner = Mars.for_model(model, 0.01)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(LIMIT),
        lambda saved: (model.load_state_dict(saved[0]), inner.load_state_dict(saved[1])),
        lambda: [model.state_dict(), inner.state_dict()],
        2, use_async_quorum=False, rank=rank, world_size=2, store_addr="127.0.0.1",
        store_port=ports[index], hostname="127.0.0.1", lighthouse_addr=address,
        replica_id=str(index),
    )  # fmt: skip
    optimizer, context = inner, contextlib.nullcontext()
    if way == "hsdp":
        model.set_all_reduce_hook(lambda grads: manager.allreduce(grads).wait())
        optimizer = torchft.Optimizer(manager, inner)
    else:
        outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.6, nesterov=True)
        context = DiLoCo(manager, [model], inner, outer, sync_every=2, pin_memory=False)
    torch.manual_seed(number)
    with context:
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(4, 18).to(model[1].weight.dtype)).square().mean().backward()
            optimizer.step()
    ends = [whole(param).clone() for param in model.parameters()]
    assert not torch.equal(ends[0].float(), mlp()[1].weight.to(ends[0].dtype).float())
    if way == "diloco":  # a step of nothing leaves the bf16 weights as the outer step wrote them
        for group in inner.param_groups:
            group["lr"] = 0.0
        model(torch.ones(4, 18).bfloat16()).sum().backward()
        inner.step()
        assert all(map(torch.equal, ends, map(whole, model.parameters())))
    torch.save(ends, f"{ports[2]}/{number}")
    dist.barrier()


@pytest.mark.parametrize("way", ["diloco", "hsdp"])
def test_mars_under_fsdp2(way, tmp_path):
    with lighthouse(2) as address:
        ports = ranks.free_port(), ranks.free_port(), tmp_path
        ranks.run(4, under_fsdp2, way, ports, address, backend=None)
    first, *others = map(torch.load, tmp_path.iterdir())
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
