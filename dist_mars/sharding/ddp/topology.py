"""Arranges the ranks in a grid: each row is one replica of the state, sharded over its ranks."""

import math
from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dist_mars.comm.groups import Subgroups
from dist_mars.comm.nodes import ranks_by_node


def default_shard_size(nodes: Sequence[Hashable], updates_are_enough: bool) -> int:
    """Returns the shard size with which compression sends least between the nodes.

    `updates_are_enough` says that shards need no traffic but 8-bit gradients and 8-bit updates.
    That is as little as replicas send, so they are worth their memory only if they are sharded.
    """
    size = math.gcd(*map(len, ranks_by_node(nodes)))
    return len(nodes) if size == 1 and updates_are_enough else size


def check_shard_size(size: int, nodes: Sequence[Hashable], compress: bool) -> None:
    """Raises unless the replicas are of one size and, for compression, lie alike on the nodes."""
    counts = list(map(len, ranks_by_node(nodes)))
    if len(nodes) % size:
        raise ValueError(f"shard_size={size} must divide the {len(nodes)} ranks")
    spans_whole_nodes = size == len(nodes) or (len(set(counts)) == 1 and size % counts[0] == 0)
    if compress and math.gcd(*counts) % size and not spans_whole_nodes:
        raise ValueError(
            f"with compress=True, shard_size={size} must divide each node's ranks ({counts}), "
            "be a whole number of equal nodes, or be all ranks"
        )


class Topology:
    """The grid, and this rank's process groups in it. Ranks are numbered as in `group`."""

    def __init__(
        self, group: dist.ProcessGroup, nodes: Sequence[Hashable] = (), shard_size: int = 0,
        subgroups: Subgroups | None = None,
    ) -> None:  # fmt: skip
        self.group, self.nodes = group, nodes or [0] * group.size()
        size = shard_size or group.size()
        order = [rank for members in ranks_by_node(self.nodes) for rank in members]
        self.grid = [sorted(order[start : start + size]) for start in range(0, len(order), size)]
        self.row = next(row for row in self.grid if group.rank() in row)
        self.column = [row[self.row.index(group.rank())] for row in self.grid]
        self.shard_group, self.replica_group = group, None
        if subgroups and len(self.grid) > 1:
            self.shard_group = subgroups.get(self.row, "shard")
            self.replica_group = subgroups.get(self.column, "replicate")
        self._meshes: dict[str, DeviceMesh] = {}

    def nodes_of(self, ranks: Sequence[int]) -> list[Hashable]:
        return [self.nodes[rank] for rank in ranks]

    def mesh(self, device_type: str) -> DeviceMesh:
        """Returns the state's mesh, which has a first dimension for replicas if there are any."""
        backends = dist.get_backend_config(self.group)
        if device_type == "cpu" and "cpu:" not in backends:  # as after Lightning's fit() on NCCL
            device_type = backends.partition(":")[0]
        if device_type not in self._meshes:
            self._meshes[device_type] = self._make_mesh(device_type)
        return self._meshes[device_type]

    def _make_mesh(self, device_type: str) -> DeviceMesh:
        if self.replica_group is None:
            return DeviceMesh.from_group(self.group, device_type)
        groups = [self.replica_group, self.shard_group]
        members = dist.get_process_group_ranks(self.group)
        grid = torch.tensor([[members[rank] for rank in row] for row in self.grid], device="cpu")
        # DTensor caches meshes that compare equal, and an earlier one's groups may be destroyed.
        names = tuple(f"{name}:{g.group_name}" for name, g in zip(("replicate", "shard"), groups))
        return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=names)
