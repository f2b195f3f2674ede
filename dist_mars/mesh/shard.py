"""This rank's shard of a tensor on a DeviceMesh. Its state is held as DTensors."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor

from dist_mars.comm.layout import shard_range
from dist_mars.compat import private
from dist_mars.engine.shard import NOT_A_SHARD, Shard
from dist_mars.mesh import save_guard
from dist_mars.primitives.blocks import splits_a_block


def on_device_type(tensor: Tensor, device_type: str) -> Tensor:
    """Moves an offloaded tensor back for a collective. Plain to("cuda") could change its GPU."""
    return tensor if tensor.device.type == device_type else tensor.to(device_type)


def full_tensor(sharded: Any) -> Tensor:
    """All-gathers a DTensor."""
    mesh, (*others, last) = sharded.device_mesh, sharded.placements
    group, only_last = mesh.get_group(mesh.ndim - 1), all(p.is_replicate() for p in others)
    if sharded.is_cuda and only_last and "cuda:gloo" in dist.get_backend_config(group):
        # gloo crashes in the all-gather that DTensor uses, if that is given GPU memory.
        mesh, local = DeviceMesh.from_group(group, "cpu"), private.local(sharded).cpu()
        sharded = private.dtensor_around(local, mesh, [last], sharded)
    moved: Any = on_device_type(sharded, mesh.device_type)
    return moved.full_tensor()


class DTensorShard(Shard):
    is_distributed = True

    def __init__(
        self, param: Tensor, weight: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]
    ) -> None:
        super().__init__(param, weight)
        self.mesh = save_guard.watched(mesh)
        self.placements = tuple(placements)

    @classmethod
    def of(cls, param: DTensor) -> "DTensorShard":
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError(f"MARS cannot step a parameter with placements {param.placements}")
        return cls(param, param.to_local().detach(), param.device_mesh, param.placements)

    def splits(self) -> dict[int, int]:
        """Maps each dimension of the mesh that shards the tensor to the tensor's dimension."""
        return {
            mesh_dim: placement.dim  # type: ignore[attr-defined]
            for mesh_dim, placement in enumerate(self.placements)
            if not placement.is_replicate()
        }

    def groups_for_sums(self) -> list[tuple[dist.ProcessGroup, bool]]:
        """Lists the groups to add sums up over, and whether a lower rank has this very shard."""
        groups, splits = self.mesh.get_all_groups(), self.splits()
        return [(group, dim not in splits and group.rank() > 0) for dim, group in enumerate(groups)]

    def offsets(self) -> list[int]:
        # FSDP2's strided shards cut what tensor parallelism has left.
        splits = list(self.splits().items())
        splits.sort(key=lambda split: type(self.placements[split[0]]) is not dtensor.Shard)
        offsets, sizes = [0] * self.param.dim(), list(self.param.shape)
        for mesh_dim, dim in splits:
            ranks, rank = self.mesh.size(mesh_dim), self.mesh.get_local_rank(mesh_dim)
            start, sizes[dim] = shard_range(sizes[dim], ranks, rank)
            offsets[dim] += start
        return offsets

    def layout(self) -> Hashable:
        return super().layout(), self.mesh, self.placements

    def with_shape(self, shape: Sequence[int], sharded_dims: int) -> "DTensorShard":
        splits = self.splits()
        placements = [
            placement if splits.get(mesh_dim, sharded_dims) < sharded_dims else Replicate()
            for mesh_dim, placement in enumerate(self.placements)
        ]
        shared = zip(shape[:sharded_dims], self.weight.shape, self.param.shape)
        sizes = [size * ours // max(theirs, 1) for size, ours, theirs in shared]
        local = self.weight.new_empty([*sizes, *shape[sharded_dims:]])
        return DTensorShard(torch.empty(shape, device="meta"), local, self.mesh, placements)

    def splits_a_block(self) -> bool:
        pieces = [1] * self.param.dim()
        for mesh_dim, dim in self.splits().items():
            pieces[dim] *= self.mesh.size(mesh_dim)
        return any(splits_a_block(list(self.param.shape), *cut) for cut in enumerate(pieces))

    def local_grad(self, grad: Tensor) -> Tensor:
        """Returns this shard of the gradient, which tensor parallelism may have left unsummed."""
        if not isinstance(grad, DTensor):
            return self.local_shard(grad)
        if grad.placements != self.placements:
            grad = grad.redistribute(placements=self.placements)
        local = private.local(grad)
        return local.wait() if hasattr(local, "wait") else local

    def local_shard(self, full: Tensor) -> Tensor:
        if not isinstance(full, DTensor):
            return distribute_tensor(
                full.detach(), self.mesh, self.placements, src_data_rank=None
            ).to_local()
        theirs, ours = full.device_mesh, self.mesh
        if theirs is not ours and theirs.shape != ours.shape:
            raise ValueError(
                f"is a shard for a mesh of {tuple(theirs.shape)} ranks, not {tuple(ours.shape)}, "
                f"so other shards are missing. {NOT_A_SHARD}"
            )
        if full.placements != self.placements:
            raise ValueError(f"is split as {full.placements}, not {self.placements}. {NOT_A_SHARD}")
        if theirs is not ours:
            there, here = theirs.get_coordinate() or (), ours.get_coordinate() or ()
            if any(there[mesh_dim] != here[mesh_dim] for mesh_dim in self.splits()):
                raise ValueError(
                    f"is another rank's shard (of mesh position {list(there)}, not {list(here)}). "
                    + NOT_A_SHARD
                )
        return full.to_local()

    def is_wrapped(self, value: Tensor) -> bool:
        return isinstance(value, DTensor) and value.device_mesh is self.mesh

    def wrap(self, local: Tensor) -> Tensor:
        return private.dtensor_around(local, self.mesh, self.placements, self.param)
