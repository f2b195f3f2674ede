"""`make gpu-check`: the CUDA and NCCL tests and the benchmarks, in one report.

It installs nothing and uses no network. A part that runs out of time is stopped and reported.
"""

import contextlib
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
TESTS = ["cuda", "kernels", "torch_optim", "matrix_types", "exact", "bf16_state"]

# Each part's arguments to Python and its limit in seconds: under eight minutes in all.
PARTS = {
    "CUDA, NCCL and CUDA-graph tests": (
        "-m pytest -q -rfEs --tb=short -m cuda " + " ".join(f"tests/test_{n}.py" for n in TESTS),
        240,
    ),
    "Step, GPT-2 small": (BENCH.format("step"), 45),
    "Step, GPT-2 XL": (BENCH.format("step --shapes gpt2-xl --no-rivals --rounds 7"), 45),
    "Step, 1,000 small tensors": (BENCH.format("step --shapes small-tensors"), 40),
    "Iteration": (BENCH.format("iteration --model gpt2-small --tokens 4096 --rounds 7"), 90),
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
    sys.exit(not write_report(title, PARTS, OUT / "report.md"))
