"""Runs elementwise operations on a gradient's shard, and keeps its norm up to date."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dist_mars.comm.layout import ShardSpec
from dist_mars.sharding.ddp.mean_grad.local import (
    GradData,
    GradWrapper,
    before_writing,
    is_sharded,
    require_full,
    run_on_full,
    unwrap,
    wrappers_in,
)

# Where torch's tag for pointwise operations is missing, and where it is on some other form only.
ELEMENTWISE = {"copy", "fill", "zero", "masked_fill", "_to_copy", "clone", "where"}
NOT_ELEMENTWISE = {"max", "min", "equal", "frexp"}
# For an elementwise function of a gradient, a reduction that follows from the gradient's norm.
FROM_NORM: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "isfinite": ("all", torch.isfinite),
    "isnan": ("any", torch.isnan),
    "square": ("sum", torch.square),
}
NEGATED = {"all": "any", "any": "all"}


def base_name(name: str) -> str:
    return name.removeprefix("_foreach_").removesuffix("_")


@functools.cache
def is_elementwise(base: str) -> bool:
    op = getattr(torch.ops.aten, base, None)
    tagged = op and any(torch.Tag.pointwise in getattr(op, form).tags for form in op.overloads())
    return base in ELEMENTWISE or (bool(tagged) and base not in NOT_ELEMENTWISE)


def clip(func: Any, name: str, args: Any) -> None:
    """Runs one of the multi-tensor operations with which torch clips."""
    local_grads = [grad.local for grad in args[0] if isinstance(grad, GradWrapper)]
    before_writing(name, local_grads)
    func(unwrap(args[0]), args[1])
    factor = _factor(base_name(name), args, {}, local_grads[0].tensor.dtype)
    norms = []
    for local in local_grads:
        norm, local.cached = local.cached.get("norm"), {}
        if factor is not None and norm is not None:
            local.cached["norm"] = norm
            norms.append(norm)
    if norms:
        _scale_norms(norms, factor, local_grads[0].tensor.dtype)


def run_on_shards(func: Any, name: str, args: Any, kwargs: dict) -> Any:
    """Runs an elementwise operation. One on single tensors counts as one on lists of one."""
    many, base = name.startswith("_foreach_"), base_name(name)

    def column(arg: Any) -> list[Any] | None:
        if many:
            return arg if isinstance(arg, list) and isinstance(arg[0], Tensor) else None
        return [arg] if isinstance(arg, Tensor) else None

    columns = [c for arg in (*args, *kwargs.values()) if (c := column(arg))]
    firsts = [next(filter(is_sharded, row), None) for row in zip(*columns)]
    targets = column(kwargs.get("out", args[0] if name.endswith("_") else None))
    local = next(first.local for first in firsts if first is not None)
    try:
        if not all(a is None or is_sharded(b) for a, b in zip(firsts, targets or ())):
            raise LookupError

        def local_arg(arg: Any) -> Any:
            if (tensors := column(arg)) is None:
                return arg if many and not wrappers_in(arg) else _local_operand(arg, None)
            return (
                list(map(_local_operand, tensors, firsts))
                if many
                else _local_operand(arg, firsts[0])
            )

        parts = list(map(local_arg, args)), {key: local_arg(value) for key, value in kwargs.items()}
    except LookupError:
        grads = require_full(name, [grad for c in (*columns, *args) for grad in wrappers_in(c)])
        return run_on_full(func, args, kwargs, grads, wrappers_in(targets))
    result = func(*parts[0], **parts[1])
    outputs = targets or [
        part
        if first is None
        else type(first)(GradData(part, first.local.shard, local.iteration, {}, True), first)
        for part, first in zip(result if many else [result], firsts)
    ]
    _update_cached(base, args, kwargs, columns[0], outputs)
    if targets:
        return None if many else targets[0]
    return outputs if many else outputs[0]


def _local_operand(value: Any, first: GradWrapper | None) -> Any:
    """Returns the part of an operand that goes with `first`'s shard, or raises LookupError."""
    if value is first:
        return unwrap(value)
    shard = None if first is None else first.local.shard
    if is_sharded(value):
        theirs = value.local.shard
        if not shard or _placement(theirs.spec) != _placement(shard.spec):
            raise LookupError
        return value.local.tensor
    value = unwrap(value)
    if shard is None or not value.dim():
        return value
    if torch.broadcast_shapes(value.shape, shard.param.shape) != shard.param.shape:
        raise LookupError
    return shard.local_shard(value.expand(shard.param.shape))


