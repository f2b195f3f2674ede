"""How an optimizer's state is spread over the ranks, when it follows the parameters."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.comm.communicator import Traffic
from dist_mars.engine.comm import LOCAL
from dist_mars.engine.plan import Entries, StepPlan
from dist_mars.engine.settings import Settings
from dist_mars.engine.shard import Shard
from dist_mars.engine.step import Scaling, Step
from dist_mars.engine.summary import traffic_text
from dist_mars.kernels.dispatch import SPARSE
from dist_mars.mesh.replica_sync import ReplicaSync
from dist_mars.mesh.shard import DTensorShard
from dist_mars.mesh.step_check import StepCheck
from dist_mars.primitives.upload import upload


class Sharding:
    """Steps the parameters where they are: as plain tensors, or as DTensor has sharded them.

    An OptimizerState is given one. ShardedMars gives it a DdpSharding, which overrides the rest.
    """

    def __init__(self) -> None:
        self.traffic, self.step_check = Traffic(), StepCheck()
        self.replica_syncs: list[ReplicaSync] = []

    def process_groups(self, params: Sequence[Tensor]) -> list[dist.ProcessGroup]:
        """Returns the groups that the state is spread over."""
        meshes = {id(p.device_mesh): p.device_mesh for p in params if isinstance(p, DTensor)}
        return list({group: None for mesh in meshes.values() for group in mesh.get_all_groups()})

    def check(self, params: Sequence[Tensor], differentiable: bool) -> None:
        """Raises ValueError for parameters that cannot be stepped this way."""
        if differentiable and any(isinstance(param, DTensor) for param in params):
            raise ValueError("differentiable=True needs plain parameters, not DTensors")

    def positions_to_step(self, params: Sequence[Tensor], entries: Entries) -> list[int]:
        """Returns which parameters a step's plan covers: the same on all ranks that share them."""
        # A plain one stays once it has state, so that the plan outlasts a None gradient.
        return [
            i
            for i, p in enumerate(params)
            if p.grad is not None or (p.requires_grad if isinstance(p, DTensor) else entries.get(p))
        ]

    def shard_of(self, param: Tensor, quantized: bool) -> Shard:
        """Returns this rank's shard. `quantized` asks not to split a block of 8-bit state."""
        return DTensorShard.of(param) if isinstance(param, DTensor) else Shard(param, param)

    def may_reshard(self, stored: DTensor, converts: bool) -> bool:
        """Returns whether loading may move shards between the ranks, given any stored shard.

        `converts` says that some state changes to or from 8 bits. Every rank's file gives the same
        answer, so a rank that was given another's still joins them.
        """
        return False

    def before(self, method: str) -> None:
        """Prepares for the optimizer's `method`, or raises if that must not run at this point."""

    def make_step(
        self, plan: StepPlan, settings: Settings, scaling: Scaling, error: str | None
    ) -> Step:
        """Returns the step on this rank's shards of `.grad`, or raises `error`."""
        grads = [param.grad for param in plan.params]
        if plan.comm is not LOCAL:
            self.step_check(self.process_groups(plan.params), plan, settings, error)
            grads = list(map(local_grad, grads, plan.shards))
        elif error:
            raise RuntimeError(error)
        return self._step_on(grads, plan, settings, scaling)

    def _step_on(
        self, grads: Sequence[Tensor | None], plan: StepPlan, settings: Settings, scaling: Scaling,
        sums: Tensor | None = None,
    ) -> Step:  # fmt: skip
        # GPU ranks learn a step late if they differ in which gradients are None. So as not to hang
        # before that, they all send the same matrices.
        used = None
        if self.step_check.is_late and not settings.elementwise and any(g is None for g in grads):
            used = upload([grad is not None for grad in grads], torch.float64, plan.kernels.device)
            pairs = zip(grads, plan.shards)
            grads = [torch.zeros_like(shard.weight) if g is None else g for g, shard in pairs]
        return Step(plan.kernels, grads, settings, plan.comm, scaling, used, sums)

    def after_step(self, entries: Entries) -> None:
        self.all_gather_params()
        self.traffic.end_iteration()
        for sync in self.replica_syncs:
            sync.after_step(entries, self.wait_for_params)

    def summary(self, shards: Sequence[Shard]) -> dict[str, str]:
        return {"sends": f"{traffic_text(self.traffic.last)}; the model's wrapper is not counted"}

    # The rest is for a sharding that keeps the model's weights apart from those that it steps.

    def bind(self, shards: Sequence[Shard], entries: Entries) -> Sequence[Shard]:
        """Prepares to step these shards, and returns them with the weights to update."""
        return shards

    def unbind(self) -> None:
        """Drops what `bind` made."""

    def copy_from_model(self) -> None:
        """Brings the shards' weights up to date with the model's."""

    def all_gather_params(self, uncompressed: bool = False) -> None:
        """Gives the model every rank's shards."""

    def wait_for_params(self) -> None:
        """Waits for an all-gather that is still under way."""


def local_grad(grad: Tensor | None, shard: Shard) -> Tensor | None:
    if grad is None or not isinstance(shard, DTensorShard):
        return grad
    if grad.layout is not torch.strided:
        raise RuntimeError(SPARSE)
    return shard.local_grad(grad)
