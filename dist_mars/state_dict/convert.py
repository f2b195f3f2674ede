"""Converts a parameter's state to the buffers, dtypes and sharding that its step needs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.algorithm.clip import no_gradient
from dist_mars.algorithm.precision import rounding_noise
from dist_mars.algorithm.quantization import dequantize, quantize
from dist_mars.algorithm.state import (
    COLUMN_OF,
    FIRST_MOMENTS,
    QUANTIZED_DTYPES,
    SINGLE_BUFFER_KEYS,
    Buffer,
    kernel_key,
    new_step,
    second_moment_keys,
    unquantized_key,
)
from dist_mars.compat import private
from dist_mars.engine.plan import Entries
from dist_mars.engine.shard import Shard
from dist_mars.primitives.blocks import row_dim, scales_shape
from dist_mars.primitives.strides import as_real, same_layout


def convert_in_place(entries: Entries, shard: Shard, buffers: list[Buffer], position: int) -> None:
    """Creates the parameter's entry, or converts it in place."""
    try:
        new = convert_entry(entries.get(shard.param, {}), shard, buffers)
    except ValueError as error:
        raise ValueError(f"the state of parameter {position}: {error}") from None
    entry = entries.setdefault(shard.param, {})
    entry.clear()
    entry.update(new)


def convert_entry(
    entry: Mapping[str, Any], shard: Shard, buffers: Sequence[Buffer], copy: bool = False
) -> dict[str, Any]:
    """Returns `entry` with `buffers`, laid out like the weight. Creates those that are missing.

    State arrives in any form: timm's, a wrapper's, or our own from before the model moved.
    """
    was_single_buffer = not SINGLE_BUFFER_KEYS.isdisjoint(entry)
    entry = {
        kernel_key(key) if key in SINGLE_BUFFER_KEYS else key: value for key, value in entry.items()
    }
    present = {unquantized_key(key) for key in entry if key in COLUMN_OF}
    shares = [buffer.grad_share for buffer in buffers if buffer.key in SINGLE_BUFFER_KEYS]
    if shares and "exp_avg" in present and not was_single_buffer:
        entry = _as_single_buffer(entry, shard, shares[0], known="last_grad" in present)
    keys = {kernel_key(buffer.key): buffer.key for buffer in buffers}
    result = _convert_buffers(
        entry, shard, [b._replace(key=k) for k, b in zip(keys, buffers)], copy
    )
    # A new last_grad is marked as unknown. Zeros are right in two cases: beside a former
    # `momentum`, and for a vector when optimize_1d is switched on in mid-run.
    is_new = "last_grad" in set(map(unquantized_key, keys)) - present
    is_zero = was_single_buffer or (shard.param.ndim < 2 and not copy)  # a load copies
    if is_new and not is_zero and "exp_avg" in present and result["step"] > 0:
        _forget_last_grad(result)
    return {keys.get(key, key): value for key, value in result.items()}


def _as_single_buffer(
    entry: Mapping[str, Any], shard: Shard, gamma: float, known: bool
) -> dict[str, Any]:
    """Subtracts gamma * last_grad from exp_avg. If last_grad is unknown, exp_avg stands in."""
    dtype = torch.promote_types(shard.param.dtype, torch.float32)
    keys = ["exp_avg", "last_grad"][: 1 + known]
    plain = _convert_buffers(
        entry, shard, [Buffer(key, dtype, True, "") for key in keys], copy=True
    )
    m, last = (as_real(private.local(plain[key])) for key in (keys[0], keys[-1]))
    m -= gamma * torch.where(last == no_gradient(), m, last)
    kept = {key: value for key, value in entry.items() if key not in QUANTIZED_DTYPES}
    return kept | {"exp_avg": plain["exp_avg"]}


def _forget_last_grad(entry: Mapping[str, Tensor]) -> None:
    if "last_grad_codes" in entry:
        private.local(entry["last_grad_codes"]).fill_(1)
    for key in entry.keys() & {"last_grad", "last_grad_scales"}:
        as_real(private.local(entry[key])).fill_(no_gradient())


def _convert_buffers(
    entry: Mapping[str, Any], shard: Shard, buffers: Sequence[Buffer], copy: bool = False
) -> dict[str, Any]:
    present = {unquantized_key(key) for key in entry if key in COLUMN_OF}
    if (
        "exp_avg" in present
        and {unquantized_key(buffer.key) for buffer in buffers}
        & set(second_moment_keys()) - present
    ):
        # An old momentum over a new second moment has no bound, so the tensor starts afresh.
        entry = {
            k: v for k, v in entry.items() if k == "remainder" or k not in ("step", *COLUMN_OF)
        }
    # Wrappers such as Lookahead keep their own keys beside ours.
    result = {name: value for name, value in entry.items() if name not in COLUMN_OF}
    step, fresh = entry.get("step", 0), new_step(shard.weight)
    if copy or not isinstance(step, Tensor) or not _alike(step, fresh):
        step = fresh.copy_(torch.as_tensor(step).reshape(()))
    result["step"] = step
    for key in _quantized_keys(entry):
        if getattr(entry[key], "dtype", None) != QUANTIZED_DTYPES[key]:
            raise ValueError(f"{key} has been cast: it must be a tensor of {QUANTIZED_DTYPES[key]}")
    if _quantized_keys(entry) != _quantized_keys(buffer.key for buffer in buffers):
        entry = _requantize(entry, shard, buffers, step)
    for buffer in buffers:
        own = shard if buffer.shape is None else shard.with_shape(buffer.shape, buffer.sharded_dims)
        try:
            result[buffer.key] = _buffer(entry.get(buffer.key), own, buffer, copy)
        except ValueError as error:
            raise ValueError(f"{buffer.key} {error}") from None
    return result


