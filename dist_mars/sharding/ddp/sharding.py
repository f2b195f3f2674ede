"""The sharding of ShardedMars. It owns the buckets, and all-gathers the parameters."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.comm.layout import ShardSpec
from dist_mars.compat import private
from dist_mars.engine.plan import Entries, StepPlan
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Scaling, Step
from dist_mars.engine.summary import traffic_text
from dist_mars.mesh.sharding import Sharding, local_grad
from dist_mars.sharding.ddp import partition
from dist_mars.sharding.ddp.all_gather import gather_now
from dist_mars.sharding.ddp.bucket import Bucket
from dist_mars.sharding.ddp.collectives import CollectiveFactory
from dist_mars.sharding.ddp.mean_grad.tensor import MeanGrad
from dist_mars.sharding.ddp.options import HookOptions
from dist_mars.sharding.ddp.same_tensors import SameTensorsCheck
from dist_mars.sharding.ddp.shard import ParamShard, positions
from dist_mars.sharding.ddp.topology import Topology


class DdpSharding(Sharding):
    """Shards the step over `group`, but for small tensors that split badly. DDP averages."""

    def __init__(self, group: dist.ProcessGroup, earlier: dict[str, str] | None = None) -> None:
        super().__init__()
        self._earlier = earlier or {}  # the summary of a hook that has been taken off
        self.group, self.buckets = group, list[Bucket]()
        self.topology, self._same_tensors = Topology(group), SameTensorsCheck()
        self._collectives = CollectiveFactory(self.topology, self.traffic, HookOptions())

    def process_groups(self, params: Sequence[Tensor]) -> list[dist.ProcessGroup]:
        return [self.group]

    def check(self, params: Sequence[Tensor], differentiable: bool) -> None:
        if any(isinstance(param, DTensor) for param in params):
            raise ValueError("DTensor parameters are sharded already; give them to Mars")
        if differentiable:
            raise ValueError("differentiable=True cannot cross ranks; use Mars")

    def positions_to_step(self, params: Sequence[Tensor], entries: Entries) -> list[int]:
        return [i for i, p in enumerate(params) if p.requires_grad or p.grad is not None]

    def shard_of(self, param: Tensor, quantized: bool) -> ParamShard:
        ranks, rank = len(self.topology.row), self.topology.shard_group.rank()
        dim = partition.shard_dim(param.shape, ranks, quantized)
        return ParamShard(param, self.topology, ShardSpec(param.detach(), dim, ranks, rank))

    def may_reshard(self, stored: DTensor, converts: bool) -> bool:
        is_our_mesh = positions(stored.device_mesh).equal(positions(self.topology.mesh("cpu")))
        return converts or not is_our_mesh  # 8-bit state may be sharded on another dimension

    def bind(self, shards: Sequence[Any], entries: Entries) -> Sequence[ParamShard]:
        if not shards:
            return shards
        order, limit = self._bucket_plan([shard.param for shard in shards])
        sizes = [shards[i].param.nbytes for i in order]
        kinds = [self._collectives.kind_of(shards[i]) for i in order]
        limit = limit or partition.bucket_bytes(
            sum(sizes), self.group.size(), shards[0].param.is_cpu
        )
        self.buckets = [
            Bucket({order[k]: shards[order[k]] for k in members}, entries, self._collectives)
            for members in partition.buckets(sizes, kinds, limit)
        ]
        bound = {i: shard for b in self.buckets for i, shard in zip(b.indices, b.shards)}
        return [bound[i] for i in range(len(shards))]

    def _bucket_plan(self, params: Sequence[Tensor]) -> tuple[Sequence[int], int | None]:
        """Returns the order in which parameters fill the buckets, and any size that was chosen."""
        return range(len(params)), None

    def unbind(self) -> None:
        self.buckets = []

    def make_step(
        self, plan: StepPlan, settings: Settings, scaling: Scaling, error: str | None
    ) -> Step:
        self.step_check([self.group], plan, settings, error)
        self._same_tensors(plan.params, self.group)
        self.copy_from_model()
        return self._step_on(grad_shards_of(plan), plan, settings, scaling)

    def copy_from_model(self) -> None:
        for bucket in self.buckets:
            bucket.copy_from_model()

    def all_gather_params(self, uncompressed: bool = False) -> None:
        with private.named_range("dist_mars.gather"):
            gather_now(self.buckets, uncompressed)

    def summary(self, shards: Sequence[Any]) -> dict[str, str]:
        lines = {
            "sharding": self._sharding_text(),
            "hook": "off, so DDP averages the gradients",
            "overlap": "off",
            "compression": "off",
            "sends": f"{traffic_text(self.traffic.last)}; DDP's all-reduce is not counted",
        }
        for label, text in self._earlier.items():
            lines[label] += f"; until unregister_ddp(): {text}" * (text != lines[label])
        return lines

    def _sharding_text(self) -> str:
        replicas, ranks = len(self.topology.grid), len(self.topology.row)
        return f"{replicas} replica(s) of the state, with shard_size={ranks}"


def grad_shards_of(plan: StepPlan) -> list[Tensor | None]:
    """Returns this rank's shard of each `.grad`, be that a MeanGrad or a full tensor."""
    grads: list[Tensor | None] = []
    for shard in plan.shards:
        grad: Any = shard.param.grad
        if type(grad) is MeanGrad:
            theirs = grad.local.shard
            if theirs and theirs.placements == shard.placements:  # type: ignore[attr-defined]
                grads.append(grad.local.tensor)
                continue
            grad = grad.full_tensor() if theirs else grad.local.tensor  # state_dtype has changed
        grads.append(local_grad(grad, shard))
    return grads
