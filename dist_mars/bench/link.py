"""Builds a slow network, in network namespaces of the benchmark's own. Linux only.

With one node, all ranks share a slow loopback. With several, each node is a namespace with a fast
loopback, and one slow link to a bridge.
"""

import ctypes
import os
import shutil
import subprocess
import sys

import psutil

_INSIDE = "DIST_MARS_BENCH_NAMESPACE"
_LINK = "uplink"


def isolate(arguments: list[str], nodes: int) -> None:
    """Reruns Python with `arguments` in a new namespace and exits. Inside it, adds the nodes."""
    if os.environ.get(_INSIDE):
        _add_nodes(nodes)
        return
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
        sys.exit(f"error: --link needs {', '.join(missing)}, from util-linux and iproute2")
    unshare = ["unshare", "--net", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
    command = [*unshare, sys.executable, *arguments]
    sys.exit(subprocess.run(command, env=os.environ | {_INSIDE: "1"}).returncode)


def _run(*commands: str) -> None:
    assert os.environ.get(_INSIDE), "this would change the machine's own network"
    for command in commands:
        subprocess.run(command.split(), check=True)


def address(node: int) -> str:
    return f"10.0.0.{node + 1}"


def _add_nodes(nodes: int) -> None:
    _run("ip link set lo up")
    if nodes == 1:
        return
    _run("mount -t tmpfs tmpfs /run", "ip link add name switch up type bridge")  # for `ip netns`
    for n in range(nodes):
        _run(
            f"ip netns add node{n}",
            f"ip link add port{n} up master switch type veth peer name {_LINK} netns node{n}",
            f"ip -n node{n} address add {address(n)}/24 dev {_LINK}",
            f"ip -n node{n} link set {_LINK} up",
            f"ip -n node{n} link set lo up",
        )


def limit(mbit: int, nodes: int) -> None:
    # A large burst would let a slow link save up for a whole iteration's bytes.
    shape = f"root tbf rate {mbit}mbit burst {min(max(mbit, 128), 2048)}kb latency 200ms"
    links = [f"-n node{n} qdisc replace dev {_LINK}" for n in range(nodes)]
    _run(*(f"tc {link} {shape}" for link in (links if nodes > 1 else ["qdisc replace dev lo"])))


def join(node: int) -> None:
    """Moves this process into a node, as torchrun and gloo will see it."""
    with open(f"/run/netns/node{node}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "cannot enter the node's network namespace")
    os.environ.update(GROUP_RANK=str(node), GLOO_SOCKET_IFNAME=_LINK)


def bytes_sent() -> int:
    """Returns the count of this node's link, or without nodes that of the loopback."""
    counters = psutil.net_io_counters(pernic=True)
    return counters.get(_LINK, counters["lo"]).bytes_sent
