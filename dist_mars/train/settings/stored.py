"""Reads a stored run's config. A resumed run keeps it, except for what the user sets again."""

import os
from dataclasses import MISSING, fields, is_dataclass
from functools import reduce
from typing import Any

from dist_mars.train.errors import TrainError
from dist_mars.train.settings.schema import KINDS, Config

# What a run did before it had one of these keys, where that is not the dataclass's default.
# A key without a default was null.
WHEN_ABSENT = {
    "compile": False,
    "schedule.decay_fraction": 0.2,
    "data.text_field": None,
    "model.pretrained": True,
    "optimizer.decay_embeddings": True,
    "optimizer.auto_groups": False,
    "optimizer.split_fused": True,
    "optimizer.ns_steps": 5,
    "optimizer.ns_coefficients": [3.4445, -4.775, 2.0315],
    "optimizer.cautious_decay": False,
}
# These tell a group's built-in choices apart. The other values of a choice may change between
# releases, and it is still the choice that a stored run made.
CHOICE_KEYS = {
    "model": ("model.kind", "model.width", "model.pretrained"),
    "optimizer": ("optimizer.kind", "optimizer.mars_type", "optimizer.weight_decay_1d"),
    "strategy": ("strategy.name",),
}
# These describe the command or the machine, and the run folder may have moved to another.
NOT_INHERITED = {"run_dir", "nproc", "device", "data.cache_dir"}
ORIGINS = ("branch_from", "init_from")


def has_required_keys(stored: dict[str, Any]) -> bool:
    """Returns whether the keys that are read before the schema's check exist, with their types."""
    types = {"steps": int, "model.seq_len": int, "schedule.warmup_steps": int}
    types |= dict.fromkeys(("model.kind", "model.tokenizer", "schedule.decay"), str)  # type: ignore[arg-type]
    typed = all(type(stored.get(key)) is kind for key, kind in types.items())
    return typed and dotted(unflatten(stored)) == stored


def with_later_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored config with the keys that later releases added."""
    config = {key: WHEN_ABSENT.get(key, value) for key, value in _defaults(stored).items()} | stored
    if "strategy.compress" not in stored:  # in that release, false only cost memory
        config["strategy.shard_grads"] = True
    return config


def inherited(stored: dict[str, Any], typed: set[str]) -> dict[str, Any]:
    """Returns the stored values outside `typed`, the keys and groups that the user set again."""
    known = _defaults(stored)
    open_ended = "model." if stored.get("model.kind") == "custom" else "model.config."
    kept = {
        key: value
        for key, value in with_later_keys(stored).items()
        if (key in known or key.startswith(open_ended)) and not is_within(key, typed)
    }
    for key, value in kept.items():
        # transformers takes an attention implementation such as "org/repo" from the hub.
        hub_kernel = "_implementation" in key and "/" in repr(value)
        if hub_kernel or key.endswith("._target_") or "'_target_':" in repr(value):
            raise TrainError(
                f"the run has {key}={value}, and code that only a checkpoint names is never run; "
                "give the model as you did when the run began"
            )
    return kept


def same_path(one: Any, other: Any) -> bool:
    """Returns whether two values of a path key, which may be null, name the same place."""
    first, second = (x and os.path.realpath(os.path.expanduser(str(x))) for x in (one, other))
    return first == second


def is_within(key: str, groups: set[str]) -> bool:
    return any(f"{key}.".startswith(f"{group}.") for group in groups)


def dotted(tree: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{inner}": leaf for inner, leaf in dotted(value).items()})
        else:
            flat[key] = value
    return flat


def unflatten(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, last = key.split(".")
        reduce(lambda node, name: node.setdefault(name, {}), parents, tree)[last] = value
    return tree


def _defaults(stored: dict[str, Any], schema: Any = Config, prefix: str = "") -> dict[str, Any]:
    """Returns the default of every key that this kind of model and optimizer has."""
    flat = {}
    for field in fields(schema):
        key = prefix + field.name
        if is_dataclass(field.type):
            kind = KINDS.get(key, {}).get(stored.get(f"{key}.kind", ""), field.type)
            flat.update(_defaults(stored, kind, f"{key}."))
        elif field.default_factory is not MISSING:
            flat.update(dotted({key: field.default_factory()}))
        else:
            flat[key] = None if field.default is MISSING else field.default
    return flat
