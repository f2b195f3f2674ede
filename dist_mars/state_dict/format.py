"""The versions of stored state. Each group holds its own: every wrapper saves the groups."""

from collections.abc import Mapping
from typing import Any

from dist_mars.options import LATER_OPTIONS, checked


def drop_later_defaults(group: dict[str, Any]) -> None:
    """dcp.load demands every key that it is shown, and older checkpoints lack these."""
    for name, value in checked({k: v for k, v in group.items() if k in LATER_OPTIONS}).items():
        if value == LATER_OPTIONS[name]:
            del group[name]


def version_for(group: Mapping[str, Any]) -> int | tuple:
    """The oldest that holds this group, so that older releases read all that they can.

    dcp.load reads only the keys that it is shown, so version 3 has the later options in here too.
    """
    if later := checked({name: group[name] for name in LATER_OPTIONS if name in group}):
        return 3, *later.items()
    coded = str(group.get("state_dtype")).endswith("int8")
    return 2 if coded or group.get("mars_type") == "normuon" else 1


def upgraded(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group that we wrote, with every later option. Its version is worked out at each save."""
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
