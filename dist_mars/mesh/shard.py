"""This rank's shard of a tensor that is spread over a mesh. Its state is held as DTensors."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor

from dist_mars.compat import private
from dist_mars.engine.shard import NOT_A_SHARD, Shard
from dist_mars.mesh.partition import shard_range
from dist_mars.primitives.blocks import cuts_a_block


def on_device_type(tensor: Tensor, device_type: str) -> Tensor:
    """For collectives, if FSDP2 has offloaded `tensor`. Plain to("cuda") would change its GPU."""
    return tensor if tensor.device.type == device_type else tensor.to(device_type)


def whole(spread: Any) -> Tensor:
    """A DTensor, gathered."""
    mesh, (group, *others) = spread.device_mesh, spread.device_mesh.get_all_groups()
    if spread.is_cuda and not others and "cuda:gloo" in dist.get_backend_config(group):
        # gloo crashes in the all-gather that DTensor uses, if that is given GPU memory.
        mesh, part = DeviceMesh.from_group(group, "cpu"), private.local(spread).cpu()
        spread = private.dtensor_around(part, mesh, spread.placements, spread)
    moved: Any = on_device_type(spread, mesh.device_type)
    return moved.full_tensor()


class DTensorShard(Shard):
    spread = True

    def __init__(
        self, param: Tensor, weight: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]
    ) -> None:
        super().__init__(param, weight)
        self.mesh = mesh
        self.placements = tuple(placements)

    @classmethod
    def of(cls, param: DTensor) -> "DTensorShard":
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError(f"MARS cannot step a parameter with placements {param.placements}")
        return cls(param, param.to_local().detach(), param.device_mesh, param.placements)

    def splits(self) -> dict[int, int]:
        """For each dimension of the mesh that splits the tensor, the dimension that it splits."""
        return {
            mesh_dim: placement.dim  # type: ignore[attr-defined]
            for mesh_dim, placement in enumerate(self.placements)
            if not placement.is_replicate()
        }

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

    def beside(self, shape: Sequence[int], sharded_dims: int) -> "DTensorShard":
        splits = self.splits()
        placements = [
            placement if splits.get(mesh_dim, sharded_dims) < sharded_dims else Replicate()
            for mesh_dim, placement in enumerate(self.placements)
        ]
        shared = zip(shape[:sharded_dims], self.weight.shape, self.param.shape)
        sizes = [size * ours // max(theirs, 1) for size, ours, theirs in shared]
        part = self.weight.new_empty([*sizes, *shape[sharded_dims:]])
        return DTensorShard(torch.empty(shape, device="meta"), part, self.mesh, placements)

    def cuts_blocks(self) -> bool:
        pieces = [1] * self.param.dim()
        for mesh_dim, dim in self.splits().items():
            pieces[dim] *= self.mesh.size(mesh_dim)
        return any(cuts_a_block(list(self.param.shape), *cut) for cut in enumerate(pieces))

    def gradient(self, grad: Tensor) -> Tensor:
        """This shard of the parameter's gradient, which tensor parallelism may leave unsummed."""
        if not isinstance(grad, DTensor):
            return self.part_of(grad)
        if grad.placements != self.placements:
            grad = grad.redistribute(placements=self.placements)
        part = private.local(grad)
        return part.wait() if hasattr(part, "wait") else part

    def part_of(self, whole: Tensor) -> Tensor:
        if not isinstance(whole, DTensor):
            return distribute_tensor(
                whole.detach(), self.mesh, self.placements, src_data_rank=None
            ).to_local()
        theirs, ours = whole.device_mesh, self.mesh
        if theirs is not ours and theirs.shape != ours.shape:
            raise ValueError(
                f"is a shard for a mesh of {tuple(theirs.shape)} ranks, not {tuple(ours.shape)}, "
                f"so other shards are missing. {NOT_A_SHARD}"
            )
        if whole.placements != self.placements:
            raise ValueError(
                f"is split as {whole.placements}, not {self.placements}. {NOT_A_SHARD}"
            )
        if theirs is not ours:
            there, here = theirs.get_coordinate() or (), ours.get_coordinate() or ()
            if any(there[mesh_dim] != here[mesh_dim] for mesh_dim in self.splits()):
                raise ValueError(
                    f"is another rank's shard (of mesh position {list(there)}, not {list(here)}). "
                    + NOT_A_SHARD
                )
        return whole.to_local()

    def holds(self, value: Tensor) -> bool:
        return isinstance(value, DTensor) and value.device_mesh is self.mesh

    def wrap(self, part: Tensor) -> Tensor:
        return private.dtensor_around(part, self.mesh, self.placements, self.param)
