"""Reads a state dict into new groups and state, touching nothing that is live."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor

from dist_mars.algorithm.state import (
    COLUMN_OF,
    FIRST_MOMENTS,
    QUANTIZED_DTYPES,
    SINGLE_BUFFER_KEYS,
    kernel_key,
    unquantized_key,
)
from dist_mars.engine.settings import Settings
from dist_mars.engine.shard import Shard
from dist_mars.options import EXECUTION_OPTIONS, LATER_OPTIONS, checked, option_needing_last_grad
from dist_mars.state_dict.convert import convert_entry, is_sharded_differently
from dist_mars.state_dict.format import upgraded, version_for
from dist_mars.state_dict.names import paired
from dist_mars.state_dict.torch_optim import (
    SECOND_MOMENTS,
    rule_of,
    translated_entry,
    translated_group,
)

Group = dict[str, Any]

BY_NAME = (
    "Groups may differ only where both sides name the same parameters, as an optimizer built on "
    "model.named_parameters() does, and as get_optimizer_state_dict(model, optimizer) does for any."
)


def arranged(live: Sequence[Group], stored: Mapping[str, Any]) -> tuple[list[Group], Group]:
    """Returns the live groups and the state dict, with their tensors in one order."""
    for key in ("state", "param_groups"):
        if key not in stored:
            raise ValueError(f"this is not an optimizer's state dict: it has no {key!r}")
    groups, theirs = paired(live, stored)
    return groups, {**stored, "param_groups": theirs}


def merged_groups(live: Sequence[Group], stored: Mapping[str, Any]) -> list[Group]:
    """Returns the live groups with the stored options. One that was not stored stays as it is."""
    written_groups = [upgraded(g) if "format_version" in g else g for g in stored["param_groups"]]
    if len(written_groups) != len(live):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(written_groups)}, not {len(live)}. {BY_NAME}"
        )
    groups = []
    for index, (ours, theirs) in enumerate(zip(live, written_groups)):
        if len(ours["params"]) != len(theirs["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {index} has {len(theirs['params'])} parameters, "
                f"not {len(ours['params'])}. {BY_NAME}"
            )
        kept = {k: ours[k] for k in ("params", "param_names", *EXECUTION_OPTIONS) if k in ours}
        kept["keep_last_grad"] = ours.get("keep_last_grad", True)
        if (written := stored["param_groups"][index]).get("format_version") == 2:
            if version_for(written) == 1:
                raise ValueError(
                    f"group {index} was saved with one of {', '.join(LATER_OPTIONS)}. dcp.load "
                    "reads these only where they are set, so build the optimizer as before"
                )
        elif rule_of(theirs):
            theirs = translated_group(theirs, ours)
        # The next step checks the learning rate, which may never be used.
        options = checked({key: value for key, value in theirs.items() if key != "lr"})
        groups.append(ours | deepcopy({**theirs, **options}) | kept)
        if not kept["keep_last_grad"] and (reader := option_needing_last_grad(groups[-1])):
            warnings.warn(
                f"group {index} was stored with {reader}, so it now has keep_last_grad=True",
                stacklevel=2,
            )
            groups[-1]["keep_last_grad"] = True
    return groups


def loaded_state(
    groups: Sequence[Group],
    stored: Mapping[str, Any],
    settings: Settings,
    shard_of: Callable[[Tensor, bool], Shard],
    live: Mapping[Tensor, Mapping[str, Any]],
) -> dict[Any, Any]:
    """Returns the stored entries, converted for this rank and keyed by parameter."""
    entries, state = dict(stored["state"]), {}
    for index, (group, theirs) in enumerate(zip(groups, stored["param_groups"])):
        for param, key in zip(group["params"], theirs["params"]):
            entry = entries.pop(key if key in entries else str(key), {})  # DCP's keys are text
            if entry is not None and len(entry) == 0:
                continue
            shard = shard_of(param, settings.quantizes_state(param, index))
            buffers = settings.buffers(shard, index)
            try:
                entry = _as_stored(entry or {}, live.get(param, {}))
                entry = dict(translated_entry(entry)) if rule_of(theirs) else entry
                if is_sharded_differently(entry, shard):  # the caller reshards it afterwards
                    state[param] = entry
                    continue
                needed = {unquantized_key(kernel_key(b.key)) for b in buffers if b.must_be_stored}
                present = {
                    unquantized_key(kernel_key(key)) for key in entry if isinstance(key, str)
                }
                missing = {"step", *needed} - present
                # For one of torch's optimizers, buffers that only MARS has are created. Other
                # optimizers have such groups too, so the entry must have that rule's buffers.
                proof = {"step", "exp_avg", SECOND_MOMENTS.get(rule_of(theirs), "exp_avg")}
                if rule_of(theirs) and proof <= present:
                    missing = set()
                elif "format_version" in theirs and not upgraded(theirs)["keep_last_grad"]:
                    missing -= {"last_grad"}
                if missing:
                    raise ValueError(f"it lacks {', '.join(sorted(missing))}")
                # torch.distributed.checkpoint loads in place and hands our own tensors back.
                ours = all(entry.get(name) is live.get(param, {}).get(name) for name in COLUMN_OF)
                state[param] = convert_entry(entry, shard, buffers, copy=not ours)
            except ValueError as error:
                raise ValueError(f"cannot load the state of parameter {key!r}: {error}") from None
    return state | entries  # torch keeps state that belongs to no parameter, too


def _as_stored(entry: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """Drops what set_state_dict adds for live buffers that the checkpoint has in another form."""
    kept = {k: v for k, v in entry.items() if k not in COLUMN_OF or not isinstance(v, dict)}
    forms = [key for key in FIRST_MOMENTS if key in kept]
    if len(forms) < 2:
        return kept
    first, *more = [key for key in forms if kept[key] is not live.get(key)]
    if more:
        raise ValueError(f"it has both {first} and {more[0]}")
    other = {"exp_avg", "last_grad"} if first in SINGLE_BUFFER_KEYS else {"momentum"}
    moments = [key for key in COLUMN_OF if unquantized_key(key) + "_codes" in QUANTIZED_DTYPES]
    converted = {key for key in moments if (key in QUANTIZED_DTYPES) != (first in QUANTIZED_DTYPES)}
    stale = converted | {key for key in moments if unquantized_key(key) in other}
    return {key: value for key, value in kept.items() if key not in stale}


def describe(loaded: tuple[Sequence[Group], Mapping[Any, Any]]) -> list[str]:
    """Lists what must be the same on all ranks that load shards of one state."""
    groups, state = loaded
    params = (param for group in groups for param in group["params"])
    return [
        f"step {int(state[param]['step'])} for parameter {i}"
        if param in state
        else f"no state for parameter {i}"
        for i, param in enumerate(params)
    ]
