"""Pairs stored state with the parameters by name, where the groups are not the saved ones."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from dist_mars.state_dict.torch_optim import rule_of

Group = dict[str, Any]

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")
_MEMBERS = ("params", "param_names")


def paired(live: Sequence[Group], state_dict: Mapping[str, Any]) -> tuple[list[Group], list[Group]]:
    """Returns both lists of groups, arranged so that their tensors pair up by position."""
    ours = list(map(names_of, live))
    everyone = sorted(name for names in ours for name in names)
    known = set(everyone)
    is_known = len(known) == sum(len(group["params"]) for group in live)
    stored = [_trained(g, known, state_dict["state"]) for g in state_dict["param_groups"]]
    theirs = list(map(names_of, stored))
    if not is_known or everyone != sorted(name for names in theirs for name in names):
        return list(live), list(state_dict["param_groups"])
    for group, names in zip(stored, theirs):
        # set_state_dict gives each live group the stored options of any one of its members.
        written = {_WRAPPERS.sub("", name) for name in group.get("param_names", names)}
        if written != set(names) and written <= known:
            raise ValueError(
                f"{min(written ^ set(names))} was saved in another group. Convert the checkpoint "
                "with dcp_to_torch_save, and give its state to load_state_dict"
            )
    if ours == theirs:
        return list(live), list(stored)
    if all(map(rule_of, stored)):  # another optimizer's, so the rules are the live groups'
        sources = _by_name(stored, theirs)
        return list(live), [_joined([sources[n] for n in names], g) for g, names in zip(live, ours)]
    if len(live) != len(stored):
        warnings.warn(
            f"the optimizer now has the {len(stored)} groups that were saved, not {len(live)}. "
            "Load it before you build a scheduler on it.",
            stacklevel=2,
        )
    homes = _by_name(live, ours)
    regrouped = []
    for names in theirs:
        members = [homes[name] for name in names]
        lists = {key: [group[key][i] for group, i in members] for key in _MEMBERS}
        regrouped.append((members[0][0] if members else live[0]) | lists)
    return regrouped, list(stored)


def names_of(group: Mapping[str, Any]) -> list[str]:
    """Returns the parameters' names. torch.distributed.checkpoint stores them under "params"."""
    keys = group["params"]
    names = keys if all(isinstance(key, str) for key in keys) else group.get("param_names", ())
    return [_WRAPPERS.sub("", name) for name in names] if len(names) == len(keys) else []


def _trained(group: Group, live: set[str], state: Mapping[Any, Any]) -> Group:
    """Drops the frozen tensors, which an optimizer on all of a model's parameters lists too."""
    keys, names = group["params"], names_of(group)
    kept = [
        i for i, n in enumerate(names) if n in live or keys[i] in state or str(keys[i]) in state
    ]
    if len(kept) == len(names):
        return group
    return group | {"params": [keys[i] for i in kept], "param_names": [names[i] for i in kept]}


def _by_name(groups: Sequence[Group], names: list[list[str]]) -> dict[str, tuple[Group, int]]:
    return {name: (group, i) for group, own in zip(groups, names) for i, name in enumerate(own)}


def _joined(members: list[tuple[Group, int]], live: Group) -> Group:
    """Returns one group for these tensors, with the options on which their old groups agree."""
    first = members[0][0] if members else {}
    options = {key: value for key, value in first.items() if key not in _MEMBERS}
    if differing := [k for k in options if any(g.get(k) != options[k] for g, _ in members)]:
        warnings.warn(
            f"tensors that now share a group were saved with different {', '.join(differing)}, "
            "so the group keeps its own",
            stacklevel=2,
        )
    agreed = {key: value for key, value in options.items() if key not in differing}
    agreed |= {key: live[key] for key in differing if key in live}
    return agreed | {"params": [group["params"][i] for group, i in members]}
