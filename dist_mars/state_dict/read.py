"""Reads a state dict into new groups and state, touching nothing that is live."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.algorithm.state import (
    COLUMN_OF,
    FIRST_MOMENTS,
    QUANTIZED_DTYPES,
    SINGLE_BUFFER_KEYS,
    Buffer,
    kernel_key,
    unquantized_key,
)
from dist_mars.engine.plan import Entries
from dist_mars.engine.settings import Settings
from dist_mars.engine.shard import Shard
from dist_mars.options import EXECUTION_OPTIONS, LATER_OPTIONS, checked, option_needing_last_grad
from dist_mars.state_dict.convert import convert_entry, is_sharded_differently
from dist_mars.state_dict.format import is_quantized, upgraded, version_for
from dist_mars.state_dict.names import names_of, paired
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


@torch.inference_mode(False)
@torch.no_grad()
def read_state_dict(
    stored: Mapping[str, Any],
    live_groups: Sequence[Group],
    live_entries: Entries,
    settings_of: Callable[[Sequence[Group]], Settings],
    shard_of: Callable[[Tensor, bool], Shard],
) -> tuple[list[Group], Entries]:
    """Returns the groups and the entries that are to replace the live ones."""
    for key in ("state", "param_groups"):
        if key not in stored:
            raise ValueError(f"this is not an optimizer's state dict: it has no {key!r}")
    live_groups, stored_groups = paired(live_groups, stored)
    groups = _merge_groups(live_groups, stored_groups)
    settings, left, entries = settings_of(groups), dict(stored["state"]), {}
    for index, (group, stored_group) in enumerate(zip(groups, stored_groups)):
        for param, key in zip(group["params"], stored_group["params"]):
            entry = left.pop(key if key in left else str(key), {})  # DCP's keys are text
            if entry is not None and len(entry) == 0:
                continue
            shard = shard_of(param, settings.quantizes_state(param, index))
            buffers, live = settings.buffers(shard, index), live_entries.get(param, {})
            try:
                entries[param] = _read_entry(entry or {}, stored_group, live, shard, buffers)
            except ValueError as error:
                raise ValueError(f"cannot load the state of parameter {key!r}: {error}") from None
    return groups, entries | left  # torch keeps state that belongs to no parameter, too


def _merge_groups(live: Sequence[Group], stored: Sequence[Group]) -> list[Group]:
    """Returns the live groups with the stored options. One that was not stored stays as it is."""
    # First, so that a newer release's state is refused as such, whatever its groups are.
    current = [upgraded(group) if "format_version" in group else group for group in stored]
    if len(stored) != len(live):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(stored)}, not {len(live)}. {BY_NAME}"
        )
    groups = []
    for index, (ours, theirs, written) in enumerate(zip(live, current, stored)):
        if len(ours["params"]) != len(theirs["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {index} has {len(theirs['params'])} parameters, "
                f"not {len(ours['params'])}. {BY_NAME}"
            )
        kept = {k: ours[k] for k in ("params", "param_names", *EXECUTION_OPTIONS) if k in ours}
        kept["keep_last_grad"] = ours.get("keep_last_grad", True)
        if written.get("format_version") == 2:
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


def _read_entry(
    entry: Mapping[str, Any], group: Group, live: Mapping[str, Any], shard: Shard,
    buffers: Sequence[Buffer],
) -> dict[str, Any]:  # fmt: skip
    """Checks one entry of the stored `group`, and converts it for this rank."""
    entry, rule = _as_stored(entry, live), rule_of(group)
    entry = dict(translated_entry(entry)) if rule else entry
    needed = {unquantized_key(kernel_key(b.key)) for b in buffers if b.must_be_stored}
    present = {unquantized_key(kernel_key(key)) for key in entry if isinstance(key, str)}
    missing = {"step", *needed} - present
    # For one of torch's optimizers, buffers that only MARS has are created. Other optimizers have
    # such groups too, so the entry must have that rule's buffers.
    if rule and {"step", "exp_avg", SECOND_MOMENTS.get(rule, "exp_avg")} <= present:
        missing = set()
    elif "format_version" in group and not upgraded(group)["keep_last_grad"]:
        missing -= {"last_grad"}
    if missing:
        raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    if is_sharded_differently(entry, shard):
        # The optimizer reshards it once nothing can fail, so try the conversion on zeros now.
        zeros = {key: _full_zeros(value) for key, value in entry.items() if type(value) is DTensor}
        return entry | {"step": convert_entry(entry | zeros, shard, buffers, copy=True)["step"]}
    # torch.distributed.checkpoint loads in place and hands our own tensors back.
    is_live = all(entry.get(name) is live.get(name) for name in COLUMN_OF)
    return convert_entry(entry, shard, buffers, copy=not is_live)


def _full_zeros(sharded: DTensor) -> Tensor:
    """Returns zeros of the unsharded shape, in the memory of one element."""
    return sharded.to_local().new_zeros(()).expand(sharded.shape)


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


def changes_quantization(stored: Mapping[str, Any], live_groups: Sequence[Group]) -> bool:
    """Returns whether a load may convert some state to or from 8 bits."""
    sides = stored.get("param_groups", ()), live_groups
    theirs, ours = ({n: is_quantized(g) for g in side for n in names_of(g)} for side in sides)
    if ours and ours.keys() <= theirs.keys():  # so the tensors pair up by name
        return not ours.items() <= theirs.items()
    return any(is_quantized(saved) != is_quantized(live) for saved, live in zip(*sides))


def describe(groups: Sequence[Group], entries: Entries) -> list[str]:
    """Lists what must be the same on all ranks that load shards of one state."""
    params = (param for group in groups for param in group["params"])
    return [
        f"step {int(entries[param]['step'])} for parameter {i}"
        if param in entries
        else f"no state for parameter {i}"
        for i, param in enumerate(params)
    ]
