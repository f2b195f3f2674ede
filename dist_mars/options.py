"""Declares the optimizer's options and validates their values."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

MARS_TYPES = ("adamw", "lion", "adamax", "shampoo", "muon", "normuon")

# These say how a step runs, not what it computes, so a checkpoint never overrides them.
EXECUTION_OPTIONS = ("foreach", "fused", "capturable", "differentiable", "state_dtype")

# With differentiable=True, autograd can reach these.
_DIFFERENTIABLE = (
    "betas", "eps", "weight_decay", "gamma", "lr_1d_factor", "betas_1d", "weight_decay_1d",
)  # fmt: skip

_LAST_GRAD_OPTIONS = ("exact", "clip_threshold", "gamma", "mars_type", "optimize_1d")


class Options(NamedTuple):
    """One group's options, in a form that TorchScript can hold. Add new ones last, for pickles."""

    lr: float = 3e-3  # or, outside TorchScript, a 0-dim tensor
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0.0
    gamma: float = 0.025
    mars_type: str = "adamw"
    optimize_1d: bool = False
    lr_1d_factor: float = 1.0
    betas_1d: tuple[float, float] | None = None
    caution: bool = False
    weight_decay_1d: float | None = None
    clip_threshold: float | None = 1.0
    correct_first_step: bool = False
    amsgrad: bool = False
    maximize: bool = False
    decoupled_weight_decay: bool = True
    max_grad_norm: float | None = None
    skip_nonfinite: bool = False
    foreach: bool | None = None
    fused: bool | None = None
    state_dtype: torch.dtype | None = None
    stacked: bool = False
    split_sizes: int | list[int] | None = None
    split_dim: int = 0
    ns_steps: int = 5
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    cautious_decay: bool = False
    keep_last_grad: bool = True
    transposed: bool = False


# The defaults of Mars: those above, and three options that a functional optimizer cannot have.
DEFAULTS = Options._field_defaults | dict.fromkeys(("capturable", "differentiable", "exact"), False)
# The options that came later than stored format 1, with their defaults. A group may lack them.
LATER_OPTIONS = {key: DEFAULTS[key] for key in Options._fields[Options._fields.index("stacked") :]}


