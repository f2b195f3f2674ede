"""Finds which ranks share a node, and plans traffic so that it crosses a node's link once."""

import os
import socket
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from dist_mars.comm.agreement import gather_objects

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def find_nodes(group: dist.ProcessGroup, params: Sequence[Tensor]) -> list[Hashable]:
    """Gathers each rank's node: as the launcher says, or else by host, as NCCL does."""
    host = socket.gethostname(), _BOOT_ID.read_text() if _BOOT_ID.exists() else ""
    own = os.environ.get("GROUP_RANK"), os.environ.get("LOCAL_WORLD_SIZE", ""), host
    found, ranks = gather_objects(own, [group], params), dist.get_process_group_ranks(group)
    numbers, sizes, hosts = zip(*(found.get(rank, own) for rank in ranks))
    if all(numbers):
        return list(numbers)
    if len(set(sizes)) == 1 and sizes[0].isdecimal() and int(sizes[0]):
        return [rank // int(sizes[0]) for rank in ranks]
    return list(hosts)


def remote_ranks(group: dist.ProcessGroup, nodes: Sequence[Hashable]) -> set[int]:
    """Returns the global ranks of `group` that are on another node than this one."""
    ranks = dist.get_process_group_ranks(group)
    return {rank for rank, node in zip(ranks, nodes) if node != nodes[group.rank()]}


def ranks_by_node(nodes: Sequence[Hashable]) -> list[list[int]]:
    """Lists each node's ranks, given each rank's node."""
    members: dict[Hashable, list[int]] = {}
    for rank, node in enumerate(nodes):
        members.setdefault(node, []).append(rank)
    return list(members.values())


class Relays:
    """One rank's plan for a reduce-scatter or an all-gather whose ranks span several nodes.

    For each rank of another node, one rank of this node is the relay. It adds up what is meant for
    that rank, and passes on what comes from it.
    """

    def __init__(self, nodes: Sequence[Hashable], rank: int) -> None:
        self.rank, self.ranks = rank, len(nodes)
        members = ranks_by_node(nodes)
        # If no two ranks share a link, there is nothing to add up first.
        self.flat = len(members) in (1, len(nodes))
        self.local = [r for r, node in enumerate(nodes) if self.flat or node == nodes[rank]]
        foreign = sorted(set(range(len(nodes))).difference(self.local))
        # For each local rank, those that it relays for, and last itself.
        self.served = {r: [*foreign[i :: len(self.local)], r] for i, r in enumerate(self.local)}
        others = [] if self.flat else [ranks for ranks in members if rank not in ranks]
        # The ranks that relay for this one.
        self.ours = sorted(
            ranks[(rank - bisect_left(ranks, rank)) % len(ranks)] for ranks in others
        )
