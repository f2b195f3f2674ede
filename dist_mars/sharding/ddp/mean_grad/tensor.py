"""A tensor that stands for the mean gradient, of which this rank holds one shard.

- The 2-norm, and the tests for inf and NaN, read a norm that was measured at the end of backward.
- An elementwise operation acts on the shard. Scaling scales that norm, and the others outdate it.
- Other norms, and an outdated one, take a collective.
- Anything else raises.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dist_mars.compat import patches, private
from dist_mars.mesh.shard import full_tensor
from dist_mars.sharding.ddp.mean_grad.elementwise import (
    base_name,
    clip,
    from_norm,
    is_elementwise,
    run_on_shards,
)
from dist_mars.sharding.ddp.mean_grad.local import (
    NOT_FULL,
    GradWrapper,
    before_collective,
    before_writing,
    is_sharded,
    require_full,
    run_on_full,
    unwrap,
    wrappers_in,
)
from dist_mars.sharding.ddp.mean_grad.reductions import READS, foreach_norm, unscale

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
CLIPS = {"_foreach_mul_", "_foreach_clamp_min_", "_foreach_clamp_max_"}


class MeanGrad(GradWrapper):
    """Stands for the mean gradient in `.grad`, with the operations listed above."""

    def full_tensor(self) -> Tensor:
        """Returns a plain copy of the full gradient. Call it on every rank."""
        before_collective([self])
        local = self.local
        return (
            local.tensor if local.shard is None else full_tensor(local.shard.wrap(local.tensor))
        ).clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"MeanGrad(shape={tuple(self.shape)}, this rank's shard={self.local.tensor!r})"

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
                    require_full(name, args[:1])[0].local.tensor.clone(), *args[1:], **kwargs or {}
                )
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                return _assign(*args)
            if name == "__setitem__" and _fills_a_mask(*args):
                return args[0].masked_fill_(*args[1:])
            result = func(*args, **kwargs or {})
            if name == "isfinite" and is_sharded(result):  # torch breaks it up before the dispatch
                result.local.cached = from_norm(name, args[0].local.cached)
            return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in ("detach", "alias"):
            with torch.inference_mode(args[0].is_inference()):
                return MeanGrad(args[0].local, args[0])
        # In that mode torch leaves it to us to break up a composite operation.
        if torch.is_inference_mode_enabled() and private.is_composite(func):
            return func.decompose(*args, **kwargs)
        if name.endswith("_like") or name.startswith("new_"):
            like = args[0].local.tensor.new_empty_strided(args[0].shape, args[0].stride())
            return func(like, *args[1:], **kwargs)
        if name in READS and (result := READS[name](*args, **kwargs)) is not None:
            return result
        if written := wrappers_in(kwargs.get("out", args[0] if name.endswith("_") else ())):
            before_writing(
                "GradScaler" if name == UNSCALE else name, [grad.local for grad in written]
            )
        if name == UNSCALE:
            return unscale(func, *args)
        grads = [grad for arg in (*args, *kwargs.values()) for grad in wrappers_in(arg)]
        if is_elementwise(base_name(name)) and any(grad.local.shard for grad in grads):
            return run_on_shards(func, name, args, kwargs)
        return run_on_full(func, args, kwargs, require_full(name, grads), written)


patches.support_foreach(MeanGrad)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (type(value) is Tensor and not value.dim())


def _assign(grad: Tensor, value: Tensor) -> None:
    """Runs `grad.data = value`, which is also how a module casts and moves its gradients."""
    if not isinstance(grad, MeanGrad):  # a plain tensor would take a wrapper's missing memory
        (full,) = require_full("assigning it to .data", wrappers_in(value))
        grad.data = full.local.tensor.clone()
        return
    if getattr(value, "local", None) is (local := grad.local):
        return
    before_writing("assigning to .data", [local])
    if isinstance(value, MeanGrad) and local.shard and value.shape == grad.shape:
        Tensor.data.__set__(grad, value)  # type: ignore[attr-defined]
        grad.local, value.local.is_copy = value.local, local.is_copy
    elif (value.shape, value.dtype, value.device) == (grad.shape, grad.dtype, grad.device):
        if local.shard:  # an earlier `.data` keeps its values
            grad.local = replace(local, tensor=local.tensor.clone())
        grad.copy_(value)
    elif local.shard:
        raise RuntimeError(NOT_FULL.format("a change of its shape, dtype or device"))
    else:
        local.set_full(unwrap(value))
        Tensor.data.__set__(grad, MeanGrad(local, value))  # type: ignore[attr-defined]


def _fills_a_mask(target: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.shape == target.shape and not getattr(value, "ndim", 0)
