"""Sends each row of a backward pass's gradients to its owner, a bucket at a time.

When a bucket's gradients are all there, its transfer starts and the earlier ones go a hop further.
Buckets that are ready together move together, so a hop always has a stretch of backward to finish
in. The last bucket drains the rest.

All of it runs in the caller's thread: collectives started from the callbacks of futures are
reordered, which gives wrong sums and no error. On a GPU it is queued on a side stream, for which
backward's own stream waits only at the end.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.algorithm.state import as_real
from dist_mars.compat import private
from dist_mars.engine.cache import Cache
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Scaling, Step
from dist_mars.sharding import checks
from dist_mars.sharding.grads import LocalGrads, ShardedGrads
from dist_mars.sharding.roster import ShardedRoster
from dist_mars.sharding.transports.base import Route, Transfer


class MeanGradients:
    """This rank's row of a bucket's mean gradient."""

    def __init__(self, route: Route, shard_grads: bool) -> None:
        self.bucket, self.reduce = route.bucket, route.reduce
        self.missing = 0  # how many of its gradients backward has yet to give
        dtype = self.bucket.weights.dtype  # which `.grad` must have
        dtype = dtype if shard_grads else torch.promote_types(dtype, torch.float32)
        self.row = self.bucket.weights.new_zeros(self.bucket.width, dtype=dtype)
        self.grads = self.bucket.split(self.row)

    @cached_property
    def dtensors(self) -> list[Tensor]:
        return [shard.wrap(grad) for shard, grad in zip(self.bucket.shards, self.grads)]


class Reducer:
    def __init__(self, roster: ShardedRoster, params: Sequence[Tensor]) -> None:
        self.roster, self.params = roster, params
        self.reducing = False  # a synced backward is under way, or it raised
        self._reduced = False  # the mean gradients wait for step()
        self._held = (
            ShardedGrads(params, roster.as_laid_out)
            if roster.mode.shard_grads
            else LocalGrads(params)
        )
        self._transfers: dict[MeanGradients, Transfer] = {}
        self._grads: dict[int, Tensor] = {}
        self._means: list[MeanGradients] = []
        self._mean_of: dict[int, MeanGradients] = {}

    def enter(self, method: str) -> None:
        if self.reducing:
            self._abandon()

    @torch.no_grad()
    def close(self) -> None:
        """Leaves the mean in any `.grad` that is left, as DDP would have."""
        self.enter("unregister_ddp")
        self._held.close()
        params, group = self.params, self.roster.process_group
        self.roster.wait_for_weights()
        present = torch.tensor([p.grad is not None for p in params], device=params[0].device).int()
        dist.all_reduce(present, group=group)
        for param in itertools.compress(params, present.tolist()):
            grad = torch.zeros_like(param) if param.grad is None else param.grad
            mean = (grad / group.size()).contiguous()
            dist.all_reduce(as_real(mean), group=group)
            param.grad = grad.copy_(mean)

    # Backward

    def receive(self, grads: dict[int, Tensor]) -> bool:
        """Takes local gradients by their parameter's id. Returns whether they were the last."""
        if not self.reducing or not self._grads.keys().isdisjoint(grads):
            self._abandon()
            with torch.no_grad():  # backward(create_graph=True) leaves it on
                self._begin()
        self._grads.update(grads)
        ready = []
        for mean in map(self._mean_of.__getitem__, grads):
            mean.missing -= 1
            if not mean.missing:
                ready.append(mean)
        last = len(self._grads) == len(self.params)
        if ready:
            with self.roster.side.after_current(), torch.no_grad():
                for mean in ready:
                    with private.named_range("dist_mars.reduce"):
                        own = [self._grads[id(param)] for param in mean.bucket.params]
                        self._transfers[mean] = Transfer(mean.reduce.hops(own, mean.row))
                self._advance(keep=0 if last else len(ready))
        if last:
            self.roster.side.join()
        return last

    def _begin(self) -> None:
        """`.grad` may have accumulated; reducing it again replaces the earlier result."""
        roster = self.roster
        roster.wait_for_weights()
        _, self._settings = roster.prepare()
        if not self._means or self._means[0].bucket is not roster.routes[0].bucket:
            self._means, self._mean_of = [], {}  # frees the old rows before new ones are made
            self._means = [MeanGradients(r, roster.mode.shard_grads) for r in roster.routes]
            self._mean_of = {id(p): mean for mean in self._means for p in mean.bucket.params}
        for mean in self._means:
            mean.missing = len(mean.grads)
        self.reducing = True

    def _abandon(self) -> None:
        """Lets the collectives of a backward that raised end, and drops what they bring."""
        self.reducing, self._reduced, self._grads = False, False, {}
        while self._transfers:
            with self.roster.side.after_current():
                self._transfers.pop(next(iter(self._transfers))).wait()
            self.roster.side.join()

    def _advance(self, keep: int) -> None:
        """Takes all but the newest `keep` transfers a hop further; with none kept, to their end."""
        for mean in list(self._transfers)[: len(self._transfers) - keep]:
            with private.named_range("dist_mars.wait"):
                ended = self._transfers[mean].advance()
            if ended:
                del self._transfers[mean]
                self._on_arrival(mean)
        if self._transfers and not keep:
            self._advance(keep)

    def _on_arrival(self, mean: MeanGradients) -> None:
        pass

    def forget_gradients(self) -> None:
        """Lets go of the views of the local gradients, which are about to move."""
        for mean in self._means:
            mean.reduce.forget()

    def finish(self, without_grads: Callable[[], None] | None) -> None:
        """Call it once backward has written `.grad`. `without_grads` must not see a DTensor."""
        self.reducing, self._reduced = False, True
        self.roster.arrivals, self._grads = dict(zip(self._grads, itertools.count())), {}
        if isinstance(self._held, ShardedGrads):
            means = [pair for m in self._means for pair in zip(m.bucket.params, m.dtensors)]
            self._held.hand_out(means, without_grads)
        else:
            self._held.note(may_move=without_grads is not None)

    # step()

    def next_step(self, cache: Cache, settings: Settings, scaling: Scaling) -> Step:
        """Ends the iteration, also when it raises for a misuse."""
        self.enter("step")
        roster = self.roster
        outside = (p for p in roster.params() if id(p) not in roster.hooked)
        stray = any(p.requires_grad and p.grad is not None for p in outside)
        problem = checks.NOT_REDUCED if stray else self._find_misuse(cache, settings, scaling)
        self._reduced, self._held.stepped = False, True
        checks.raise_together(problem, cache.params[0].device, roster.process_group)
        return self._step(cache, settings, scaling)

    def _step(self, cache: Cache, settings: Settings, scaling: Scaling) -> Step:
        if isinstance(self._held, ShardedGrads):
            return self.roster.step_on_grads(cache, settings, scaling)
        # DDP leaves `.grad` at None where no rank has used the parameter.
        found = {id(p): g for mean in self._means for p, g in zip(mean.bucket.params, mean.grads)}
        grads = [None if param.grad is None else found[id(param)] for param in cache.params]
        self.roster.fetch_weights()
        return Step(cache.kernels, grads, settings, cache.comm, scaling)

    def _find_misuse(self, cache: Cache, settings: Settings, scaling: Scaling) -> str | None:
        if isinstance(self._held, ShardedGrads):
            unreduced = not self._held.synced and any(p.grad is not None for p in self.params)
            return checks.NOT_REDUCED if unreduced else None
        if not self._reduced:
            return checks.NOT_REDUCED if any(p.grad is not None for p in self.params) else None
        if scaling.overflow is not None and scaling.loss_scale is None:
            return checks.UNSCALED
        return checks.GRAD_CHANGED if self._held.were_changed() else None
