"""What a rank holds of a mean gradient, and what must happen before that is not enough."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dist_mars.compat import private
from dist_mars.sharding import checks
from dist_mars.sharding.shard import RowShard

NOT_WHOLE = (
    "{} needs the whole gradient, but after register_ddp each rank holds a shard of .grad. First "
    "call optimizer.gather_grads() on every rank, or use register_ddp(ddp, shard_grads=False)."
)
READ_ONLY = (
    "{} would change .grad, but with step_in_backward=True backward has already stepped on it. "
    "To clip, unscale or edit gradients, use register_ddp(ddp, step_in_backward=False)."
)


@dataclass(eq=False)
class Holders:
    """What the gradients of one optimizer have in common."""

    group: dist.ProcessGroup
    read_only: bool = False
    # While this is set, it makes them all whole, in place of a collective or a refusal.
    make_whole: Callable[[], None] | None = None
    derived: list[tuple["Held", Any, tuple, dict, int]] = field(default_factory=list)  # meanwhile


@dataclass(eq=False)
class Held:
    """What a gradient shares with its aliases, such as `.data`."""

    part: Tensor
    shard: RowShard | None  # None if the part is all of it
    holders: Holders
    known: dict[str, Any]  # of the whole tensor: its "norm", that it is "zero", or see FROM_NORM
    is_copy: bool = False  # of a `.grad`, so that step() will not read it

    def become(self, tensor: Tensor) -> None:
        self.part, self.shard, self.known = tensor, None, {}


class Holding(Tensor):
    """A tensor without memory of its own. MeanGrad gives it its operations."""

    held: Held

    @staticmethod
    def __new__(cls, held: Held, like: Tensor) -> Any:
        grad = private.wrapper_tensor(cls, like, held.part)
        grad.held = held
        return grad


def ours_in(arg: Any) -> list[Holding]:
    return [t for t in (arg if isinstance(arg, list) else [arg]) if isinstance(t, Holding)]


def is_shard(value: Any) -> bool:
    return isinstance(value, Holding) and value.held.shard is not None


def unwrapped(tree: Any) -> Any:
    """An operation's argument, or all of them, with this rank's parts for the gradients."""
    if isinstance(tree, dict):
        return dict(zip(tree, unwrapped([*tree.values()])))
    if isinstance(tree, (list, tuple)):
        return [item.held.part if isinstance(item, Holding) else unwrapped(item) for item in tree]
    return tree.held.part if isinstance(tree, Holding) else tree


def made_whole(name: str, grads: Sequence[Holding]) -> Sequence[Holding]:
    """Returns them once they are whole."""
    for grad in grads:
        if grad.held.shard and grad.held.holders.make_whole:
            grad.held.holders.make_whole()
        if grad.held.shard:
            raise RuntimeError(NOT_WHOLE.format(name))
    return grads


def for_all_ranks(grads: Sequence[Any]) -> Sequence[Any]:
    """Before a collective on those of them that are still shards."""
    if first := next((grad.held for grad in grads if is_shard(grad)), None):
        if first.holders.make_whole:
            first.holders.make_whole()
        else:
            checks.meet(first.part.device, first.holders.group, reading=True)
    return grads


def before_writing(name: str, helds: Sequence[Held]) -> None:
    for holders in dict.fromkeys([held.holders for held in helds]):
        if holders.read_only and not all(held.is_copy for held in helds):
            raise RuntimeError(READ_ONLY.format(name))
        if holders.make_whole:
            holders.make_whole()  # or the ranks could be gathered on either side of the change


def on_wholes(
    func: Any, args: Any, kwargs: dict, grads: Sequence[Holding], written: Sequence[Holding]
) -> Any:
    result = func(*unwrapped(args), **unwrapped(kwargs))
    for grad in grads if func.is_view else written:
        grad.held.known = {}
    if written:
        return None if result is None else kwargs.get("out", args[0])
    if func.is_view and (holders := grads[0].held.holders).read_only and not grads[0].held.is_copy:
        return private.map_tensors(lambda v: type(grads[0])(Held(v, None, holders, {}), v), result)
    return result
