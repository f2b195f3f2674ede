"""Which ranks share a node, and which of them speaks for it to each rank elsewhere."""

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
    numbers, sizes, hosts = zip(*map(found.get, ranks))
    if all(numbers):
        return list(numbers)
    if len(set(sizes)) == 1 and sizes[0].isdecimal() and int(sizes[0]):
        return [rank // int(sizes[0]) for rank in ranks]
    return list(hosts)


class Relays:
    """One rank's part. In each node, one rank is the relay for each rank of the other nodes.

    What is meant for that rank is added up there, and what comes from it is passed on from there.
    """

    def __init__(self, nodes: Sequence[Hashable], rank: int) -> None:
        self.rank, self.ranks = rank, len(nodes)
        members: dict[Hashable, list[int]] = {}
        for other, node in enumerate(nodes):
            members.setdefault(node, []).append(other)
        self.nodes = len(members)
        # If no two ranks share a link, there is nothing to add up first.
        self.flat = len(members) in (1, len(nodes))
        self.local = list(range(len(nodes))) if self.flat else members[nodes[rank]]
        foreign = sorted(set(range(len(nodes))).difference(self.local))
        # For each local rank, those that it relays for, and last itself.
        self.duties = {r: [*foreign[i :: len(self.local)], r] for i, r in enumerate(self.local)}
        others = [] if self.flat else [ranks for ranks in members.values() if rank not in ranks]
        self.ours = sorted(
            ranks[(rank - bisect_left(ranks, rank)) % len(ranks)] for ranks in others
        )
