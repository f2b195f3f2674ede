"""Norms and tests of whole gradients: from what is known, or else from all ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dist_mars.compat import private
from dist_mars.primitives.upload import upload
from dist_mars.sharding.mean_grad.held import (
    Held,
    Holding,
    for_all_ranks,
    is_shard,
    ours_in,
    unwrapped,
)


def _from_all_ranks(values: Tensor, held: Held) -> Tensor:
    """Stacked, so that each rank reduces them in the same way, and a NaN is not lost."""
    group = held.holders.group
    stack = values.new_empty(group.size(), *values.shape)
    private.all_gather(stack.view(-1), values.view(-1), group).wait()
    return stack


def _norms(grads: Sequence[Holding], order: float) -> list[Tensor] | Tensor:
    """Each one's, in fp64."""
    missing = [grad for grad in grads if order != 2 or "norm" not in grad.held.known]
    if not missing:
        return [grad.held.known["norm"] for grad in grads]
    if missing[0].held.holders.make_whole and any(map(is_shard, missing)):
        return _norms(for_all_ranks(grads), order)  # which forgets the known ones too
    helds = [grad.held for grad in for_all_ranks(missing)]
    # An empty shard has no infinity norm.
    empty = math.inf if order < 0 else 0
    parts = [held.part if held.part.numel() else held.part.new_full([1], empty) for held in helds]
    # The 2-norm is kept, and must tell an inf from a square that overflows.
    wide = torch.promote_types(parts[0].dtype, torch.float64 if order == 2 else torch.float32)
    norms = torch.stack(torch._foreach_norm(parts, order, dtype=wide)).double()
    if any(spread := [held.shard is not None for held in helds]):
        totals = _from_all_ranks(norms, helds[spread.index(True)])
        totals = torch.linalg.vector_norm(totals, order or 1, dim=0)
        norms = torch.where(upload(spread, torch.bool, norms.device), totals, norms)
    if order != 2:
        return norms
    new = dict(zip(helds, norms.unbind()))
    for held, norm in new.items():
        if held.shard:  # a whole one can change behind our back, through a view
            held.known["norm"] = norm
    return [new[g.held] if g.held in new else g.held.known["norm"] for g in grads]


def foreach_norm(tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    kinds: dict[Any, list[int]] = defaultdict(list)
    for i, t in enumerate(tensors):
        kinds[isinstance(t, Holding) and (t.held.holders, t.held.part.dtype)].append(i)
    found: dict[int, Tensor] = {}
    for kind, members in kinds.items():
        some = [tensors[i] for i in members]
        if not kind:
            found.update(zip(members, torch._foreach_norm(some, ord, dtype=dtype)))
            continue
        norms = _norms(some, ord)
        norms = norms if isinstance(norms, Tensor) else torch.stack(norms)
        found.update(zip(members, norms.to((dtype or kind[1]).to_real()).unbind()))
    return [found[i] for i in range(len(tensors))]


def _vector_norm(
    grad: Holding, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor | None:
    if dim and len(dim) < grad.dim():
        return None
    return foreach_norm([grad], ord, dtype)[0].view([1] * grad.dim() * keepdim)


def _truth(name: str) -> Callable[..., Tensor | None]:
    def read(grad: Holding, *dims: Any, **options: Any) -> Tensor | None:
        if dims or options:
            return None
        if name in grad.held.known:
            return grad.held.known[name].clone()
        held, reduce = for_all_ranks([grad])[0].held, getattr(torch, name)
        own = reduce(held.part).bool()
        return reduce(_from_all_ranks(own.int(), held).bool()) if held.shard else own

    return read


def _sum(grad: Holding, *dims: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if dims or options or "sum" not in grad.held.known:
        return None
    return grad.held.known["sum"].to(dtype or grad.dtype, copy=True)


def unscale(func: Any, grads: list[Any], found_inf: Tensor, inverse: Tensor) -> None:
    """GradScaler's, with the verdict of the whole tensors."""
    ours = ours_in(grads)
    norms = list(_norms(ours, 2))
    func(unwrapped(grads), found_inf, inverse)
    found_inf.masked_fill_(~torch.stack(norms).isfinite().all(), 1)
    torch._foreach_mul_(norms, inverse.double().reshape(()))
    for grad, norm in zip(ours, norms):
        grad.held.known = {"norm": norm} if grad.held.shard else {}


# Each returns None for a form that it cannot answer.
READS: dict[str, Callable[..., Any]] = {
    "linalg_vector_norm": _vector_norm,
    "all": _truth("all"),
    "any": _truth("any"),
    "sum": _sum,
}
