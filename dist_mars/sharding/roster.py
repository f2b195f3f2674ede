"""A roster whose tensors are cut into a shard for each rank, and travel in buckets."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dist_mars.compat import private
from dist_mars.engine.plan import Cache, State
from dist_mars.engine.settings import Settings
from dist_mars.engine.summary import mebibytes
from dist_mars.mesh.shard import DTensorShard
from dist_mars.mesh.traffic import all_reduce_bytes
from dist_mars.primitives.streams import SideStream
from dist_mars.roster import Roster
from dist_mars.sharding import gather, in_flight, layout
from dist_mars.sharding.mean_grad.tensor import MeanGrad
from dist_mars.sharding.shard import RowShard
from dist_mars.sharding.transports.base import Route
from dist_mars.sharding.transports.choose import Router
from dist_mars.sharding.transports.coded import warn_of_uncoded
from dist_mars.sharding.transports.nodes import Relays, find_nodes


@dataclass(frozen=True)
class Mode:
    """The arguments of register_ddp."""

    step_in_backward: bool = False
    reduce_dtype: torch.dtype | None = None
    shard_grads: bool = True
    overlap_gather: bool = False
    compress: bool = False


class ShardedRoster(Roster):
    def __init__(
        self,
        groups: list[dict[str, Any]],
        state: State,
        part_of_model: bool,
        process_group: dist.ProcessGroup,
    ) -> None:
        super().__init__(groups, state, part_of_model)
        self.process_group = process_group
        # An asynchronous save may still be reading a state dict during the next backward.
        self.state_is_lent = False
        self._meshes: dict[str, DeviceMesh] = {}
        self._overlap: gather.Overlap | None = None
        self.plan_for([], Mode(), None)

    def plan_for(
        self,
        hooked: Sequence[Tensor],
        mode: Mode,
        bucket_bytes: int | None,
        model: nn.Module | None = None,
    ) -> None:
        """`hooked` are the parameters whose gradients DDP's hook brings, in the module's order."""
        self.drop_cache()
        self.mode, self.side, self._bucket_bytes = mode, SideStream(hooked), bucket_bytes
        self.hooked = {id(param): i for i, param in enumerate(hooked)}
        # By id, when each gradient came in the last whole backward: the same on all ranks.
        self.arrivals: dict[int, int] = {}
        group = self.process_group
        self._relays = Relays(find_nodes(group, hooked), group.rank()) if mode.compress else None
        if mode.compress:
            warn_of_uncoded(hooked)
        # Whether step() really returns before the weights have come. Ranks may differ in it.
        self.overlapping, self._overlap = mode.overlap_gather, None
        self._why_not_overlapping = ""
        if not self.overlapping:
            return
        if not (self.side or all(param.is_cpu for param in hooked)):
            self._stop_overlapping("the weights are neither all on the CPU nor all on one GPU")
            return
        self._overlap = gather.Overlap(model, self.process_group, hooked[0].device, self.side)
        if not in_flight.watch_process():
            self._stop_overlapping("this release of torch gives no way to make compiled code wait")

    def _stop_overlapping(self, reason: str) -> None:
        self.overlapping, self._why_not_overlapping = False, f": {reason}"
        warnings.warn(f"overlap_gather is off, and step() waits: {reason}", stacklevel=2)

    def process_groups(self) -> list[dist.ProcessGroup]:
        return [self.process_group]

    def check(self, params: Sequence[Tensor]) -> None:
        if any(isinstance(param, DTensor) for param in params):
            raise ValueError("DTensor parameters are sharded already; give them to Mars")
        if self.groups[0]["differentiable"]:
            raise ValueError("differentiable=True cannot cross ranks; use Mars")
        super().check(params)

    def members(self, params: Sequence[Tensor]) -> list[int]:
        if self.hooked:
            return [i for i, p in enumerate(params) if id(p) in self.hooked]
        return [i for i, p in enumerate(params) if p.requires_grad or p.grad is not None]

    def shard_of(self, param: Tensor, coded: bool) -> RowShard:
        kind = param.device.type
        if kind not in self._meshes:
            self._meshes[kind] = DeviceMesh.from_group(self.process_group, kind)
        return RowShard(param, self._meshes[kind], coded)

    def part_of(self, grad: Tensor, shard: DTensorShard) -> Tensor:
        if type(grad) is MeanGrad:
            theirs = grad.held.shard
            if theirs and theirs.placements == shard.placements:
                return grad.held.part
            grad = grad.full_tensor() if theirs else grad.held.part  # a new state_dtype cuts anew
        return super().part_of(grad, shard)

    def lay_out(self, params: Sequence[Tensor], coded: Sequence[bool]) -> Sequence[RowShard]:
        shards, group = list(map(self.shard_of, params, coded)), self.process_group
        if not shards:
            return shards
        # In the model's order, where we know it: the optimizer's groups cut across the layers.
        order = sorted(range(len(params)), key=lambda i: self.hooked.get(id(params[i]), i))
        router = self._router()
        sizes, kinds = [params[i].nbytes for i in order], [router.kind_of(shards[i]) for i in order]
        limit = layout.bucket_bytes(sum(sizes), group.size(), params[0].is_cpu)
        for members in layout.buckets(sizes, kinds, self._bucket_bytes or limit):
            rows = [order[i] for i in members]
            self.routes.append(router.route_for([shards[row] for row in rows], rows))
        return shards

    def _router(self) -> Router:
        group, mode = self.process_group, self.mode
        gathers = self._overlap.group if self._overlap else group
        return Router(group, gathers, mode.reduce_dtype, mode.step_in_backward, self._relays)

    def traffic(self, shards: Sequence[Any], matrices: float) -> dict[str, str]:
        mode, router, ranks = self.mode, self._router(), self.process_group.size()
        sent = list(map(router.bytes_for, shards))
        gradients = sum(s.reduce + s.exact_gather * (not mode.shard_grads) for s in sent)
        weights = sum(s.gather for s in sent)
        hook = "on" + ", stepping in backward" * mode.step_in_backward
        if not self.hooked:
            hook = "off, so DDP averages the gradients"
            gradients = all_reduce_bytes(sum(shard.param.nbytes for shard in shards), ranks)
        if self.groups[0]["exact"]:  # the previous weights travel too, and their gradients
            gradients, weights = 2 * gradients, weights + sum(s.exact_gather for s in sent)
        compression = "off"
        if self._relays:
            coded = sum(shard.param.numel() for shard in shards if router.is_quantized(shard))
            share = coded / max(1, sum(shard.param.numel() for shard in shards))
            compression = f"on for {share:.1%} of the weights, over {self._relays.nodes} node(s)"
            if not coded:
                compression = "off: it takes several ranks, and matrices of 32 bits or fewer"
        parts = {"gradients": gradients, "weights": weights, "matrices": matrices}
        each = ", ".join(f"{name} {mebibytes(size)}" for name, size in parts.items() if size)
        total = f"{mebibytes(sum(parts.values()))} an iteration from each of {ranks} ranks: {each}"
        return {
            "hook": hook,
            "overlap": "on" if self.overlapping else f"off{self._why_not_overlapping}",
            "compression": compression,
            "sends": total if each else "nothing",
        }

    def prepare(self) -> tuple[Cache, Settings]:
        cache, settings = super().prepare()
        for bucket in (route.bucket for route in self.routes if not route.bucket.steps):
            bucket.steps = [cache.tensors[row].state["step"] for row in bucket.rows]
        return cache, settings

    def drop_cache(self) -> None:
        self.wait_for_weights()
        self.cache = None
        self.routes: list[Route] = []

    def fetch_weights(self) -> None:
        self.wait_for_weights()
        for route in self.routes:
            route.bucket.fetch_weights()

    def publish_weights(self, exactly: bool = False) -> None:
        self.wait_for_weights()
        if exactly:
            gather.gather_now([route._replace(gather=route.exact_gather) for route in self.routes])
            return
        with private.named_range("dist_mars.gather"):
            if self._overlap is None:
                gather.gather_now(self.routes)
                return
            self._overlap.start(sorted(self.routes, key=self._need))
        if self.overlapping and self._overlap.flights.wanted_at_once:
            self._stop_overlapping(
                "the model is compiled whole, or its forward was replaced, so it needs every "
                "weight before it starts. Compile its blocks instead, or use functools.wraps."
            )
        if not self.overlapping:  # maybe on this rank alone, so the weights travel the same way
            self.wait_for_weights()

    def _need(self, route: Route) -> int:
        """Forward needs the weights in the opposite order to that in which backward gave theirs."""
        return -max(self.arrivals.get(id(param), 0) for param in route.bucket.params)

    def wait_for_weights(self) -> None:
        if self._overlap:
            self._overlap.flights.finish()
