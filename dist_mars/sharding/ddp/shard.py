"""This rank's shard of a parameter that every rank holds in full."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

from dist_mars.comm.layout import ShardSpec, shard_range
from dist_mars.compat import private
from dist_mars.mesh.shard import DTensorShard, on_device_type
from dist_mars.primitives.strides import is_dense
from dist_mars.sharding.ddp.topology import Topology


class ParamShard(DTensorShard):
    """One rank's shard. Its `weight` is a view of the parameter, unless a copy is given to step."""

    def __init__(
        self, param: Tensor, topology: Topology, spec: ShardSpec, weight: Tensor | None = None
    ) -> None:
        self.topology, self.spec, mesh = topology, spec, topology.mesh(param.device.type)
        placement = dtensor.Replicate() if spec.dim is None else dtensor.Shard(spec.dim)
        weight = spec.shard(param.detach()) if weight is None else weight
        super().__init__(param, weight, mesh, [*[dtensor.Replicate()] * (mesh.ndim - 1), placement])

    def local_shard(self, full: Tensor) -> Tensor:
        if isinstance(full, dtensor.DTensor):
            return super().local_shard(full)
        return self.spec.shard(full)

    def like_stepped(self) -> Tensor:
        # A shard that has gaps in the parameter's memory is stepped in its bucket's buffer.
        return self.weight if is_dense(self.weight) else torch.empty_like(self.weight)

    def groups_for_sums(self) -> list[tuple[dist.ProcessGroup, bool]]:
        return [(self.topology.group, any(repeated for _, repeated in super().groups_for_sums()))]

    def needs_resharding(self, value: Any) -> bool:
        # register_ddp may change the mesh, and a change to or from 8-bit state the dimension.
        if not isinstance(value, dtensor.DTensor):
            return False
        if (theirs := value.device_mesh) is self.mesh:
            return value.placements != self.placements
        grid, coordinate = positions(theirs), tuple(theirs.get_coordinate() or ())
        ours, here = positions(self.mesh), tuple(self.mesh.get_coordinate() or ())
        if grid.numel() != ours.numel() or grid[coordinate] != ours[here]:
            return False  # it is another rank's, which local_shard refuses unless it is a copy
        return value.placements != self.placements or not grid.equal(ours)

    def gather(self, value: Any) -> Any:
        # The groups of its own mesh may be gone. A sum of bytes among zeros changes no bit.
        if not isinstance(value, dtensor.DTensor):
            return value
        mesh, coordinate = value.device_mesh, value.device_mesh.get_coordinate() or ()
        device = on_device_type(self.weight.new_empty(0), self.mesh.device_type).device
        own = full = torch.zeros(value.shape, dtype=value.dtype, device=device)
        is_first = True
        for placement, ranks, rank in zip(value.placements, mesh.shape, coordinate):
            if isinstance(placement, dtensor.Shard):
                own = own.narrow(placement.dim, *shard_range(own.size(placement.dim), ranks, rank))
            else:
                is_first &= rank == 0
        if is_first and own.numel():
            own.copy_(private.local(value))
        if full.numel():
            dist.all_reduce(full.view(-1).view(torch.uint8), group=self.topology.group)
        return full


def positions(mesh: DeviceMesh) -> Tensor:
    """Returns the mesh with its ranks numbered from 0, since a later job's may be other ones."""
    return mesh.mesh.flatten().argsort().argsort().view(mesh.shape)
