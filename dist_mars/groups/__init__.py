"""Builds parameter groups from a model: each tensor's rule, decay and fused-weight splits."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, jit, nn

from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.groups.layout import is_bank, is_stack, is_transposed, layout_of
from dist_mars.groups.param_info import ParamInfo, unwrap, walk_params
from dist_mars.groups.roles import hidden_matrices, is_embedding_or_vector, is_unknown
from dist_mars.options import checked

Overrides = Mapping[str, Mapping[str, Any]]

# Keys of a group that schedulers and loggers read. Any other unknown key is taken for a typo.
_FOR_SCHEDULERS = re.compile(r"\w+_(scale|mult?|multiplier|lr|momentum)|name")
_ADAMW: dict[str, Any] = {"mars_type": "adamw"}
# None makes 1-D tensors follow the group's decay, whatever the constructor was given.
_NO_DECAY: dict[str, Any] = _ADAMW | {"weight_decay": 0.0, "weight_decay_1d": None}


class Choice(NamedTuple):
    """A trainable parameter, the options that suit it, and those that the user gave for it."""

    name: str
    param: Tensor
    hidden: bool
    unknown: bool  # a bare tensor that gets AdamW only because nothing says what it is
    transposed: bool
    options: dict[str, Any]
    override: dict[str, Any]


def param_groups(
    model: nn.Module, mars_type: str, *, overrides: Overrides | None = None
) -> list[dict[str, Any]]:
    """Returns groups for `Mars` or `ShardedMars`, one per set of options, in the model's order.

    Hidden matrices get `mars_type`, with the splits and stacks that can be confirmed. The rest
    gets `adamw`, and embeddings and 1-D tensors no decay. Frozen parameters are left out.
    docs/groups.md lists what is recognised.

    Args:
        model: the model, wrapped or not. Under FSDP2, call this after fully_shard.
        mars_type: the hidden matrices' rule, such as "normuon".
        overrides (default None): maps fnmatch patterns of names to options. A later one wins.

    Example:
        >>> groups = param_groups(model, "muon", overrides={"*.bias": {"lr": 1e-3}})
        >>> opt = Mars(groups, lr=0.016)
    """
    return merge_into_groups(
        (c, c.options | c.override) for c in choices(model, mars_type, overrides)
    )


def merge_into_groups(chosen: Iterable[tuple[Choice, dict[str, Any]]]) -> list[dict[str, Any]]:
    groups: dict[frozenset[Any], dict[str, Any]] = {}
    for choice, options in chosen:
        options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
        group = groups.setdefault(
            frozenset(options.items()), {"params": [], "param_names": [], **options}
        )
        group["params"].append(choice.param)
        group["param_names"].append(choice.name)
    return list(groups.values())


def choices(model: nn.Module, mars_type: str, overrides: Overrides | None) -> Iterator[Choice]:
    """Yields a Choice for each trainable parameter, in the model's order."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"groups are made from the model itself, not a {type(model).__name__}")
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides must be a dict of patterns, not a {type(overrides).__name__}")
    hidden = checked({"mars_type": mars_type})
    model = unwrap(model)
    infos = list(walk_params(model))
    if any(isinstance(info.module, jit.ScriptModule) for info in infos):
        raise TypeError("TorchScript hides the kinds of layers; call param_groups before scripting")
    chosen = _match_overrides(infos, overrides or {})
    stacks = {p.param for p in infos if chosen.get(p.param, {}).get("stacked", is_stack(p))}
    undecayed = {p.param for p in infos if is_embedding_or_vector(p)}
    # A bank holds the matrices of many blocks, and so lies outside them.
    matrices = hidden_matrices(model, infos, stacks) | (
        {p.param for p in infos if is_bank(p)} & stacks
    )

    first: dict[Tensor, ParamInfo] = {}
    for info in infos:
        if info.param.requires_grad:
            first.setdefault(info.param, info)
    for param, info in first.items():
        options = _NO_DECAY if param in undecayed else hidden if param in matrices else _ADAMW
        is_hidden, override = options is hidden, chosen.get(param, {})
        if not is_elementwise((options | override)["mars_type"]):
            options = layout_of(info, param in stacks) | options
        transposed = param.ndim > 1 and is_transposed(info)
        unknown = not is_hidden and "mars_type" not in override and is_unknown(info)
        yield Choice(info.name, param, is_hidden, unknown, transposed, options, override)


def check_only_hidden(model: nn.Module, groups: list[dict[str, Any]], cls: str) -> None:
    """Raises if a matrix type has an embedding or a head of `model`."""
    rules = {param: group["mars_type"] for group in groups for param in group["params"]}
    for choice in choices(model, "muon", None):
        rule = rules.get(choice.param, "adamw")
        if choice.param.ndim > 1 and not choice.hidden and not is_elementwise(rule):
            raise ValueError(
                f"mars_type={rule!r} would orthogonalise {choice.name}, which is no hidden matrix: "
                f"these groups only tell weight decay apart. Use {cls}.for_model(model, lr), or "
                "give the Hugging Face Trainer dist_mars.integrations.huggingface.MarsRecipe."
            )


def _match_overrides(infos: list[ParamInfo], overrides: Overrides) -> dict[Tensor, dict[str, Any]]:
    chosen: dict[Tensor, dict[str, Any]] = {}
    for pattern, given in overrides.items():
        if not isinstance(given, Mapping):
            raise TypeError(f"the override {pattern!r} must be a dict of options, not {given!r}")
        options = checked(given) | {k: v for k, v in given.items() if _FOR_SCHEDULERS.fullmatch(k)}
        if unknown := [name for name in given if name not in options]:
            raise ValueError(f"the override {pattern!r} sets {unknown[0]!r}, which is no option")
        matched = [p.param for p in infos if fnmatchcase(p.name, pattern)]
        if not matched:
            examples = ", ".join(repr(p.name) for p in infos[:3])
            raise ValueError(
                f"the override {pattern!r} matches no parameter. A pattern must match a whole "
                f"name, without any wrapper's prefix, such as {examples}"
            )
        for param in matched:
            chosen[param] = chosen.get(param, {}) | options
    return chosen
