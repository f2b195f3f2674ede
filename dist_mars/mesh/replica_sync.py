"""Keeps replicas equal that step by themselves, since different hardware may round differently."""

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.compat import private
from dist_mars.engine.plan import Entries
from dist_mars.primitives.readback import Readback
from dist_mars.primitives.strides import as_real
from dist_mars.primitives.upload import capturing

INTERVAL = 100  # steps between two comparisons
DIVERGED = (
    "the replicas' weights have come to differ, as they can on different hardware. Whenever that "
    "happens, they are given the first replica's weights and optimizer state."
)


class ReplicaSync:
    """Compares `params` over `group`. The ranks of `state_group` also hold the same state."""

    def __init__(
        self, params: Sequence[Tensor], device: torch.device, group: dist.ProcessGroup,
        state_group: dist.ProcessGroup | None,
    ) -> None:  # fmt: skip
        self._params, self._device = params, device
        self._group, self._state_group = group, state_group
        self._steps, self._has_warned = 0, False
        self._differ: Readback | None = None

    @torch.no_grad()
    def after_step(self, entries: Entries, wait_for_params: Callable[[], None]) -> None:
        """Starts a comparison now and then, and acts on it one step later."""
        if capturing(self._device):
            return
        self._steps += 1
        differ, self._differ = self._differ, None
        if differ and differ.tolist():
            wait_for_params()
            self._copy_from_first(entries)
        elif self._steps % INTERVAL == 0:
            wait_for_params()
            sums = torch.stack([_checksum(param).to(self._device) for param in self._params])
            dist.all_reduce(bounds := torch.stack([sums, ~sums]), dist.ReduceOp.MAX, self._group)
            self._differ = Readback((bounds[0] != ~bounds[1]).any())

    def _copy_from_first(self, entries: Entries) -> None:
        for param in self._params:
            self._broadcast(param, self._group)
            entry = entries.get(param, {})
            for key in sorted(entry, key=str) if self._state_group else ():
                if isinstance(entry[key], Tensor):
                    self._broadcast(entry[key], self._state_group)
        if not self._has_warned and dist.get_rank(self._group) == 0:
            self._has_warned = True
            warnings.warn(DIVERGED, stacklevel=2)

    def _broadcast(self, tensor: Tensor, group: dist.ProcessGroup | None) -> None:
        local = private.local(tensor)
        if local.numel():  # as bytes, since the backends lack some dtypes
            flat = local.to(self._device).contiguous().view(-1)
            dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)
            local.copy_(flat.view(local.shape))


def _checksum(param: Tensor) -> Tensor:
    """Adds up the weights' bits, letting the sum wrap round."""
    weight = as_real(private.local(param).detach())
    bits = weight.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()])
    return bits.sum(dtype=bits.dtype).long()
