"""Joins the job's process group, and picks this rank's device and network interface."""

import json
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from dist_mars.comm.agreement import check_ranks_agree
from dist_mars.train.errors import TrainError, exit_rank, exit_status, explain_errors, warn
from dist_mars.train.launchers import started_as_rank
from dist_mars.train.settings.schema import Config

T = TypeVar("T")
POLL_SECONDS = 0.5


@dataclass
class World:
    rank: int
    size: int
    device: torch.device
    # Checkpoints are written by a thread, whose collectives must not mix with the step's.
    background: dist.ProcessGroup | None
    error_store: dist.Store | None = None  # passes an error between the nodes, if there are several

    def gather(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group)
        return values

    @contextmanager
    def raise_on_all_ranks(self, group: Any = None) -> Iterator[None]:
        """Raises on every rank if the block fails on one. The block must have no collectives."""
        group = group or dist.group.WORLD
        with check_ranks_agree([group], relayed=(TrainError, OSError)), explain_errors():
            yield

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """Ends every rank as soon as the block fails on one, for work that may take hours."""
        if (error_store := self.error_store) is None:
            yield
            return
        done = threading.Event()

        def listen() -> None:
            with suppress(dist.DistError):
                while not done.wait(POLL_SECONDS):
                    if error_store.check(["failure"]):
                        message, status = json.loads(error_store.get("failure"))
                        exit_rank(message, status, linger=3 * POLL_SECONDS)

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        try:
            yield
        except (TrainError, OSError) as error:
            where = f"on rank {self.rank} ({socket.gethostname()})"
            error_store.set("failure", json.dumps([f"error: {where}: {error}", exit_status(error)]))
            listener.join()  # it exits, once the other ranks have had time to read the error
            raise
        finally:
            done.set()
            listener.join()


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def uses_gpus(cfg: Config) -> bool:
    return cfg.device != "cpu" and torch.cuda.is_available()


def check_gpu_count(cfg: Config, ranks: int) -> None:
    if uses_gpus(cfg) and ranks > torch.cuda.device_count():
        raise TrainError(
            f"{ranks} ranks on this node, but {torch.cuda.device_count()} GPU(s); "
            "lower nproc, or set device=cpu"
        )


def keep_on_loopback() -> None:
    interface = "lo0" if os.uname().sysname == "Darwin" else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface


def ranks_on_this_node() -> int | None:
    """Returns LOCAL_WORLD_SIZE, or None if the launcher did not set it."""
    return _number("LOCAL_WORLD_SIZE", default=0) or None


def join_world(cfg: Config) -> World:
    """Joins the job that started this process. Without one, this process is the only rank."""
    rank, size = (_number("RANK"), _number("WORLD_SIZE")) if started_as_rank() else (0, 1)
    if rank >= size:
        raise TrainError(f"RANK={rank} must be below WORLD_SIZE={size}")
    # A scheduler, or torchrun's --virtual-local-rank, may show each rank only its own GPU.
    if dist.is_torchelastic_launched() and _number("LOCAL_RANK") >= torch.cuda.device_count():
        check_gpu_count(cfg, ranks_on_this_node() or 1)
    _use_own_triton_cache(rank)
    device, backend = torch.device("cpu"), "gloo"
    if uses_gpus(cfg):
        device, backend = torch.device("cuda", _gpu_index(rank)), "nccl"
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=cfg.timeout_seconds)
    try:
        store = _job_store(timeout) if size > 1 else dist.HashStore()
        # An elastic job down to one node may grow again, but then its ranks are started afresh.
        if one_node := size in (1, ranks_on_this_node()):
            keep_on_loopback()
        else:
            _choose_interface(dist.PrefixStore("addresses", store), rank, size)
    except dist.DistError as error:
        master = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        cause = str(error).partition("\n")[0]
        raise ConnectionError(f"the {size} ranks did not meet at {master}: {cause}") from None
    error_store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    store = dist.PrefixStore("groups", store)
    gpu = device if backend == "nccl" else None  # from torch 2.15, NCCL ignores set_device
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=gpu
    )
    background: Any = dist.new_group(backend="gloo", timeout=timeout)
    return World(rank, size, device, background, None if one_node else error_store)


def _number(variable: str, default: int = 0) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise TrainError(f"{variable}={text}: must be a whole number, 0 or more")
    return int(text)


def _gpu_index(rank: int) -> int:
    local_rank = _number("LOCAL_RANK", default=_number("SLURM_LOCALID", default=rank))
    return local_rank % torch.cuda.device_count()


def _job_store(timeout: timedelta) -> dist.Store:
    if not os.environ.get("MASTER_ADDR") or not 0 < _number("MASTER_PORT") < 2**16:
        raise TrainError(
            "a launcher has made this process one rank of a job: set MASTER_ADDR and MASTER_PORT "
            "to rank 0's host and a free port, or RANK=0 and WORLD_SIZE=1 to train alone"
        )
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    return store


def _choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Sets GLOO_SOCKET_IFNAME to the interface that reaches the other nodes.

    gloo would use the address of the host's name, which Debian sets to 127.0.1.1."""
    address = _address_towards(os.environ["MASTER_ADDR"])
    store.set(str(rank), json.dumps([address, _unknown_interface(rank)]))
    addresses, faults = zip(*map(json.loads, store.multi_get(list(map(str, range(size))))))
    if fault := next(filter(None, faults), None):
        raise TrainError(fault)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    if address is None:
        # The master's node reaches the master over loopback, so it aims at another node instead.
        peer = next(filter(None, addresses), None)
        if peer is None:
            keep_on_loopback()
            return
        address = _address_towards(peer)
    found = psutil.net_if_addrs()
    names = {entry.address.partition("%")[0]: name for name in found for entry in found[name]}
    if address and (interface := names.get(address)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    else:
        warn("found no interface that reaches the other nodes; set GLOO_SOCKET_IFNAME")


def _unknown_interface(rank: int) -> str | None:
    """Returns an error message if GLOO_SOCKET_IFNAME names an interface that this node lacks."""
    chosen, found = os.environ.get("GLOO_SOCKET_IFNAME", ""), sorted(psutil.net_if_addrs())
    if set(chosen.split(",")) <= {*found, ""}:
        return None
    return f"GLOO_SOCKET_IFNAME={chosen}, but the node of rank {rank} has only {', '.join(found)}"


def _address_towards(host: str) -> str | None:
    """Returns this node's address on its route to `host`, or None if that is loopback."""
    routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    for family, kind, _, _, target in sorted(routes):  # IPv4 first, which gloo prefers
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)  # over UDP this sends nothing
            address = ip_address(probe.getsockname()[0].partition("%")[0])
            return None if address.is_loopback else str(address)
    return None


def _use_own_triton_cache(rank: int) -> None:
    """Gives this rank its own Triton cache, since ranks that share one race over NFS."""
    if os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME"):
        return
    folder = Path(tempfile.gettempdir(), f"dist-mars-triton-{os.getuid()}")
    if not _can_hold_code(folder):
        folder = Path(os.path.expanduser("~/.triton/dist-mars"))
    os.environ["TRITON_CACHE_DIR"] = str(folder / f"rank-{rank}")


def _can_hold_code(folder: Path) -> bool:
    """Returns whether `folder` is private and allows execution, as Triton loads code from it."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        noexec = os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o022 and not noexec