def with_options(constructor: F) -> F:
    """Replaces *args and **options in `constructor`'s signature with the actual options."""
    Argument, num_positional = inspect.Parameter, Options._fields.index("caution") + 1
    own = inspect.signature(constructor).parameters.values()
    arguments = [a for a in own if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
    for i, (name, default) in enumerate(DEFAULTS.items()):
        kind = Argument.POSITIONAL_OR_KEYWORD if i < num_positional else Argument.KEYWORD_ONLY
        arguments.append(Argument(name, kind, default=default))
    constructor.__signature__ = inspect.Signature(sorted(arguments, key=lambda a: a.kind))  # type: ignore[attr-defined]
    return constructor


def read_options(group: Mapping[str, Any]) -> Options:
    """Validates a group's options. Tensors become floats, unless a step can use the tensor."""
    values = LATER_OPTIONS | checked(group)
    _check_keep_last_grad(values)
    floats = as_floats({name: value for name, value in values.items() if name != "lr"})
    for name in "lr", *(_DIFFERENTIABLE if values.get("differentiable") else ()):
        floats[name] = _map_tensors(values[name], lambda tensor: tensor.reshape(()))
    return Options(*(floats[name] for name in Options._fields))


def as_floats(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _map_tensors(value, lambda t: t.item()) for name, value in values.items()}


def _map_tensors(value: Any, convert: Callable[[Tensor], Any]) -> Any:
    if type(value) is tuple:
        return tuple(_map_tensors(item, convert) for item in value)
    return convert(value) if isinstance(value, Tensor) else value


def validate_new_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """Validates a new group. As in torch, lr may go negative later: schedulers reach -1e-20."""
    values = checked(group)
    _check_keep_last_grad(values)
    if getattr(group["lr"], "is_cpu", True):
        _non_negative("lr", group["lr"])
    if values.get("cautious_decay") and not values["decoupled_weight_decay"]:
        raise ValueError("cautious_decay acts on decoupled decay; set decoupled_weight_decay=True")
    return values


def checked(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options in `group` as plain values or tensors, or raises ValueError."""
    values = {name: check(name, group[name]) for name, check in _CHECKS.items() if name in group}
    if values.get("fused") and values.get("foreach"):
        raise ValueError("`fused` and `foreach` cannot be `True` together.")
    for name in ("fused", "foreach"):
        if values.get("differentiable") and values.get(name):
            raise ValueError(f"`{name}` does not support `differentiable`; leave it at None.")
    if values.get("differentiable") and (values.get("exact") or values.get("state_dtype")):
        raise ValueError("`differentiable` cannot be combined with `exact` or `state_dtype`.")
    return values


def option_needing_last_grad(group: Mapping[str, Any]) -> str | None:
    """Returns the option that rules out keep_last_grad=False, if there is one."""
    o = as_floats(checked({k: group.get(k, DEFAULTS[k]) for k in _LAST_GRAD_OPTIONS}))
    if o["exact"]:
        return "exact=True"
    if o["clip_threshold"] is not None and o["clip_threshold"] < math.inf:
        return f"clip_threshold={o['clip_threshold']}"
    if o["gamma"] and o["mars_type"] in ("adamw", "adamax"):
        return f"mars_type={o['mars_type']!r} at gamma={o['gamma']}"
    if o["gamma"] and o["optimize_1d"] and o["mars_type"] != "lion":
        return f"optimize_1d=True at gamma={o['gamma']}"
    return None


def _check_keep_last_grad(group: Mapping[str, Any]) -> None:
    if not group.get("keep_last_grad", True) and (reader := option_needing_last_grad(group)):
        raise ValueError(
            f"keep_last_grad=False cannot be combined with {reader}. It needs clip_threshold=None, "
            "and a matrix type, lion or gamma=0."
        )


def check_no_global_options(group: Mapping[str, Any]) -> None:
    for name in ("max_grad_norm", "exact"):
        if group.get(name):
            raise ValueError(
                f"{name} needs the whole model, but torch's wrappers, such as "
                "ZeroRedundancyOptimizer, give each optimizer a part of it. Use ShardedMars"
                + (", or clip_grad_norm_ before step()." if name == "max_grad_norm" else ".")
            )


def _number(value: Any) -> float:
    """Converts to a float. Anything but one real number gives NaN, which fails every check."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        return float(value.detach()) if value.numel() == 1 else math.nan
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


def _keep_tensor(value: Any, number: float) -> Any:
    """Returns `number`, or `value` if it is a tensor, so that steps see in-place changes."""
    return value if isinstance(value, Tensor) else number


def _non_negative(name: str, value: Any) -> float:
    if not 0.0 <= (number := _number(value)) < math.inf:
        label = {"lr": "learning rate", "eps": "epsilon value"}.get(name, f"{name} value")
        raise ValueError(f"Invalid {label}: {value!r} ({name} must be a finite number >= 0)")
    return _keep_tensor(value, number)


def _learning_rate(name: str, value: Any) -> float | Tensor:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Tensor lr must be 1-element, not of shape {tuple(value.shape)}")
    if not getattr(value, "is_cpu", True):  # reading one on a GPU would stall the step
        return value
    if not math.isfinite(number := _number(value)):
        raise ValueError(f"Invalid learning rate: {value!r} ({name} must be a finite number)")
    return _keep_tensor(value, number)


def _limit(name: str, value: Any) -> float:
    if not (number := _number(value)) > 0.0:
        raise ValueError(f"Invalid {name} value: {value!r} (must be above 0, or None for no limit)")
    return _keep_tensor(value, number)


def _betas(name: str, value: Any) -> tuple[float, float]:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(f"Invalid {name}: {value!r} (must be two numbers)")
    first, second = map(_number, value)
    for index, beta in enumerate((first, second)):
        if not 0.0 <= beta < 1.0:
            raise ValueError(
                f"Invalid beta parameter at index {index}: {value[index]!r} "
                f"({name} must lie in [0, 1))"
            )
    return _keep_tensor(value[0], first), _keep_tensor(value[1], second)


def _mars_type(name: str, value: Any) -> str:
    short = value.lower().removeprefix("mars-") if isinstance(value, str) else None
    if short == "m":
        return "muon"
    if short not in MARS_TYPES:
        raise ValueError(f"Invalid {name}: {value!r} (choose from {', '.join(MARS_TYPES)})")
    return str(short)


def _to_python(value: Any) -> Any:
    """Converts a tensor or an array to Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def _flag(name: str, value: Any) -> bool:
    if _to_python(value) not in (True, False, [True], [False]):
        raise ValueError(f"Invalid {name} value: {value!r} (must be True or False)")
    return bool(value)


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _split_sizes(name: str, value: Any) -> int | list[int]:
    value = _to_python(value)
    if _is_count(value, 1):
        return int(value)
    if not isinstance(value, Sequence) or not value or not all(_is_count(n, 1) for n in value):
        raise ValueError(f"Invalid {name}: {value!r} (must be a size above 0, or a list of such)")
    return list(map(int, value))


def _split_dim(name: str, value: Any) -> int:
    if not _is_count(value, -2) or value > 1:
        raise ValueError(f"Invalid {name}: {value!r} (0 cuts a matrix's rows, and 1 its columns)")
    return int(value) % 2


def _ns_steps(name: str, value: Any) -> int:
    if not _is_count(value, 0) or value > 99:
        raise ValueError(f"Invalid {name}: {value!r} (must be a whole number from 0 to 99)")
    return int(value)


def _ns_coefficients(name: str, value: Any) -> tuple[float, ...]:
    numbers = tuple(map(_number, value)) if isinstance(_to_python(value), Sequence) else ()
    if len(numbers) != 3 or not all(map(math.isfinite, numbers)):
        raise ValueError(f"Invalid {name}: {value!r} (must be three finite numbers)")
    return numbers


def _state_dtype(name: str, value: Any) -> torch.dtype:
    dtype = {"bfloat16": torch.bfloat16, "int8": torch.int8}.get(str(value).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"Invalid {name}: {value!r} (must be None, torch.bfloat16 or torch.int8)")
    return dtype


def _optional(check: Any) -> Any:
    return lambda name, value: None if value is None else check(name, value)


# Any option that is not listed is a flag. The order, that of DEFAULTS, reaches checkpoints.
_CHECKS: dict[str, Callable[[str, Any], Any]] = dict.fromkeys(DEFAULTS, _flag) | {
    "lr": _learning_rate,
    "betas": _betas,
    "eps": _non_negative,
    "weight_decay": _non_negative,
    "gamma": _non_negative,
    "mars_type": _mars_type,
    "lr_1d_factor": _non_negative,
    "betas_1d": _optional(_betas),
    "weight_decay_1d": _optional(_non_negative),
    "clip_threshold": _optional(_limit),
    "max_grad_norm": _optional(_limit),
    "foreach": _optional(_flag),
    "fused": _optional(_flag),
    "state_dtype": _optional(_state_dtype),
    "split_sizes": _optional(_split_sizes),
    "split_dim": _split_dim,
    "ns_steps": _ns_steps,
    "ns_coefficients": _ns_coefficients,
}
