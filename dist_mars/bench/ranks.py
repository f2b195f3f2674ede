"""Runs a benchmark on local ranks."""

import argparse
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing

from dist_mars.bench import link, report
from dist_mars.bench.timing import settle
from dist_mars.train.world import keep_on_loopback


def _on_rank(rank: int, work: Callable, args: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(args.threads)
    if getattr(args, "nodes", 1) > 1:
        link.join(rank * args.nodes // args.ranks)
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if args.device == "cuda" else "gloo",
        f"file://{folder}/store",
        timedelta(minutes=5),
        args.ranks,
        rank,
        device_id=torch.device("cuda", rank) if args.device == "cuda" else None,
    )
    rows = work(args)
    if rank == 0:
        torch.save(rows, f"{folder}/rows")
    settle()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


def on_new_ranks(work: Callable, args: argparse.Namespace) -> report.Rows:
    """Runs `work(args)` on `args.ranks` new processes, and returns rank 0's result."""
    keep_on_loopback()
    # Forked ranks share one import of torch, but its pages would then count towards their peaks.
    method = "spawn" if getattr(args, "measure", None) == "memory" else "forkserver"
    torch.multiprocessing.set_forkserver_preload([work.__module__, "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = work, args, folder
        torch.multiprocessing.start_processes(_on_rank, arguments, args.ranks, start_method=method)
        return torch.load(f"{folder}/rows")