def _placement(spec: ShardSpec) -> tuple:
    return spec.shape, spec.dim, spec.ranks, spec.rank


def _update_cached(base: str, args: Any, kwargs: dict, inputs: list, outputs: list) -> None:
    """Derives the results' cached values from the inputs', where that needs no other rank."""
    pairs = [(a, b.local) for a, b in zip(inputs, outputs) if isinstance(b, GradWrapper)]
    dtype = pairs[0][1].tensor.dtype
    factor = _factor(base, args, kwargs, dtype)
    if isinstance(factor, Tensor) and dtype == torch.float16:  # unlike a clip's, it may overflow
        factor = None
    scaled = []
    for source, new in pairs:
        old = source.local.cached if isinstance(source, GradWrapper) else {}
        if base == "zero":
            new.cached = {"zero": True, "norm": new.tensor.new_zeros((), dtype=torch.float64)}
        elif factor is not None and "norm" in old:
            new.cached = {
                "norm": old["norm"]
                if source.local is new
                else old["norm"].to(new.tensor.device, copy=True)
            }
            scaled.append(new.cached["norm"])
        elif base in ("logical_not", "bitwise_not") and new.tensor.dtype == torch.bool:
            new.cached = {NEGATED[key]: ~old[key] for key in NEGATED if key in old}
        elif base == "pow" and type(args[1]) in (int, float) and args[1] == 2:
            new.cached = {} if new.tensor.is_complex() else from_norm("square", old)
        else:
            new.cached = from_norm(base, old)
    if scaled and (isinstance(factor, Tensor) or factor != 1):
        _scale_norms(scaled, factor, dtype)


def _scale_norms(norms: list[Tensor], factor: Any, dtype: torch.dtype) -> None:
    """Scales the fp64 norms. One that outgrows `dtype` becomes inf, as its elements may have."""
    torch._foreach_mul_(norms, factor)
    may_grow = isinstance(factor, Tensor) or factor > 1
    if may_grow and dtype in (torch.float32, torch.bfloat16, torch.complex64):
        headroom = 2.0 ** (1024 - 128)  # of fp64 over these, so there and back is otherwise exact
        torch._foreach_mul_(norms, headroom)
        torch._foreach_div_(norms, headroom)


def _factor(base: str, args: Any, kwargs: dict, dtype: torch.dtype) -> Any:
    """Returns the factor by which an operation scales the norm, or None if it does more."""
    if base in ("clone", "neg", "abs"):
        return 1
    if base == "_to_copy":
        return 1 if torch.promote_types(args[0].dtype, dtype) == dtype else None
    if base not in ("mul", "div") or kwargs or isinstance(number := unwrap(args[1]), list):
        return None
    if isinstance(number, Tensor):
        if number.dim():
            return None
        number = number.abs().double()
        return number if base == "mul" else number.reciprocal()
    if base == "div" and not number:
        return None
    factor = abs(number) if base == "mul" else 1 / abs(number)
    return None if factor > 1 and dtype == torch.float16 else factor  # it may overflow


def from_norm(name: str, cached: dict[str, Any]) -> dict[str, Any]:
    if name not in FROM_NORM or "norm" not in cached:
        return {}
    key, function = FROM_NORM[name]
    return {key: function(cached["norm"])}
