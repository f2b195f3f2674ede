"""The versions of stored state. Each group holds its own: every wrapper saves the groups."""

from collections.abc import Mapping
from typing import Any

import torch

from dist_mars.options import LATER_OPTIONS, checked

FORMAT_VERSION = 2


def drop_later_defaults(group: dict[str, Any]) -> None:
    """dcp.load demands every key that it is shown, and older checkpoints lack these."""
    for name, value in checked({k: v for k, v in group.items() if k in LATER_OPTIONS}).items():
        if value == LATER_OPTIONS[name]:
            del group[name]


def version_for(group: Mapping[str, Any]) -> int:
    """The oldest that holds this group, so that older releases read all that they can."""
    later = group.get("state_dtype") in (torch.int8, "int8") or group.get("mars_type") == "normuon"
    return 2 if later or LATER_OPTIONS.keys() & group.keys() else 1


def refuse_newer(group: Mapping[str, Any]) -> None:
    if (version := group.get("format_version", 1)) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the optimizer state has format version {version!r}, but this dist-mars reads "
            f"up to version {FORMAT_VERSION}. A newer release wrote it: upgrade dist-mars."
        )
