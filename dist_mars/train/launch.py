"""Starts `dist-mars train`: runs torchrun, or joins a job that a launcher has already started."""

import logging
import os
import signal
import socket
import sys
import tempfile
import traceback
from unittest.mock import patch

import torch
import torch.distributed as dist

from dist_mars.train import sweep
from dist_mars.train.checkpoints.run_folder import run_config
from dist_mars.train.errors import (
    EXIT_REFUSED,
    EXIT_STOPPED,
    Console,
    TrainError,
    exit_rank,
    exit_status,
    report,
    warn_once,
)
from dist_mars.train.launchers import adopt_launcher, started_as_rank
from dist_mars.train.settings.config import help_text
from dist_mars.train.settings.schema import Config
from dist_mars.train.world import (
    check_gpu_count,
    cores,
    join_world,
    ranks_on_this_node,
    uses_gpus,
)

HELP = ("-h", "--help")
MULTIRUN = ("-m", "--multirun")


def launch(args: list[str]) -> int:
    """Runs the command, and returns its exit status."""
    overrides = [arg for arg in args if arg not in HELP + MULTIRUN]
    multirun = any(arg in MULTIRUN for arg in args)
    try:
        if any(arg in HELP for arg in args):
            first = next(iter(sweep.expand(overrides).values())) if multirun else overrides
            print(help_text(first, run_config(first)))
            return 0
        adopt_launcher()
        if started_as_rank():
            return _run_rank(overrides, multirun)
        if multirun:
            return sweep.run(overrides, _start_ranks)
        return _start_ranks(run_config(overrides), overrides)
    except (TrainError, OSError) as error:
        return report(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _start_ranks(cfg: Config, overrides: list[str]) -> int:
    nproc = cfg.nproc or (torch.cuda.device_count() if uses_gpus(cfg) else 2)
    check_gpu_count(cfg, nproc)
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores() // nproc)),
        # How long the ranks get to save after a signal, where torch supports this.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(round(cfg.timeout_seconds)),
    }
    # For this job alone: the next one of a sweep may need other values.
    with patch.dict(os.environ, {**defaults, **os.environ}):
        return _torchrun(nproc, overrides)


def _torchrun(nproc: int, overrides: list[str]) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # The ranks explain their own failures. torchrun would add a page to each.
    logging.disable(logging.ERROR)
    store = _loopback_store()
    with tempfile.TemporaryDirectory(prefix="dist-mars-") as logs:
        options = [
            f"--nproc-per-node={nproc}",
            "--master-addr=127.0.0.1",
            f"--master-port={store.port}",
            "--local-addr=127.0.0.1",
            f"--log-dir={logs}",
        ]
        args = run.parse_args([*options, "-m", "dist_mars.train"])
        # The overrides bypass torchrun's parser. Its templates turn `$$` into `$`, so escape `$`.
        args.training_script_args = [override.replace("$", "$$") for override in overrides]
        try:
            run.run(args)
        except SignalException as stop:
            return 128 + stop.sigval
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode in (EXIT_REFUSED, EXIT_STOPPED):
                return failure.exitcode
            how = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
            print(f"error: rank {rank} ended with {how}", file=sys.stderr)
            return 1
    return 0


def _loopback_store() -> dist.TCPStore:
    """Starts a store on loopback for torchrun to reuse. Its own listens on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _run_rank(overrides: list[str], multirun: bool) -> int:
    from dist_mars.train.loop import train  # the launcher need not wait for these imports

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the first step there is nothing to save
    sys.stdout, sys.stderr = Console(sys.stdout), Console(sys.stderr)
    try:
        if multirun:
            raise TrainError(
                "--multirun starts its own ranks, but RANK and WORLD_SIZE make this process one "
                "rank of a job; submit a job for each value instead"
            )
        cfg = run_config(overrides)
        world = join_world(cfg)
        if cfg.nproc not in (None, ranks_on_this_node() or world.size):
            warn_once(
                f"nproc={cfg.nproc} is ignored: this job was started with WORLD_SIZE={world.size}"
            )
        progress = train(cfg, world)
    except (TrainError, OSError) as error:
        exit_rank(f"error: {error}", exit_status(error))
    except BaseException:  # torch's CheckpointException is no Exception
        exit_rank(traceback.format_exc(), 1)
    dist.destroy_process_group()
    return 0 if progress.step == cfg.steps else EXIT_STOPPED
