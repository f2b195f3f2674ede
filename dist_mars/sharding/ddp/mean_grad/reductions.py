"""Computes norms and tests of full gradients: from what is cached, or else with a collective."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dist_mars.comm.layout import shard_range
from dist_mars.compat import private
from dist_mars.primitives.upload import upload
from dist_mars.sharding.ddp.mean_grad.local import (
    GradData,
    GradWrapper,
    before_collective,
    unwrap,
    wrappers_in,
)


def _all_gather(values: Tensor, local: GradData) -> Tensor:
    """Stacks the ranks' values. An all-reduce could lose a NaN, or round differently."""
    assert local.shard is not None
    group = local.shard.topology.shard_group
    stack = values.new_empty(group.size(), *values.shape)
    private.all_gather(stack.view(-1), values.view(-1), group).wait()
    return stack


def _norms(grads: Sequence[GradWrapper], order: float) -> list[Tensor] | Tensor:
    """Returns each gradient's norm, in fp64."""
    missing = [grad for grad in grads if order != 2 or "norm" not in grad.local.cached]
    if not missing:
        return [grad.local.cached["norm"] for grad in grads]
    before_collective(missing)
    local_grads = [grad.local for grad in missing]
    # An empty shard has no infinity norm.
    empty = math.inf if order < 0 else 0
    parts = [
        local.tensor if local.tensor.numel() else local.tensor.new_full([1], empty)
        for local in local_grads
    ]
    # The 2-norm is kept, and must tell an inf from a square that overflows.
    wide = torch.promote_types(parts[0].dtype, torch.float64 if order == 2 else torch.float32)
    norms = torch.stack(torch._foreach_norm(parts, order, dtype=wide)).double()
    if any(sharded := [local.shard is not None for local in local_grads]):
        totals = _all_gather(norms, local_grads[sharded.index(True)])
        totals = torch.linalg.vector_norm(totals, order or 1, dim=0)
        norms = torch.where(upload(sharded, torch.bool, norms.device), totals, norms)
    if order != 2:
        return norms
    new = dict(zip(local_grads, norms.unbind()))
    for local, norm in new.items():
        if local.shard:  # a full one can change behind our back, through a view
            local.cached["norm"] = norm
    return [new[g.local] if g.local in new else g.local.cached["norm"] for g in grads]


def foreach_norm(tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    kinds: dict[Any, list[int]] = defaultdict(list)
    for i, t in enumerate(tensors):
        kinds[isinstance(t, GradWrapper) and (t.local.iteration, t.local.tensor.dtype)].append(i)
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
    grad: GradWrapper, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor | None:
    if dim and len(dim) < grad.dim():
        norms = _norms_along(grad, ord, [d % grad.dim() for d in dim])
        norms = norms.to((dtype or grad.dtype).to_real())
        return norms if keepdim else norms.squeeze(dim)
    return foreach_norm([grad], ord, dtype)[0].view([1] * grad.dim() * keepdim)


def _norms_along(grad: GradWrapper, order: float, dims: list[int]) -> Tensor:
    """Returns the full tensor of norms along `dims`, which it keeps."""
    local, shard = grad.local.tensor, grad.local.shard
    wide = torch.promote_types(local.dtype, torch.float32)
    if shard is None or (dim := shard.spec.dim) is None:
        return torch.linalg.vector_norm(local, order, dims, True, dtype=wide)
    before_collective([grad])
    # Every rank's shard is padded to the longest, with what leaves a norm as it is.
    shape = list(local.shape)
    shape[dim] = shard_range(grad.size(dim), shard.spec.ranks, 0)[1]
    padded = local.new_full(shape, math.inf if order < 0 else 0, dtype=wide)
    padded.narrow(dim, 0, local.size(dim)).copy_(local)
    each = _all_gather(torch.linalg.vector_norm(padded, order, dims, True), grad.local)
    if dim in dims:
        return torch.linalg.vector_norm(each, order or 1, dim=0)
    return torch.cat(each.unbind(), dim).narrow(dim, 0, grad.size(dim))


def _truth(name: str) -> Callable[..., Tensor | None]:
    def read(grad: GradWrapper, *dims: Any, **options: Any) -> Tensor | None:
        if dims or options:
            return None
        if name in grad.local.cached:
            return grad.local.cached[name].clone()
        before_collective([grad])
        local, reduce = grad.local, getattr(torch, name)
        own = reduce(local.tensor).bool()
        return reduce(_all_gather(own.int(), local).bool()) if local.shard else own

    return read


def _sum(grad: GradWrapper, *dims: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if dims or options or "sum" not in grad.local.cached:
        return None
    return grad.local.cached["sum"].to(dtype or grad.dtype, copy=True)


def unscale(func: Any, grads: list[Any], found_inf: Tensor, inverse: Tensor) -> None:
    """Unscales for GradScaler, and reports an inf in any rank's shard."""
    ours = wrappers_in(grads)
    norms = list(_norms(ours, 2))
    func(unwrap(grads), found_inf, inverse)
    found_inf.masked_fill_(~torch.stack(norms).isfinite().all(), 1)
    torch._foreach_mul_(norms, inverse.double().reshape(()))
    for grad, norm in zip(ours, norms):
        grad.local.cached = {"norm": norm} if grad.local.shard else {}


# Each returns None for a form that it cannot answer.
READS: dict[str, Callable[..., Any]] = {
    "linalg_vector_norm": _vector_norm,
    "all": _truth("all"),
    "any": _truth("any"),
    "sum": _sum,
}
