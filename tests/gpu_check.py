"""`make gpu-check`: the CUDA and NCCL tests and the benchmarks, in one report.

It installs nothing and uses no network. A part that runs out of time is stopped and reported.
"""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
OUT = ROOT / "runs" / "gpu-check"
BENCH = f"-m dist_mars.cli bench {{}} --device cuda --out {OUT.relative_to(ROOT)}"
# Some of the other tests' files import Hydra and the frameworks.
TESTS = "tests/algorithm tests/comm tests/kernels tests/optimizer tests/sharding tests/state_dict"
# The GiB that a part needs. A step takes 36 bytes a parameter; an iteration builds every set-up.
STEPS = {"gpt2-xl": 56, "gpt2-large": 28, "gpt2-medium": 13}
ITERATIONS = {"gpt2-small": 52, "27m": 0}


def parts_for(free_gib):
    """Each part's arguments to Python and its limit in seconds: under nine minutes in all."""
    # Most of the tests' time is Triton's compiler, on one core each.
    workers = min(os.cpu_count(), int(free_gib // 3), 12) * bool(importlib.util.find_spec("xdist"))
    large = [shapes for shapes, needed in STEPS.items() if needed <= free_gib][:1]
    model = next(model for model, needed in ITERATIONS.items() if needed <= free_gib)
    tests = f"-m pytest -q -rfEs --tb=short -m cuda {TESTS}"
    return {
        "CUDA, NCCL and CUDA-graph tests": (tests + f" -n {workers}" * (workers > 1), 220),
        **{
            f"Step, {shapes}": (BENCH.format(f"step --shapes {shapes}{rivals}"), 45)
            for shapes in ("gpt2-small", *large, "small-tensors")
            for rivals in [" --no-rivals" * (shapes in large)]
        },
        "NCCL's own memory": ("tests/nccl_memory.py", 30),
        "Matrix types": (BENCH.format("matrices"), 30),
        f"Iteration, {model}": (
            BENCH.format(f"iteration --model {model} --tokens 4096 --run 3 --rounds 7"),
            90,
        ),
    }


def run(arguments, limit):
    """The outcome and the output. The part gets a session, so that its ranks can be stopped too."""
    process = subprocess.Popen(
        [sys.executable, *arguments.split()],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=limit)[0]
        return "failed" if process.returncode else "ok", output
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "out of time", process.communicate()[0]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def write_report(title, parts, path):
    """Returns whether every part passed."""
    sections, outcomes = [f"# {title}"], set()
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, (arguments, limit) in parts.items():
        start = time.monotonic()
        outcome, output = run(arguments, limit)
        outcomes.add(outcome)
        heading = f"{name}: {outcome} ({time.monotonic() - start:.0f} s)"
        print(heading, flush=True)
        sections.append(f"## {heading}\n\n```\n$ python {arguments}\n{output.strip()}\n```")
        path.write_text("\n\n".join(sections) + "\n")
    print(f"report: {path}")
    return outcomes == {"ok"}


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} sees none")
    import triton

    card = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    title = f"{card}, torch {torch.__version__}, Triton {triton.__version__}"
    parts = parts_for(torch.cuda.mem_get_info()[0] / 2**30)
    sys.exit(not write_report(title, parts, OUT / "report.md"))
