"""A tensor that stands for the mean gradient, of which this rank holds one shard.

- The 2-norm, and the tests for inf and NaN, read a norm that was added up at the end of backward.
- An elementwise operation acts on the shard. Scaling scales that norm, and the others outdate it.
- Other norms, and an outdated one, take a collective.
- Anything else raises.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dist_mars.compat import private
from dist_mars.mesh.shard import whole
from dist_mars.sharding.mean_grad.elementwise import (
    clip,
    from_norm,
    is_elementwise,
    on_shards,
    stem_of,
)
from dist_mars.sharding.mean_grad.held import (
    NOT_WHOLE,
    Holding,
    before_writing,
    for_all_ranks,
    is_shard,
    made_whole,
    on_wholes,
    ours_in,
    unwrapped,
)
from dist_mars.sharding.mean_grad.reductions import READS, foreach_norm, unscale

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
CLIPS = {"_foreach_mul_", "_foreach_clamp_min_", "_foreach_clamp_max_"}


class MeanGrad(Holding):
    def full_tensor(self) -> Tensor:
        """A plain copy of the whole gradient. Call it on every rank."""
        held = for_all_ranks([self])[0].held
        return (held.part if held.shard is None else whole(held.shard.wrap(held.part))).clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"MeanGrad(shape={tuple(self.shape)}, this rank's part={self.held.part!r})"

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        with private.plain_tensors():
            # What a clip calls goes past the dispatcher, which would cost as much again.
            if name == "_foreach_norm":
                return foreach_norm(*args, **kwargs or {})
            if name in CLIPS and not kwargs and _is_number(args[1]):
                return clip(func, name, args)
            if name in ("numpy", "tolist", "__array__", "__reduce_ex__", "__dlpack__"):
                return func(
                    made_whole(name, args[:1])[0].held.part.clone(), *args[1:], **kwargs or {}
                )
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                return _assign(*args)
            if name == "__setitem__" and _fills_a_mask(*args):
                return args[0].masked_fill_(*args[1:])
            result = func(*args, **kwargs or {})
            if name == "isfinite" and is_shard(result):  # torch breaks it up before the dispatch
                result.held.known = from_norm(name, args[0].held.known)
            return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in ("detach", "alias"):
            with torch.inference_mode(args[0].is_inference()):
                return MeanGrad(args[0].held, args[0])
        # In that mode torch leaves it to us to break up a composite operation.
        if torch.is_inference_mode_enabled() and private.is_composite(func):
            return func.decompose(*args, **kwargs)
        if name.endswith("_like") or name.startswith("new_"):
            like = args[0].held.part.new_empty_strided(args[0].shape, args[0].stride())
            return func(like, *args[1:], **kwargs)
        if name in READS and (result := READS[name](*args, **kwargs)) is not None:
            return result
        if written := ours_in(kwargs.get("out", args[0] if name.endswith("_") else ())):
            before_writing(
                "GradScaler" if name == UNSCALE else name, [grad.held for grad in written]
            )
        if name == UNSCALE:
            return unscale(func, *args)
        grads = [grad for arg in (*args, *kwargs.values()) for grad in ours_in(arg)]
        if is_elementwise(stem_of(name)) and any(grad.held.shard for grad in grads):
            return on_shards(func, name, args, kwargs)
        return on_wholes(func, args, kwargs, made_whole(name, grads), written)


private.support_foreach(MeanGrad)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (type(value) is Tensor and not value.dim())


def _assign(grad: Tensor, value: Tensor) -> None:
    """`grad.data = value`, which is also how a module casts and moves its gradients."""
    if not isinstance(grad, MeanGrad):  # a plain tensor would take a wrapper's missing memory
        grad.data = made_whole("assigning it to .data", ours_in(value))[0].held.part.clone()
        return
    if getattr(value, "held", None) is (held := grad.held):
        return
    before_writing("assigning to .data", [held])
    if isinstance(value, MeanGrad) and held.shard and value.shape == grad.shape:
        Tensor.data.__set__(grad, value)  # type: ignore[attr-defined]
        grad.held, value.held.is_copy = value.held, held.is_copy
    elif (value.shape, value.dtype, value.device) == (grad.shape, grad.dtype, grad.device):
        if held.shard:
            grad.held = replace(held, part=held.part.clone())  # an earlier `.data` keeps its values
        grad.copy_(value)
    elif held.shard:
        raise RuntimeError(NOT_WHOLE.format("a change of its shape, dtype or device"))
    else:
        held.become(unwrapped(value))
        Tensor.data.__set__(grad, MeanGrad(held, value))  # type: ignore[attr-defined]


def _fills_a_mask(target: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.shape == target.shape and not getattr(value, "ndim", 0)
