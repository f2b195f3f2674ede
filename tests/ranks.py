"""Runs a function on real processes that talk over loopback."""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

# Forked from a server that has imported these, a job starts in 50 ms. So each test gets fresh
# processes, and may patch whatever it likes in them.
CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = (
    "dist_mars.train.launch dist_mars.train.loop hypothesis matplotlib.figure pytest torch._dynamo "
    "torch.distributed.checkpoint.state_dict torch.distributed.fsdp torch.distributed.run"
)
# Their import may open a GPU, which the forked processes could then not use.
FRAMEWORKS = (
    "lightning peft pytorch_lightning transformers.models.gpt2.modeling_gpt2 "
    "transformers.models.llama.modeling_llama transformers.trainer"
)
CONTEXT.set_forkserver_preload(
    PRELOADED.split() + ([] if torch.cuda.is_available() else FRAMEWORKS.split())
)


def run(ranks, function, *args, backend="gloo", timeout=120, group_timeout=60, may_die=()):
    """`function(*args)` must return on every rank, except those in `may_die`."""
    with tempfile.TemporaryDirectory() as folder:
        shared = ranks, folder, backend, group_timeout, dict(os.environ), function, args
        processes = [CONTEXT.Process(target=_main, args=(r, *shared)) for r in range(ranks)]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            watched = {p.sentinel: p for r, p in enumerate(processes) if r not in may_die}
            while watched:
                ended = multiprocessing.connection.wait(watched, deadline - time.monotonic())
                assert ended, f"still running after {timeout} s"
                for process in map(watched.pop, ended):
                    process.join()
                    assert process.exitcode == 0, f"rank {processes.index(process)} failed"
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
            for name in sorted(os.listdir(folder)):
                if name.startswith("error") and os.path.getsize(os.path.join(folder, name)):
                    with open(os.path.join(folder, name)) as report:
                        print(name, report.read(), file=sys.stderr)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def pose_as_torchrun():
    """For frameworks that learn of the process group from the environment."""
    port = [str(free_port())]
    dist.broadcast_object_list(port)
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port[0], GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="test", OMP_NUM_THREADS="1")


def _main(rank, ranks, folder, backend, group_timeout, environment, function, args):
    gc.freeze()  # or the collector would walk all that the server imported, again in each rank
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    faulthandler.enable(open(f"{folder}/error on rank {rank}, fatal", "w"))  # noqa: SIM115
    try:
        if backend is None:  # the function starts what it needs
            function(rank, folder, *args)
        else:
            gpu = None
            if "nccl" in backend:
                gpu = torch.device("cuda", rank % torch.cuda.device_count())
                torch.cuda.set_device(gpu)
                if ranks > torch.cuda.device_count():
                    # NCCL lets ranks share a card if they seem to be hosts, linked by sockets.
                    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_NET="Socket")
            store = dist.FileStore(f"{folder}/store", ranks)
            limit = timedelta(seconds=group_timeout)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=ranks, timeout=limit, device_id=gpu
            )
            function(*args)
            if dist.is_initialized():
                dist.barrier()
    except BaseException:
        with open(f"{folder}/error on rank {rank}", "w") as report:
            traceback.print_exc(file=report)
        os._exit(1)
    os._exit(0)
