"""This rank's shard of a parameter that every rank holds in full."""

from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

from dist_mars.comm.layout import ShardSpec
from dist_mars.mesh.shard import DTensorShard


class ParamShard(DTensorShard):
    """Its `weight` is a view of the parameter, unless another tensor is given to step."""

    def __init__(
        self, param: Tensor, mesh: DeviceMesh, spec: ShardSpec, weight: Tensor | None = None
    ) -> None:
        self.spec = spec
        placement = dtensor.Replicate() if spec.dim is None else dtensor.Shard(spec.dim)
        weight = spec.shard(param.detach()) if weight is None else weight
        super().__init__(param, weight, mesh, [placement])

    def local_shard(self, full: Tensor) -> Tensor:
        if isinstance(full, dtensor.DTensor):
            return super().local_shard(full)
        return self.spec.shard(full)
