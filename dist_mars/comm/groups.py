"""Makes process groups within a parent group, without the ranks outside it."""

import hashlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from dist_mars.compat import private


@dataclass
class _Shared:
    groups: dict[str, dist.ProcessGroup] = field(default_factory=dict)
    users: int = 0
    generation: int = 0  # a destroyed group's keys stay in the store, so its name is used up


_SHARED: weakref.WeakKeyDictionary[dist.ProcessGroup, _Shared] = weakref.WeakKeyDictionary()


class Subgroups:
    """One user's access to the groups within `parent`. Make it and close it on every rank.

    Users share the groups, since each costs GPU memory. The last one to close destroys them.
    """

    def __init__(self, parent: dist.ProcessGroup, device: torch.device) -> None:
        self._parent, self._device = parent, device
        self._shared = _SHARED.setdefault(parent, _Shared())
        self._shared.users += 1

    def get(self, ranks: Sequence[int], purpose: str) -> dist.ProcessGroup:
        """Returns a group of these ranks of the parent. All of them must ask for it."""
        digest = hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:12]
        name = f"{self._parent.group_name}:dist_mars:{self._shared.generation}:{purpose}:{digest}"
        if name not in self._shared.groups:
            self._shared.groups[name] = private.new_group(self._parent, ranks, name, self._device)
        return self._shared.groups[name]

    def close(self) -> None:
        shared = self._shared
        shared.users -= 1
        if shared.users or not shared.groups or not dist.is_initialized():
            return
        # A peer may still be receiving. Reading the result makes a GPU wait for it, too.
        dist.all_reduce(arrived := torch.zeros((), device=self._device), group=self._parent)
        arrived.item()
        for group in shared.groups.values():
            dist.destroy_process_group(group)
        shared.groups, shared.generation = {}, shared.generation + 1