def _requantize(
    entry: Mapping[str, Any], shard: Shard, buffers: Sequence[Buffer], step: Tensor
) -> Mapping[str, Any]:
    """Returns `entry` quantized as `buffers` ask. The moments are quantized together."""
    if _quantized_keys(entry):
        entry = _dequantize_entry(entry)
    wanted = [unquantized_key(buffer.key) for buffer in buffers if buffer.key.endswith("_codes")]
    if not wanted or "exp_avg" not in entry:  # zeros need no quantizing
        return entry
    plain = _convert_buffers(entry, shard, [Buffer(key, torch.float32, True, "") for key in wanted])
    values = {key: private.local(plain[key]).contiguous() for key in wanted}
    noise = rounding_noise(values["exp_avg"], shard.place(quantized=True), step)
    if "exp_inf" in values:  # before a step it is 0, and the first moment is stored over it
        values["exp_inf"] = values["exp_inf"].clamp(min=2.0**-64)
    floor = 2.0**-5 if "exp_inf" in values else 2.0**-10  # low enough for any usual betas
    new = quantize(values, row_dim(list(shard.param.shape)), noise, floor)
    if "last_grad" in values:  # the mark for an unknown one must stay exact
        none = (values["last_grad"] == no_gradient()).all()
        new["last_grad_codes"].masked_fill_(none, 1)
        new["last_grad_scales"].masked_fill_(none, no_gradient())
    return dict(entry) | {
        b.key: shard.with_shape(b.shape, b.sharded_dims).wrap(new[b.key])
        for b in buffers
        if b.key in new and b.shape is not None
    }


def _buffer(value: Any, shard: Shard, buffer: Buffer, copy: bool) -> Tensor:
    dtype = buffer.dtype
    if value is None and buffer.starts_as_weight:
        return _buffer(shard.param.detach(), shard, buffer, copy=True)
    if value is None:
        return shard.wrap(torch.zeros_like(shard.weight, dtype=dtype))
    if not isinstance(value, Tensor):
        raise ValueError(f"is a {type(value).__name__}, not a tensor")
    if value.shape != shard.param.shape:
        raise ValueError(
            f"has shape {tuple(value.shape)}, but the parameter "
            f"{'has' if buffer.shape is None else 'and its options ask for'} "
            f"shape {tuple(shard.param.shape)}"
        )
    part = shard.local_shard(value)
    if not buffer.must_be_stored and part.is_floating_point() != dtype.is_floating_point:
        return _buffer(None, shard, buffer, copy)  # it belongs to the other 16-bit type
    fresh = torch.empty_like(shard.weight, dtype=dtype)
    # A slice of a full tensor is copied too, or it would keep the full one alive.
    if copy or not _alike(part, fresh) or isinstance(value, DTensor) != shard.is_distributed:
        return shard.wrap(fresh.copy_(part))
    return value if shard.is_wrapped(value) else shard.wrap(part)


def is_sharded_differently(entry: Mapping[str, Any], shard: Shard) -> bool:
    """Returns whether `entry` is this rank's, but has to be resharded for `shard`."""
    m: Any = next((entry[key] for key in FIRST_MOMENTS if key in entry), None)
    return shard.needs_resharding(m) and m.shape == shard.param.shape


def _alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and same_layout(a, b)


def _quantized_keys(keys: Iterable[str]) -> set[str]:
    return {key for key in keys if key in QUANTIZED_DTYPES}


def _dequantize_entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `entry` with fp32 buffers for its 8-bit ones, sharded as those are."""
    keys = _quantized_keys(entry)
    pairs = {
        unquantized_key(key) + end for key in (*keys, "exp_avg") for end in ("_codes", "_scales")
    }
    if pairs != keys:
        raise ValueError(f"it lacks {', '.join(sorted(pairs - keys))}")
    like = entry["exp_avg_codes"]
    for key in keys:
        shape = list(like.shape) if key.endswith("_codes") else scales_shape(list(like.shape))
        if list(entry[key].shape) != shape:
            raise ValueError(f"{key} has shape {tuple(entry[key].shape)}, not {tuple(shape)}")
    values = dequantize({key: private.local(entry[key]) for key in keys})
    result = {key: value for key, value in entry.items() if key not in keys}
    for key in map(unquantized_key, keys):
        result[key] = values[key]
        if isinstance(like, DTensor):
            result[key] = private.dtensor_around(
                values[key], like.device_mesh, like.placements, like
            )
    return result
