"""Limits loopback's bandwidth, in a network namespace of the benchmark's own. Linux only."""

import os
import shutil
import subprocess
import sys

import psutil

_INSIDE = "DIST_MARS_BENCH_NAMESPACE"


def isolate(arguments: list[str]) -> None:
    """Reruns Python with `arguments` in a new namespace and exits. Inside it, this returns."""
    if os.environ.get(_INSIDE):
        return
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
        sys.exit(f"error: --link needs {', '.join(missing)}, from util-linux and iproute2")
    script = 'ip link set lo up && exec "$@"'
    unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    command = [*unshare, "sh", "-c", script, "sh", sys.executable, *arguments]
    sys.exit(subprocess.run(command, env=os.environ | {_INSIDE: "1"}).returncode)


def limit(mbit: int) -> None:
    assert os.environ.get(_INSIDE), "this would slow the machine's own loopback"
    shape = f"tc qdisc replace dev lo root tbf rate {mbit}mbit burst 2mb latency 200ms"
    subprocess.run(shape.split(), check=True)


def bytes_sent() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent
