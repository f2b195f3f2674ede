"""A tensor that stands for the mean gradient, of which this rank holds one shard.

- The 2-norm, and the tests for inf and NaN, read a norm that was added up at the end of backward.
- An elementwise operation acts on the shard. Scaling scales that norm, and the others outdate it.
- Other norms, and an outdated one, take a collective.
- Anything else raises.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.compat import private
from dist_mars.mesh.shard import whole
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
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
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


@dataclass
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

    def become(self, tensor: Tensor) -> None:
        self.part, self.shard, self.known = tensor, None, {}


class MeanGrad(Tensor):
    held: Held

    @staticmethod
    def __new__(cls, held: Held, like: Tensor) -> "MeanGrad":
        grad = private.wrapper_tensor(cls, like, held.part)
        grad.held = held
        return grad

    def full_tensor(self) -> Tensor:
        """A plain copy of the whole gradient. Call it on every rank."""
        held = _for_all_ranks([self])[0].held
        return (held.part if held.shard is None else whole(held.shard.wrap(held.part))).clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"MeanGrad(shape={tuple(self.shape)}, this rank's part={self.held.part!r})"

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        with private.plain_tensors():
            if name in ("numpy", "tolist", "__array__", "__reduce_ex__", "__dlpack__"):
                return func(_demand(name, args[:1])[0].held.part.clone(), *args[1:], **kwargs or {})
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                return _assign(*args)
            if name == "__setitem__" and _fills_a_mask(*args):
                return args[0].masked_fill_(*args[1:])
            result = func(*args, **kwargs or {})
            if name == "isfinite" and _is_shard(result):  # torch breaks it up before the dispatch
                result.held.known = _from_norm(name, args[0].held.known)
            return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in ("detach", "alias"):
            return MeanGrad(args[0].held, args[0])
        if name.endswith("_like") or name.startswith("new_"):
            like = args[0].held.part.new_empty_strided(args[0].shape, args[0].stride())
            return func(like, *args[1:], **kwargs)
        if name in READS and (result := READS[name](*args, **kwargs)) is not None:
            return result
        if written := _ours(kwargs.get("out", args[0] if name.endswith("_") else ())):
            if written[0].held.holders.read_only:
                raise RuntimeError(READ_ONLY.format("GradScaler" if name == UNSCALE else name))
            if make_whole := written[0].held.holders.make_whole:
                make_whole()  # or the ranks could be gathered on either side of the change
        if name == UNSCALE:
            return _unscale(func, *args)
        grads = [grad for arg in (*args, *kwargs.values()) for grad in _ours(arg)]
        if _is_elementwise(_stem(name)) and any(grad.held.shard for grad in grads):
            return _elementwise(func, name, args, kwargs)
        return _on_wholes(func, args, kwargs, _demand(name, grads), written)


private.support_foreach(MeanGrad)


def _ours(arg: Any) -> list[MeanGrad]:
    return [t for t in (arg if isinstance(arg, list) else [arg]) if type(t) is MeanGrad]


def _is_shard(value: Any) -> bool:
    return type(value) is MeanGrad and value.held.shard is not None


def unwrapped(tree: Any) -> Any:
    if isinstance(tree, (list, tuple)):
        return [unwrapped(item) for item in tree]
    if isinstance(tree, dict):
        return {key: unwrapped(value) for key, value in tree.items()}
    return tree.held.part if type(tree) is MeanGrad else tree


def _demand(name: str, grads: Sequence[MeanGrad]) -> Sequence[MeanGrad]:
    """Returns them once they are whole."""
    for grad in grads:
        if grad.held.shard and grad.held.holders.make_whole:
            grad.held.holders.make_whole()
        if grad.held.shard:
            raise RuntimeError(NOT_WHOLE.format(name))
    return grads


def _for_all_ranks(grads: Sequence[Any]) -> Sequence[Any]:
    """Before a collective on those of them that are still shards."""
    if first := next((grad.held for grad in grads if _is_shard(grad)), None):
        if first.holders.make_whole:
            first.holders.make_whole()
        else:
            checks.meet(first.part.device, first.holders.group, reading=True)
    return grads


def _assign(grad: Tensor, value: Tensor) -> None:
    if type(grad) is not MeanGrad:  # a plain tensor would take a wrapper's missing memory
        grad.data = _demand("assigning it to .data", _ours(value))[0].held.part.clone()
    elif (value.shape, value.dtype, value.device) != (grad.shape, grad.dtype, grad.device):
        raise RuntimeError(NOT_WHOLE.format("a change of its shape, dtype or device"))
    elif getattr(value, "held", None) is not (held := grad.held):
        if held.shard and not held.holders.read_only and not held.holders.make_whole:
            grad.held = replace(held, part=held.part.clone())  # an earlier `.data` keeps its values
        grad.copy_(value)


def _fills_a_mask(target: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.shape == target.shape and not getattr(value, "ndim", 0)


def _on_wholes(
    func: Any, args: Any, kwargs: dict, grads: Sequence[MeanGrad], written: Sequence[MeanGrad]
) -> Any:
    result = func(*unwrapped(args), **unwrapped(kwargs))
    for grad in grads if func.is_view else written:
        grad.held.known = {}
    if written:
        return None if result is None else kwargs.get("out", args[0])
    if func.is_view and (holders := grads[0].held.holders).read_only:
        return private.map_tensors(lambda v: MeanGrad(Held(v, None, holders, {}), v), result)
    return result


# Elementwise operations


def _stem(name: str) -> str:
    return name.removeprefix("_foreach_").removesuffix("_")


@functools.cache
def _is_elementwise(stem: str) -> bool:
    op = getattr(torch.ops.aten, stem, None)
    tagged = op and any(torch.Tag.pointwise in getattr(op, form).tags for form in op.overloads())
    return stem in ELEMENTWISE or (bool(tagged) and stem not in NOT_ELEMENTWISE)


def _elementwise(func: Any, name: str, args: Any, kwargs: dict) -> Any:
    """An operation on single tensors counts as one on lists of one."""
    many, stem = name.startswith("_foreach_"), _stem(name)

    def column(arg: Any) -> list[Any] | None:
        if many:
            return arg if isinstance(arg, list) and isinstance(arg[0], Tensor) else None
        return [arg] if isinstance(arg, Tensor) else None

    columns = [c for arg in (*args, *kwargs.values()) if (c := column(arg))]
    leads = [next(filter(_is_shard, row), None) for row in zip(*columns)]
    targets = column(kwargs.get("out", args[0] if name.endswith("_") else None))
    held = next(lead.held for lead in leads if lead is not None)
    moved = kwargs.get("device") not in (None, held.part.device)
    try:
        if moved or not all(a is None or _is_shard(b) for a, b in zip(leads, targets or ())):
            raise LookupError

        def local(arg: Any) -> Any:
            if (tensors := column(arg)) is None:
                return arg if many and not _ours(arg) else _part(arg, None)
            return list(map(_part, tensors, leads)) if many else _part(arg, leads[0])

        parts = list(map(local, args)), {key: local(value) for key, value in kwargs.items()}
    except LookupError:
        grads = _demand(name, [grad for c in (*columns, *args) for grad in _ours(c)])
        return _on_wholes(func, args, kwargs, grads, _ours(targets))
    result = func(*parts[0], **parts[1])
    outputs = targets or [
        part if lead is None else MeanGrad(Held(part, lead.held.shard, held.holders, {}), lead)
        for part, lead in zip(result if many else [result], leads)
    ]
    _carry_over(stem, args, kwargs, columns[0], outputs)
    if targets:
        return None if many else targets[0]
    if held.holders.make_whole:
        held.holders.derived += [
            (out.held, func, args, kwargs, i) for i, out in enumerate(outputs) if _is_shard(out)
        ]
    return outputs if many else outputs[0]


def _part(value: Any, lead: MeanGrad | None) -> Any:
    """The part of an operand that goes with `lead`'s shard. LookupError if there is none."""
    if value is lead:
        return unwrapped(value)
    shard = None if lead is None else lead.held.shard
    if _is_shard(value):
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
    pairs = [(a, b.held) for a, b in zip(inputs, outputs) if type(b) is MeanGrad]
    factor = _factor(stem, args, kwargs, pairs[0][1].part.dtype)
    scaled = []
    for source, new in pairs:
        old = source.held.known if type(source) is MeanGrad else {}
        if stem == "zero":
            new.known = {"zero": True, "norm": new.part.new_zeros((), dtype=torch.float64)}
        elif factor is not None and "norm" in old:
            new.known = {"norm": old["norm"] if source.held is new else old["norm"].clone()}
            scaled.append(new.known["norm"])
        elif stem in ("logical_not", "bitwise_not") and new.part.dtype == torch.bool:
            new.known = {NEGATED[key]: ~old[key] for key in NEGATED if key in old}
        elif stem == "pow" and type(args[1]) in (int, float) and args[1] == 2:
            new.known = {} if new.part.is_complex() else _from_norm("square", old)
        else:
            new.known = _from_norm(stem, old)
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


def _from_norm(name: str, known: dict[str, Any]) -> dict[str, Any]:
    if name not in FROM_NORM or "norm" not in known:
        return {}
    key, function = FROM_NORM[name]
    return {key: function(known["norm"])}


# Reductions


def _from_all_ranks(values: Tensor, held: Held) -> Tensor:
    """Stacked, so that each rank reduces them in the same way, and a NaN is not lost."""
    group = held.holders.group
    stack = values.new_empty(group.size(), *values.shape)
    private.all_gather(stack.view(-1), values.view(-1), group).wait()
    return stack


def _norms(grads: Sequence[Any], order: float) -> list[Tensor]:
    """Each one's, in fp64. Plain tensors may be among them."""
    known = [
        g.held.known.get("norm") if type(g) is MeanGrad and order == 2 else None for g in grads
    ]
    if not (missing := [i for i, norm in enumerate(known) if norm is None]):
        return known  # type: ignore[return-value]
    asked = _for_all_ranks([grads[i] for i in missing])
    # An empty shard has no infinity norm.
    parts = [
        part if part.numel() else part.new_full([1], math.inf if order < 0 else 0)
        for part in unwrapped(asked)
    ]
    # This norm is kept, and must tell an inf from a square that overflows.
    wide = torch.promote_types(parts[0].dtype, torch.float64 if order == 2 else torch.float32)
    own = list(torch.stack(torch._foreach_norm(parts, order, dtype=wide)).double().unbind())
    if spread := [j for j, grad in enumerate(asked) if _is_shard(grad)]:
        stack = _from_all_ranks(torch.stack([own[j] for j in spread]), asked[spread[0]].held)
        for j, norm in zip(spread, torch.linalg.vector_norm(stack, order or 1, dim=0).unbind()):
            own[j] = norm
            if order == 2:
                asked[j].held.known["norm"] = norm
    for i, norm in zip(missing, own):
        known[i] = norm
    return known  # type: ignore[return-value]


def _foreach_norm(grads: list[Any], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    parts = unwrapped(grads)
    if len({(part.dtype, part.device) for part in parts}) > 1:
        return [_foreach_norm([grad], ord, dtype)[0] for grad in grads]
    return list(torch.stack(_norms(grads, ord)).to((dtype or parts[0].dtype).to_real()).unbind())


def _vector_norm(
    grad: MeanGrad, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor | None:
    if dim and len(dim) < grad.dim():
        return None
    return _foreach_norm([grad], ord, dtype)[0].view([1] * grad.dim() * keepdim)


def _truth(name: str) -> Callable[..., Tensor | None]:
    def read(grad: MeanGrad, *dims: Any, **options: Any) -> Tensor | None:
        if dims or options:
            return None
        if name in grad.held.known:
            return grad.held.known[name].clone()
        held, reduce = _for_all_ranks([grad])[0].held, getattr(torch, name)
        own = reduce(held.part).bool()
        return reduce(_from_all_ranks(own.int(), held).bool()) if held.shard else own

    return read


def _sum(grad: MeanGrad, *dims: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if dims or options or "sum" not in grad.held.known:
        return None
    return grad.held.known["sum"].to(dtype or grad.dtype, copy=True)


def _unscale(func: Any, grads: list[Any], found_inf: Tensor, inverse: Tensor) -> None:
    """GradScaler's, with the verdict of the whole tensors."""
    ours = _ours(grads)
    norms = _norms(ours, 2)
    func(unwrapped(grads), found_inf, inverse)
    found_inf.masked_fill_(~torch.stack(norms).isfinite().all(), 1)
    torch._foreach_mul_(norms, inverse.double().reshape(()))
    for grad, norm in zip(ours, norms):
        grad.held.known = {"norm": norm} if grad.held.shard else {}


# Each returns None for a form that it cannot answer.
READS: dict[str, Callable[..., Any]] = {
    "_foreach_norm": _foreach_norm,
    "linalg_vector_norm": _vector_norm,
    "all": _truth("all"),
    "any": _truth("any"),
    "sum": _sum,
}
