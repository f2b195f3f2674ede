"""Operations that act on a shard as on the whole, and what they leave known of the whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dist_mars.sharding.mean_grad.held import (
    Held,
    Holding,
    before_writing,
    is_shard,
    made_whole,
    on_wholes,
    ours_in,
    unwrapped,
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


def stem_of(name: str) -> str:
    return name.removeprefix("_foreach_").removesuffix("_")


@functools.cache
def is_elementwise(stem: str) -> bool:
    op = getattr(torch.ops.aten, stem, None)
    tagged = op and any(torch.Tag.pointwise in getattr(op, form).tags for form in op.overloads())
    return stem in ELEMENTWISE or (bool(tagged) and stem not in NOT_ELEMENTWISE)


def clip(func: Any, name: str, args: Any) -> None:
    helds = [grad.held for grad in args[0] if isinstance(grad, Holding)]
    before_writing(name, helds)
    func(unwrapped(args[0]), args[1])
    factor = _factor(stem_of(name), args, {}, helds[0].part.dtype)
    norms = []
    for held in helds:
        norm, held.known = held.known.get("norm"), {}
        if factor is not None and norm is not None:
            held.known["norm"] = norm
            norms.append(norm)
    if norms:
        torch._foreach_mul_(norms, factor)


def on_shards(func: Any, name: str, args: Any, kwargs: dict) -> Any:
    """An operation on single tensors counts as one on lists of one."""
    many, stem = name.startswith("_foreach_"), stem_of(name)

    def column(arg: Any) -> list[Any] | None:
        if many:
            return arg if isinstance(arg, list) and isinstance(arg[0], Tensor) else None
        return [arg] if isinstance(arg, Tensor) else None

    columns = [c for arg in (*args, *kwargs.values()) if (c := column(arg))]
    leads = [next(filter(is_shard, row), None) for row in zip(*columns)]
    targets = column(kwargs.get("out", args[0] if name.endswith("_") else None))
    held = next(lead.held for lead in leads if lead is not None)
    try:
        if not all(a is None or is_shard(b) for a, b in zip(leads, targets or ())):
            raise LookupError

        def local(arg: Any) -> Any:
            if (tensors := column(arg)) is None:
                return arg if many and not ours_in(arg) else _part(arg, None)
            return list(map(_part, tensors, leads)) if many else _part(arg, leads[0])

        parts = list(map(local, args)), {key: local(value) for key, value in kwargs.items()}
    except LookupError:
        grads = made_whole(name, [grad for c in (*columns, *args) for grad in ours_in(c)])
        return on_wholes(func, args, kwargs, grads, ours_in(targets))
    result = func(*parts[0], **parts[1])
    outputs = targets or [
        part
        if lead is None
        else type(lead)(Held(part, lead.held.shard, held.holders, {}, True), lead)
        for part, lead in zip(result if many else [result], leads)
    ]
    _carry_over(stem, args, kwargs, columns[0], outputs)
    if targets:
        return None if many else targets[0]
    if held.holders.make_whole:
        held.holders.derived += [
            (out.held, func, args, kwargs, i) for i, out in enumerate(outputs) if is_shard(out)
        ]
    return outputs if many else outputs[0]


def _part(value: Any, lead: Holding | None) -> Any:
    """The part of an operand that goes with `lead`'s shard. LookupError if there is none."""
    if value is lead:
        return unwrapped(value)
    shard = None if lead is None else lead.held.shard
    if is_shard(value):
        theirs = value.held.shard
        if not shard or (theirs.param.shape, theirs.dim) != (shard.param.shape, shard.dim):
            raise LookupError
        if (theirs.rank, theirs.ranks) != (shard.rank, shard.ranks):
            raise LookupError
        return value.held.part
    value = unwrapped(value)
    if shard is None or not value.dim():
        return value
    if torch.broadcast_shapes(value.shape, shard.param.shape) != shard.param.shape:
        raise LookupError
    return shard.part_of(value.expand(shard.param.shape))


def _carry_over(stem: str, args: Any, kwargs: dict, inputs: list, outputs: list) -> None:
    """Works out what is known of the results, where that needs no other rank."""
    pairs = [(a, b.held) for a, b in zip(inputs, outputs) if isinstance(b, Holding)]
    dtype = pairs[0][1].part.dtype
    factor = _factor(stem, args, kwargs, dtype)
    if isinstance(factor, Tensor) and dtype == torch.float16:  # unlike a clip's, it may overflow
        factor = None
    scaled = []
    for source, new in pairs:
        old = source.held.known if isinstance(source, Holding) else {}
        if stem == "zero":
            new.known = {"zero": True, "norm": new.part.new_zeros((), dtype=torch.float64)}
        elif factor is not None and "norm" in old:
            new.known = {
                "norm": old["norm"]
                if source.held is new
                else old["norm"].to(new.part.device, copy=True)
            }
            scaled.append(new.known["norm"])
        elif stem in ("logical_not", "bitwise_not") and new.part.dtype == torch.bool:
            new.known = {NEGATED[key]: ~old[key] for key in NEGATED if key in old}
        elif stem == "pow" and type(args[1]) in (int, float) and args[1] == 2:
            new.known = {} if new.part.is_complex() else from_norm("square", old)
        else:
            new.known = from_norm(stem, old)
    if scaled and (isinstance(factor, Tensor) or factor != 1):
        torch._foreach_mul_(scaled, factor)


def _factor(stem: str, args: Any, kwargs: dict, dtype: torch.dtype) -> Any:
    """By which an operation multiplies the norm, if that is all that it does to it."""
    if stem in ("clone", "neg", "abs"):
        return 1
    if stem == "_to_copy":
        return 1 if torch.promote_types(args[0].dtype, dtype) == dtype else None
    if stem not in ("mul", "div") or kwargs or isinstance(number := unwrapped(args[1]), list):
        return None
    if isinstance(number, Tensor):
        if number.dim():
            return None
        number = number.abs().double()
        return number if stem == "mul" else number.reciprocal()
    if stem == "div" and not number:
        return None
    factor = abs(number) if stem == "mul" else 1 / abs(number)
    return None if factor > 1 and dtype == torch.float16 else factor  # it may overflow


def from_norm(name: str, known: dict[str, Any]) -> dict[str, Any]:
    if name not in FROM_NORM or "norm" not in known:
        return {}
    key, function = FROM_NORM[name]
    return {key: function(known["norm"])}
