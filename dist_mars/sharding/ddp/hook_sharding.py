"""The sharding of ShardedMars after register_ddp. It owns the reducer and the overlapped gather."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dist_mars.algorithm.clip import GG, USED
from dist_mars.comm.groups import Subgroups
from dist_mars.comm.nodes import remote_ranks
from dist_mars.comm.quantized import warn_of_uncompressed
from dist_mars.compat import ddp as ddp_compat
from dist_mars.compat import private
from dist_mars.engine.plan import Entries, StepPlan
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Scaling, Step
from dist_mars.engine.summary import traffic_text
from dist_mars.mesh import ddp_modules
from dist_mars.mesh.replica_sync import ReplicaSync
from dist_mars.optimizer_state import OptimizerState
from dist_mars.primitives.streams import SideStream
from dist_mars.sharding.ddp.all_gather import OverlappedGather
from dist_mars.sharding.ddp.bucket import Bucket
from dist_mars.sharding.ddp.collectives import CollectiveFactory
from dist_mars.sharding.ddp.grads import Grads
from dist_mars.sharding.ddp.options import HookOptions
from dist_mars.sharding.ddp.reducer import Reducer
from dist_mars.sharding.ddp.shard import ParamShard
from dist_mars.sharding.ddp.sharding import DdpSharding, grad_shards_of
from dist_mars.sharding.ddp.stepping_reducer import SteppingReducer
from dist_mars.sharding.ddp.topology import Topology, default_shard_size
from dist_mars.sharding.ddp.training_state import Iteration


class HookSharding(DdpSharding):
    """A DdpSharding that gets its gradients from the hook. Make it and close it on every rank."""

    def __init__(
        self, group: dist.ProcessGroup, ddp: DistributedDataParallel, options: HookOptions,
        nodes: Sequence[Hashable], owner: OptimizerState,
    ) -> None:  # fmt: skip
        super().__init__(group)
        params = ddp_compat.parameters(ddp)
        self.options, self.hooked = options, {id(param): i for i, param in enumerate(params)}
        self._ddp, self._bucket_bytes = weakref.ref(ddp), ddp_compat.bucket_bytes(ddp)
        stream, device = SideStream(params), params[0].device
        size = options.shard_size or 0
        self.traffic.remote = remote_ranks(group, nodes)
        if options.compress:
            warn_of_uncompressed(params)
            is_fp32 = all(param.dtype == torch.float32 for param in params if param.dim() > 1)
            is_elementwise = owner.settings_without_lr().elementwise
            size = size or default_shard_size(nodes, is_elementwise and is_fp32)
        self._subgroups = Subgroups(group, device)
        self.topology = t = Topology(group, nodes, size, self._subgroups)
        self._collectives = CollectiveFactory(t, self.traffic, options, self._subgroups)
        if options.compress or t.replica_group:
            self.replica_syncs = [ReplicaSync(params, device, group, t.replica_group)]
        self.overlap: OverlappedGather | None = None
        if options.overlap_gather:
            gather_group = self._collectives.for_params.group
            self.overlap = OverlappedGather(ddp.module, group, gather_group, stream, device)
            if not (stream or all(param.is_cpu for param in params)):
                self.overlap.turn_off("the weights are neither all on the CPU nor all on one GPU")
        grads = Grads(params, Iteration(group), options.reduce_dtype)
        unused = ddp.find_unused_parameters or ddp.static_graph
        self.reducer = (
            SteppingReducer(owner, grads, stream, options.shard_grads, finds_unused=unused)
            if options.step_in_backward
            else Reducer(owner, grads, stream, options.shard_grads)
        )

    def close(self) -> None:
        """Leaves plain gradients, and undoes all that the constructor did to the process."""
        self.reducer.close()
        if self.overlap:
            self.overlap.close()
        self._subgroups.close()

    def positions_to_step(self, params: Sequence[Tensor], entries: Entries) -> list[int]:
        return [i for i, param in enumerate(params) if id(param) in self.hooked]

    def bind(self, shards: Sequence[Any], entries: Entries) -> Sequence[ParamShard]:
        if ddp := self._ddp():
            ddp_modules.check_strides(ddp)
        return super().bind(shards, entries)

    def _bucket_plan(self, params: Sequence[Tensor]) -> tuple[Sequence[int], int | None]:
        # In the model's order, since the optimizer's groups cut across the layers.
        order = sorted(range(len(params)), key=lambda i: self.hooked[id(params[i])])
        return order, self._bucket_bytes

    def unbind(self) -> None:
        self.wait_for_params()
        super().unbind()

    def make_step(
        self, plan: StepPlan, settings: Settings, scaling: Scaling, error: str | None
    ) -> Step:
        """Returns the step, which reuses backward's sums unless a rank has changed their inputs."""
        sums, applied, misuse = self.reducer.end_iteration(plan, settings)
        has_written = sums is None
        any_rank = self.step_check([self.group], plan, settings, error or misuse, has_written)
        self._same_tensors.compare_weights(plan.params, self.group, bool(any_rank.has_loaded))
        if applied:
            grads = self.reducer.grad_shards()
            return Step(plan.kernels, grads, settings, plan.comm, scaling, None, sums, applied)
        if sums is not None and not sums.is_cpu:
            # GPU ranks learn a step late that one of them has written to `.grad`. That rank
            # all-reduces new sums, so the others join in with zeros, or it would hang.
            plan.comm.start_all_reduce(torch.zeros_like(sums), GG, USED)()
        self.copy_from_model()
        sums = None if any_rank.has_written else sums
        return self._step_on(grad_shards_of(plan), plan, settings, scaling, sums)

    def all_gather_params(self, uncompressed: bool = False) -> None:
        if uncompressed or not self.overlap:
            return super().all_gather_params(uncompressed)

        # Forward needs the weights in the opposite order to that in which backward gave gradients.
        def last_arrival(bucket: Bucket) -> int:
            return max(self.reducer.arrival_order.get(id(param), 0) for param in bucket.params)

        with private.named_range("dist_mars.gather"):
            self.overlap.start(sorted(self.buckets, key=last_arrival, reverse=True))

    def wait_for_params(self) -> None:
        if self.overlap:
            self.overlap.wait()

    def before(self, method: str) -> None:
        if method != "zero_grad":  # which runs while the weights are meant to travel
            self.wait_for_params()
        self.reducer.before(method)

    def summary(self, shards: Sequence[Any]) -> dict[str, str]:
        self.wait_for_params()  # so that all of the last gather is counted
        overlap = compression = "off"
        if self.overlap:
            overlap = f"off: {self.overlap.why_off}" if self.overlap.why_off else "on"
            if self.overlap.saw_alias:
                overlap = "off while you keep an alias of a weight, such as a state_dict()"
        if self.options.compress:
            quantized = sum(s.param.numel() for s in shards if self._collectives.is_compressed(s))
            share = quantized / max(1, sum(shard.param.numel() for shard in shards))
            nodes = len(set(self.topology.nodes))
            compression = f"on for {share:.1%} of the weights, over {nodes} node(s)"
            if not quantized:
                compression = "off: it takes several ranks, and matrices of 32 bits or fewer"
        return {
            "sharding": self._sharding_text(),
            "hook": "on" + ", stepping in backward" * self.options.step_in_backward,
            "overlap": overlap,
            "compression": compression,
            "sends": traffic_text(self.traffic.last),
        }
