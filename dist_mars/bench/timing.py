"""Times contenders in turn, so that a machine's drift hits all of them alike."""

import argparse
import ctypes
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist

WARM_UP = 3


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"dist-mars bench {name}", description=description)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="folder for results")
    return parser


def add_device(parser: argparse.ArgumentParser) -> None:
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument("--rounds", type=positive, default=15, help="timings of each contender")


def keep_freed_memory_mapped() -> bool:
    """Stops glibc from returning freed memory to the system. Returns whether that worked.

    On a virtual machine, page faults can triple the time of a rival that allocates temporaries.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt, mmap_max, trim_threshold = ctypes.CDLL(None).mallopt, -4, -1
    return bool(mallopt(mmap_max, 0) and mallopt(trim_threshold, -1))


def hardware(device: str) -> str:
    name, cpus = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if device == "cuda":
        name = torch.cuda.get_device_name()
    elif cpus.exists():
        models = [line for line in cpus.read_text().splitlines() if line.startswith("model name")]
        name = models[0].split(": ")[-1] if models else name
    return f"{name}, torch {torch.__version__}"


def settle() -> None:
    """Waits for the device and the ranks."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.barrier()


def time_in_turn(
    jobs: Mapping[str, Callable[[], Any]], rounds: int, warm_up: int = WARM_UP
) -> dict[str, numpy.ndarray]:
    """Returns each job's seconds in each round. A job that returns a float has timed itself."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(warm_up + rounds):
        for name, job in jobs.items():
            settle()
            start = time.perf_counter()
            own = job()
            settle()
            seconds[name].append(own if isinstance(own, float) else time.perf_counter() - start)
    return {name: numpy.array(times[warm_up:]) for name, times in seconds.items()}


def summary(seconds: Mapping[str, numpy.ndarray], name: str, bases: list[str]) -> dict[str, Any]:
    """Returns the median and quartiles, and the median ratio to each of `bases`."""
    low, median, high = numpy.percentile(seconds[name] * 1000, [25, 50, 75]).tolist()
    ratios = {
        f"x {base}": float(numpy.median(seconds[name] / seconds[base]))
        for base in bases
        if base in seconds
    }
    return {"contender": name, "ms": median, "ms 25%": low, "ms 75%": high, **ratios}
