"""Parameters that travel in one collective, and this rank's buffers for them."""

from collections.abc import Mapping
from functools import cached_property

from torch import Tensor

from dist_mars.comm.layout import ALIGNMENT, BufferLayout, Copies
from dist_mars.engine.plan import State
from dist_mars.sharding.ddp.collectives import CollectiveFactory
from dist_mars.sharding.ddp.shard import ParamShard


class Bucket:
    """Holds the buffers and collectives of `shards`, which are keyed by their index in the plan."""

    def __init__(
        self, shards: Mapping[int, ParamShard], state: State, factory: CollectiveFactory
    ) -> None:
        # Sizes that would leave the next shard unaligned go last.
        self.indices = sorted(shards, key=lambda i: shards[i].spec.padded_numel % ALIGNMENT > 0)
        self.shards = [shards[i] for i in self.indices]
        self.params = [shard.param for shard in self.shards]
        # Unlike detach(), `.data` has its own version, so a late write spoils no saved weight.
        self.param_data = [param.data for param in self.params]
        self.layout = layout = BufferLayout([shard.spec for shard in self.shards])
        counters = {i: state[p]["step"].detach() for i, p in zip(self.indices, self.params)}
        self.reduce_scatter, self.all_reduce, self.gather_params, self.gather_exact, in_place = (
            factory.make(self.shards[0], layout, counters)
        )
        # The step updates this copy of the shards, and the all-gather writes the model.
        self.weights, self._from_model = layout.zeros(0 if in_place else layout.numel), Copies()
        for i, weight in enumerate(() if in_place else layout.split(self.weights)):
            shard = self.shards[i]
            self._from_model.add(weight, shard.weight, shard.spec)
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
