"""The sharding of Mars after register_fsdp: gradients cross between HSDP's replicas in 8 bits."""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dist_mars.comm.all_reduce import Matrix, QuantizedAllReduce, ReplicaGroups, exact_all_reduce
from dist_mars.comm.collective import Pending
from dist_mars.comm.communicator import Communicator
from dist_mars.comm.groups import Subgroups
from dist_mars.comm.nodes import find_nodes, remote_ranks
from dist_mars.comm.quantized import can_quantize, is_compressed, warn_of_uncompressed
from dist_mars.comm.quantizer import Seed
from dist_mars.compat import fsdp
from dist_mars.engine.plan import Entries
from dist_mars.engine.shard import Shard
from dist_mars.mesh.replica_sync import ReplicaSync
from dist_mars.mesh.sharding import Sharding

NO_REPLICAS = """register_fsdp compresses between replicas, and this mesh has none. To make some:
    mesh = init_device_mesh("cuda", (nodes, gpus_per_node), mesh_dim_names=("replicate", "shard"))
    fully_shard(module, mesh=mesh)  # for each block, and then for the model"""


def check_for_fsdp(model: nn.Module, params: Sequence[Tensor], compress: bool) -> None:
    """Raises for what register_fsdp cannot take."""
    if compress not in (True, False):
        raise ValueError(f"Invalid compress value: {compress!r} (must be True or False)")
    groups = fsdp.param_groups(model)
    if {id(p) for group in groups for p in group.params}.isdisjoint(map(id, params)):
        raise ValueError(
            "register_fsdp needs a model on which fully_shard was called before this optimizer was "
            "built. Under DDP, use ShardedMars and register_ddp."
        )
    if not any(group.replicas and group.replicas.size() > 1 for group in groups):
        raise ValueError(NO_REPLICAS)


class FsdpSharding(Sharding):
    """Runs the all-reduce of `model`'s replicas. Make it and close it on every rank."""

    def __init__(self, model: nn.Module, compress: bool, owner: Any) -> None:
        super().__init__()
        # The model holds us, and must not keep the OptimizerState alive, whose step counts we read.
        self._compress, self._owner = compress, weakref.ref(owner)
        self._groups = [g for g in fsdp.param_groups(model) if g.replicas and g.replicas.size() > 1]
        self._all_reduces: dict[tuple, _AllReduce] = {}
        self._calls: Counter[fsdp.ParamGroup] = Counter()  # since the last step
        self._subgroups: list[Subgroups] = []
        for replicas in dict.fromkeys(group.replicas for group in self._groups):
            self._take_over([group for group in self._groups if group.replicas is replicas])

    def _take_over(self, groups: list[fsdp.ParamGroup]) -> None:
        replicas, device = groups[0].replicas, groups[0].device
        params = [param for group in groups for param in group.params if param.requires_grad]
        nodes = find_nodes(replicas, [torch.empty(0, device=device)])
        self.traffic.remote |= remote_ranks(replicas, nodes)
        self.replica_syncs += [ReplicaSync(params, device, replicas, replicas)] if params else []
        if self._compress:
            warn_of_uncompressed(params)
            self._subgroups.append(subgroups := Subgroups(replicas, device))
            comm = Communicator(replicas, "gradients", self.traffic)
            between = ReplicaGroups(comm, subgroups, range(replicas.size()), nodes)
        for group in groups:
            function = self._compress and functools.partial(self._all_reduce, group, between)
            group.set_all_reduce(function or None)

    def close(self) -> None:
        for group in self._groups:
            group.set_all_reduce(None)
        for subgroups in self._subgroups:
            subgroups.close()

    @torch.no_grad()
    def _all_reduce(
        self, group: fsdp.ParamGroup, between: ReplicaGroups, buffer: Tensor,
        gradients: list[fsdp.Gradient], average: bool,
    ) -> None:  # fmt: skip
        self.traffic.start_iteration()
        if (
            key := (group, buffer.dtype, *(id(g.param) for g in gradients))
        ) not in self._all_reduces:
            if len(self._all_reduces) > 4 * len(self._groups):  # the unused parameters may vary
                del self._all_reduces[next(iter(self._all_reduces))]
            self._all_reduces[key] = _AllReduce(
                gradients, self._groups.index(group), buffer, between
            )
        # The noise follows from a step count, so that a resume is bit-equal. Each further
        # backward before a step gets other noise.
        state = getattr(self._owner(), "entries", {})
        entries = itertools.chain((state.get(g.param) for g in gradients), state.values())
        step = next((entry["step"] for entry in entries if entry), None)
        counter = self._all_reduces[key].counter.fill_(4099 * (self._calls[group] % 2048))
        if step is not None:
            counter += step
        self._calls[group] += 1
        self._all_reduces[key](buffer, 1 / group.replicas.size() if average else 1.0)

    def after_step(self, entries: Entries) -> None:
        self._calls.clear()
        super().after_step(entries)

    def before(self, method: str) -> None:
        if method == "load_state_dict":
            self._calls.clear()

    def summary(self, shards: Sequence[Shard]) -> dict[str, str]:
        ours = {id(param) for group in self._groups for param in group.params}
        params = [shard.param for shard in shards]
        quantized = sum(p.numel() for p in params if id(p) in ours and is_compressed(p))
        share, replicas = (
            quantized / max(sum(map(Tensor.numel, params)), 1),
            self._groups[0].replicas,
        )
        text = f"on for {share:.1%} of the weights, between {replicas.size()} replicas"
        return {"compression": text if self._compress else "off"} | super().summary(shards)


class _AllReduce:
    """Reduces one of FSDP2's flat buffers: its matrices in 8 bits, and the rest exactly."""

    def __init__(
        self, gradients: list[fsdp.Gradient], number: int, like: Tensor,
        between: ReplicaGroups,
    ) -> None:  # fmt: skip
        self.counter, self._comm = like.new_zeros((), dtype=torch.float32), between.everyone
        matrices, self._exact = [], []
        starts = itertools.accumulate([0, *(gradient.padded_numel for gradient in gradients)])
        for (param, shape, _), start in zip(gradients, starts):
            if is_compressed(param) and can_quantize(like) and shape.numel():
                # Not by the global rank: tensor parallelism's copies of a weight must stay equal.
                seed = Seed(
                    hash((self._comm.group.rank(), number, start)) & 0xFFFFFFFF, self.counter
                )
                matrices.append(Matrix(start, shape, seed))
            elif shape.numel():
                self._exact.append(slice(start, start + shape.numel()))
        self._quantized = QuantizedAllReduce(matrices, like, between) if matrices else None

    def __call__(self, buffer: Tensor, factor: float) -> None:
        if small := [buffer[where] for where in self._exact]:
            flat = torch.cat(small)
            pending = Pending(exact_all_reduce(flat, self._comm, factor))
        if self._quantized:
            Pending(self._quantized(buffer, factor)).wait()
        if small:
            pending.wait()
            torch._foreach_copy_(small, flat.split_with_sizes(list(map(len, small))))
