"""Parameters that travel in one collective, and this rank's buffers for them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from dist_mars.comm.layout import ALIGNMENT, BufferLayout, Copies
from dist_mars.engine.plan import Entries
from dist_mars.sharding.ddp.collectives import CollectiveFactory
from dist_mars.sharding.ddp.shard import ParamShard


class Bucket:
    """Holds the buffers and collectives of `shards`, which are keyed by their index in the plan."""

    def __init__(
        self, shards: Mapping[int, ParamShard], entries: Entries, factory: CollectiveFactory
    ) -> None:
        # Sizes that would leave the next shard unaligned go last.
        self.indices = sorted(shards, key=lambda i: shards[i].spec.padded_numel % ALIGNMENT > 0)
        self.shards = [shards[i] for i in self.indices]
        self.params = [shard.param for shard in self.shards]
        self.param_data = list(map(_alias, self.params))
        self.layout = layout = BufferLayout([shard.spec for shard in self.shards])
        counters = {i: entries[p]["step"].detach() for i, p in zip(self.indices, self.params)}
        made = factory.make(self.shards[0], layout, counters)
        self.reduce_scatter, self.all_reduce = made.reduce_scatter, made.all_reduce
        self.gather_params, self.gather_uncompressed = made.gather_params, made.gather_uncompressed
        # The step updates this copy of the shards, and the all-gather writes the model. With
        # `in_place` it is empty, and the step writes the model's own memory.
        self.weights = layout.zeros(0 if made.in_place else layout.numel)
        self._from_model = Copies()
        copies = [] if made.in_place else layout.split(self.weights)
        for i, (shard, data) in enumerate(zip(self.shards, self.param_data)):
            weight = shard.spec.shard(data)
            if copies:
                self._from_model.add(copies[i], weight, shard.spec)
                weight = copies[i]
            self.shards[i] = ParamShard(shard.param, shard.topology, shard.spec, weight)

    @cached_property
    def grad_buffer(self) -> Tensor:
        """This rank's shards of the mean gradient. Only the hook needs it."""
        return self.layout.zeros(self.layout.numel)

    @cached_property
    def grad_shards(self) -> list[Tensor]:
        return self.layout.split(self.grad_buffer)

    def copy_from_model(self) -> None:
        self._from_model.run()


def _alias(param: Tensor) -> Tensor:
    """Returns a tensor on `param`'s memory, with a version and a storage of its own.

    So a late write spoils no weight that autograd has saved, and all our views together count as
    one user of the parameter's storage.
    """
    data = param.data
    if type(data) is not Tensor or data.is_meta:
        return data
    storage: Any = data.untyped_storage()[:]
    return data.new_empty(0).set_(storage, data.storage_offset(), data.shape, data.stride())
