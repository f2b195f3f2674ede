"""The versions of stored state. Each group holds its own: every wrapper saves the groups."""

from collections.abc import Mapping
from typing import Any

from dist_mars.options import LATER_OPTIONS, checked


def without_later_defaults(group: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out newer options at their defaults: dcp.load would miss them in older checkpoints."""
    later = checked({name: value for name, value in group.items() if name in LATER_OPTIONS})
    return {k: v for k, v in group.items() if k not in later or later[k] != LATER_OPTIONS[k]}


def is_quantized(group: Mapping[str, Any]) -> bool:
    """Returns whether the group has 8-bit state. A stored `state_dtype` may be text."""
    return str(group.get("state_dtype")).endswith("int8")


def version_for(group: Mapping[str, Any]) -> int | tuple:
    """Returns the oldest format that holds this group, so that older releases can read it.

    dcp.load loads only keys that the target has. So the newer options are also stored in here,
    which is always loaded.
    """
    if later := checked({name: group[name] for name in LATER_OPTIONS if name in group}):
        return 3, *later.items()
    return 2 if is_quantized(group) or group.get("mars_type") == "normuon" else 1


def upgraded(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored group with every newer option filled in.

    A live group's version is always 1, as a placeholder for the one that each save works out.
    """
    stored = group.get("format_version", 1)
    version, *pairs = stored if isinstance(stored, (tuple, list)) else [stored]
    known = (
        version == 3 and dict(pairs).keys() <= LATER_OPTIONS.keys() if pairs else version in (1, 2)
    )
    if not known:
        raise ValueError(
            f"the optimizer state has format version {stored!r}, which this dist-mars cannot read. "
            "A newer release wrote it: upgrade dist-mars."
        )
    return LATER_OPTIONS | dict(pairs) | dict(group) | {"format_version": 1}
