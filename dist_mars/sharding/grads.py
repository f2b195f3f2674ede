"""What `.grad` holds from one synced backward until autograd next adds to it."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dist_mars.compat import private
from dist_mars.sharding import checks, ddp_modules
from dist_mars.sharding.layout import LARGEST_WHOLE
from dist_mars.sharding.mean_grad.held import Held, Holders, is_shard, unwrapped
from dist_mars.sharding.mean_grad.tensor import MeanGrad
from dist_mars.sharding.roster import ShardedRoster
from dist_mars.sharding.transports.base import Route, Transfer


class Mean:
    """This rank's row of a bucket's mean gradient."""

    def __init__(self, route: Route) -> None:
        self.route, self.bucket = route, route.bucket
        self.missing = 0  # how many of its gradients backward has yet to give
        self.row = self.bucket.weights.new_zeros(self.bucket.width)
        self.parts = self.bucket.split(self.row)


class Grads:
    """Hands out MeanGrads. DDP cannot take one, so they turn plain before the next backward."""

    def __init__(self, roster: ShardedRoster, params: Sequence[Tensor]) -> None:
        self._roster, self._params = roster, params
        self.holders = Holders(roster.process_group)
        self.synced = False  # whether a synced backward was the last to add to them
        self.stepped = False  # whether step() has come since
        self._means: Sequence[Mean] = ()
        self._handed: list[weakref.ref[Held]] = []
        # By the parameter's id, what someone still holds of a gradient that backward is adding to.
        self._kept: weakref.WeakValueDictionary[int, Held] = weakref.WeakValueDictionary()
        # On the nodes that DDP holds. A tensor's own hook would also run for autograd.grad.
        nodes = [torch.autograd.graph.get_gradient_edge(param).node for param in params]
        self._hooks = [
            node.register_prehook(partial(self._on_gradient, p)) for node, p in zip(nodes, params)
        ]
        ddp_modules.WATCHERS.add(self)

    def hand_out(
        self, means: Sequence[Mean], norms: Tensor | None, between: Callable[[], None] | None
    ) -> None:
        """Without `norms`, `.grad` is whole already. `between` runs while it is None."""
        self._means, self.synced, self.stepped, kept = means, True, False, dict(self._kept)
        self._kept.clear()
        if norms is None and not self.holders.read_only:
            return
        shards = [pair for mean in means for pair in zip(mean.bucket.shards, mean.parts)]
        grads = []
        for (shard, part), norm in zip(shards, shards if norms is None else norms.unbind()):
            param = shard.param
            if param.grad is None:  # no rank has used it
                continue
            if norms is None:
                held = Held(param.grad.detach(), None, self.holders, {})
            else:
                held = Held(
                    part, None if shard.dim is None else shard, self.holders, {"norm": norm}
                )
            if id(param) in kept:  # as in one process, accumulating keeps the tensor
                vars(kept[id(param)]).update(vars(held))
            grads.append((param, MeanGrad(kept.get(id(param), held), param)))
        if between:
            for param in self._params:
                param.grad = None
            between()
        for param, grad in grads:
            param.grad = grad
        self._handed = [weakref.ref(grad.held) for _, grad in grads]

    @torch.no_grad()
    def gather(self) -> None:
        """Makes each `.grad` whole. They turn plain too, unless they must stay as they are."""
        if self.holders.make_whole:
            self.holders.make_whole()  # which comes back here, on every rank
            return
        ours = {id(p): p.grad.held for p in self._params if isinstance(p.grad, MeanGrad)}
        if any(held.shard for held in ours.values()):
            self._roster.wait_for_weights()
            checks.meet(self._params[0].device, self.holders.group, reading=True)
            for mean in self._means:
                self._gather_bucket(mean, [ours.get(id(param)) for param in mean.bucket.params])
        for param in self._params:  # those that were put back after a later backward
            if is_shard(param.grad):
                param.grad.held.become(param.grad.full_tensor())  # type: ignore[union-attr]
        for param in () if self.holders.read_only else self._params:
            if isinstance(param.grad, MeanGrad):
                held = param.grad.held
                held.become(_apart_from_rows(held.part))
                param.grad = held.part

    def _gather_bucket(self, mean: Mean, helds: list[Held | None]) -> None:
        row, wholes = torch.zeros_like(mean.row), list(map(torch.empty_like, mean.bucket.params))
        for part, held in zip(mean.bucket.split(row), helds):
            if held and held.shard:
                part.copy_(held.part)
        Transfer(mean.route.exact_gather.hops(row, wholes)).wait()
        mean.route.exact_gather.forget()
        for whole, held in zip(wholes, helds):
            if held and held.shard:
                held.become(whole)

    @contextmanager
    def gathering_on_demand(self, hosts: dist.ProcessGroup) -> Iterator[None]:
        """In here any rank may read anything. All must enter together.

        A rank that needs a whole gradient asks in a vote. The others answer before they could wait
        for it: as they leave, or at a collective of the user's, such as for a logged value.
        """
        holders = self.holders

        def vote(need: bool = False, leaving: bool = False) -> None:
            if (make_whole := holders.make_whole) is None:
                return
            holders.make_whole = None  # also keeps our own collectives from voting
            votes = torch.tensor([need, not leaving], dtype=torch.int32, device="cpu")
            dist.all_reduce(votes, group=hosts)
            needed, staying = votes.tolist()
            if needed:
                self.gather()
                for held, func, args, kwargs, i in holders.derived:
                    result = func(*unwrapped(args), **unwrapped(kwargs))
                    held.become(result if isinstance(result, Tensor) else result[i])
            elif staying:
                holders.make_whole = make_whole

        if not (self.synced and self._roster.mode.shard_grads):
            yield
            return
        holders.make_whole = lambda: vote(need=True)
        try:
            with private.before_collectives(vote):
                yield
            while holders.make_whole is not None:
                vote(leaving=True)
        finally:
            holders.derived, holders.make_whole = [], None

    def close(self) -> None:
        self.gather()
        for hook in self._hooks:
            hook.remove()

    def before_wrapping(self, module: nn.Module) -> None:
        if not set(map(id, self._params)).isdisjoint(map(id, module.parameters())):
            self._before_accumulating()

    def _on_gradient(self, param: Tensor, grads: Any) -> None:
        self._before_accumulating()
        if self._kept and param.grad is None:
            self._kept.pop(id(param), None)

    def _before_accumulating(self) -> None:
        if self.synced:  # all at once, since DDP also reads those of unused parameters
            self.synced = False
            self._go_on()

    @private.not_compiled
    @torch.no_grad()
    def _go_on(self) -> None:
        """Leaves plain gradients whose mean over the ranks is what the shards hold."""
        ours = [(param, param.grad) for param in self._params if isinstance(param.grad, MeanGrad)]
        self._kept.update({id(param): grad.held for param, grad in ours})
        if any(self._must_be_whole(param, grad.held) for param, grad in ours):
            self.gather()
        # Whoever still holds one that has left `.grad` must not see the next.
        for held in {ref() for ref in self._handed} - {grad.held for _, grad in ours}:
            if held is not None:
                held.part = held.part.clone()
        for param, grad in ours:
            part, shard = grad.held.part, grad.held.shard
            if shard is None:
                whole = _apart_from_rows(part)
            else:
                whole = torch.zeros_like(param)
                torch.mul(part, shard.ranks, out=shard.part_of(whole))
            param.grad = whole
            grad.held.become(whole)
        self._handed, self._means = [], ()

    def _must_be_whole(self, param: Tensor, held: Held) -> bool:
        """A shard times the number of ranks can overflow fp16, and a user's hook would see it."""
        fp16 = torch.float16 in (param.dtype, self._roster.mode.reduce_dtype)
        return (fp16 or private.has_accumulate_hook(param)) and "zero" not in held.known


def _apart_from_rows(whole: Tensor) -> Tensor:
    """The gradient of a tensor that is not cut lies in a Mean's row, which backward reuses."""
    return whole.clone() if whole.numel() < LARGEST_WHOLE else whole
