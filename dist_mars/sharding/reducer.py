"""Sends each row of a backward pass's gradients to its owner, a bucket at a time.

When a bucket's gradients are all there, its transfer starts and the earlier ones go a hop further.
Buckets that are ready together move together, so a hop always has a stretch of backward to finish
in. The last bucket drains the rest.

All of it runs in the caller's thread: collectives started from the callbacks of futures are
reordered, which gives wrong sums and no error. On a GPU it is queued on a side stream, for which
backward's own stream waits only at the end.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.algorithm.clip import GG
from dist_mars.algorithm.rule import BLANK_RULE
from dist_mars.compat import private
from dist_mars.engine.plan import Cache
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Scaling, Step
from dist_mars.kernels.dispatch import Dispatch
from dist_mars.mesh.comm import MeshComm
from dist_mars.primitives.strides import as_real
from dist_mars.sharding import checks
from dist_mars.sharding.grads import Grads, Mean
from dist_mars.sharding.roster import ShardedRoster
from dist_mars.sharding.transports.base import Hops, Transfer


class Squares:
    """Adds up the squares of each whole mean gradient, with the step's kernels and no state."""

    def __init__(self, means: Sequence[Mean], cache: Cache) -> None:
        self._parts = [part for mean in means for part in mean.parts]
        steps = [cache.tensors[row] for mean in means for row in mean.bucket.rows]
        blank = functools.cache(lambda device: torch.zeros((), dtype=torch.float32, device=device))
        tensors = []
        for tensor, part in zip(steps, self._parts):
            state = dict.fromkeys(("step", "exp_avg"), blank(part.device))
            tensors.append(replace(tensor, weight=as_real(part), state=state, rule=0))
        self._kernels = Dispatch(tensors)
        self._comm = MeshComm([shard for mean in means for shard in mean.bucket.shards])

    def __call__(self) -> Tensor:
        self._kernels.bind(self._parts, [BLANK_RULE], guarded=False)
        sums = self._kernels.measure()
        self._comm.start_reduce(sums, GG, GG)()
        return sums[:, GG]


class Reducer:
    def __init__(self, roster: ShardedRoster, params: Sequence[Tensor]) -> None:
        self.roster, self.params, self.grads = roster, params, Grads(roster, params)
        self.reducing = False  # a synced backward is under way, or it raised
        self._transfers: dict[Mean, Transfer] = {}
        self._local: dict[int, Tensor] = {}
        self._means: list[Mean] = []
        self._mean_of: dict[int, Mean] = {}
        self._measure: Squares | None = None
        self._norms: Tensor | None = None

    def enter(self, method: str) -> None:
        if self.reducing:
            self._abandon()

    @torch.no_grad()
    def close(self) -> None:
        """Leaves the mean in any `.grad` that is left, as DDP would have."""
        self.enter("unregister_ddp")
        self.roster.wait_for_weights()
        self.grads.close()
        params, group = self.params, self.roster.process_group
        if self.grads.synced:
            return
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
        if not self.reducing or not self._local.keys().isdisjoint(grads):
            self._abandon()
            with torch.no_grad():  # backward(create_graph=True) leaves it on
                self._begin()
        self._local.update(grads)
        ready = []
        for mean in map(self._mean_of.__getitem__, grads):
            mean.missing -= 1
            if not mean.missing:
                ready.append(mean)
        last = len(self._local) == len(self.params)
        if ready:
            with self.roster.side.after_current(), torch.no_grad():
                for mean in ready:
                    with private.named_range("dist_mars.reduce"):
                        self._transfers[mean] = Transfer(self._hops(mean))
                self._advance(keep=0 if last else len(ready))
                if last and self.roster.mode.shard_grads:
                    with private.named_range("dist_mars.norms"):
                        self._norms = self._squares().sqrt()
        if last:
            self.roster.side.join()
        return last

    def _hops(self, mean: Mean) -> Hops:
        local = [self._local[id(param)] for param in mean.bucket.params]
        yield from mean.route.reduce.hops(local, mean.row)
        if not self.roster.mode.shard_grads:  # into DDP's buckets, from which it fills `.grad`
            yield from mean.route.exact_gather.hops(mean.row, local)

    def _squares(self) -> Tensor:
        """In the order of the buckets."""
        assert self.roster.cache is not None
        self._measure = self._measure or Squares(self._means, self.roster.cache)
        return self._measure()

    def _begin(self) -> None:
        """`.grad` may have accumulated; reducing it again replaces the earlier result."""
        roster = self.roster
        roster.wait_for_weights()
        _, self._settings = roster.prepare()
        if not self._means or self._means[0].route is not roster.routes[0]:
            self._means, self._mean_of, self._measure = [], {}, None  # frees the old rows first
            self._means = list(map(Mean, roster.routes))
            self._mean_of = {id(p): mean for mean in self._means for p in mean.bucket.params}
        for mean in self._means:
            mean.missing = len(mean.parts)
        self.reducing = True

    def _abandon(self) -> None:
        """Lets the collectives of a backward that raised end, and drops what they bring."""
        self.reducing, self._local = False, {}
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

    def _on_arrival(self, mean: Mean) -> None:
        pass

    def forget_gradients(self) -> None:
        """Lets go of the views of the local gradients, which are about to move."""
        for mean in self._means:
            mean.route.reduce.forget()
            mean.route.exact_gather.forget()

    def finish(self, without_grads: Callable[[], None] | None) -> None:
        """Call it once backward has written `.grad`. `without_grads` must not see a MeanGrad."""
        self.reducing = False
        self.roster.arrivals, self._local = dict(zip(self._local, itertools.count())), {}
        self.grads.hand_out(self._means, self._norms, without_grads)

    # step()

    def next_step(self, cache: Cache, settings: Settings, scaling: Scaling) -> Step:
        """Ends the iteration, also when it raises for a misuse."""
        self.enter("step")
        problem = self.roster.saves.problem() or self._find_misuse(cache, settings)
        self.grads.stepped = True
        checks.meet(cache.params[0].device, self.roster.process_group, problem)
        return self._step(cache, settings, scaling)

    def _step(self, cache: Cache, settings: Settings, scaling: Scaling) -> Step:
        return self.roster.step_on_grads(cache, settings, scaling)

    def _find_misuse(self, cache: Cache, settings: Settings) -> str | None:
        hooked = self.roster.hooked if self.grads.synced else ()
        others = (p for p in self.roster.params() if id(p) not in hooked)
        unreduced = any(p.requires_grad and p.grad is not None for p in others)
        if self.grads.stepped:  # a plain one may be this rank's own, from torch.autograd.grad
            unreduced |= any(type(param.grad) is Tensor for param in self.params)
        return checks.NOT_REDUCED if unreduced else None
