"""Checks that the ranks hold copies of the same tensors. Equal shapes do not prove it."""

import math
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dist_mars.algorithm.state import as_real
from dist_mars.compat import private
from dist_mars.mesh.agreement import gather_objects
from dist_mars.sharding import checks, ddp_modules

SAMPLES = 256


class Replicas:
    """Without the hook, what each step makes sure of."""

    def __init__(self) -> None:
        self._compared: set[int] = set()  # the parameters that the ranks are known to share
        self._is_ours: weakref.WeakKeyDictionary[DistributedDataParallel, bool]
        self._is_ours = weakref.WeakKeyDictionary()

    def check(self, params: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        for ddp in ddp_modules.live():
            if ddp not in self._is_ours:
                self._is_ours[ddp] = checks.check_without_hook(ddp, params, group)
            if self._is_ours[ddp]:
                checks.refuse_uneven_inputs(ddp)
        if not self._compared.issuperset(map(id, params)):
            _refuse_different(params, [ddp for ddp, ours in self._is_ours.items() if ours], group)
            self._compared = set(map(id, params))


def _refuse_different(
    params: Sequence[Tensor], ddps: Sequence[DistributedDataParallel], group: dist.ProcessGroup
) -> None:
    """DDP keeps its own parameters alike, so for those the name is enough.

    Without any DDP the gradients count too: stages that were seeded alike have equal weights.
    """
    if group.size() == 1:
        return
    averaged = {id(param) for ddp in ddps for param in private.ddp_parameters(ddp)}
    named = (pair for ddp in ddps for pair in ddp.module.named_parameters())
    names = {id(param): name for name, param in named if id(param) in averaged}
    ours = [names.get(id(param)) or _digest(param) for param in params]
    ours += [] if ddps else [_digest(param.grad) for param in params]
    (first, expected), *others = gather_objects(ours, [group], params).items()
    for rank, found in others:
        for position, pair in enumerate(zip(expected, found)):
            if not _alike(*pair):
                what, i = divmod(position, len(params))
                raise ValueError(
                    f"ranks {first} and {rank} hold different {('weights', 'gradients')[what]} for "
                    f"the parameter of shape {tuple(params[i].shape)}, and ShardedMars would "
                    "splice them together. It needs replicas, as under DDP. For pipeline stages "
                    "or experts, give it the process_group of their copies, or use Mars."
                )


def _digest(tensor: Tensor | None) -> list[float]:
    """Two sums of a few elements. Neither can cancel, so a relative tolerance means something."""
    if tensor is None or tensor.layout is not torch.strided or tensor.is_meta:
        return [0.0, 0.0]
    flat = as_real(tensor.detach().resolve_conj()).flatten()
    sample = flat[:: len(flat) // SAMPLES | 1].cpu().double().nan_to_num(0, 0, 0)
    sample = sample * torch.linspace(1, 2, len(sample), device="cpu")
    return [sample.relu().sum().item(), (-sample).relu().sum().item()]


def _alike(ours: str | list[float], theirs: str | list[float]) -> bool:
    if isinstance(ours, str) or isinstance(theirs, str):
        # A DDP that is garbage may be gone on one rank only, which proves nothing.
        return ours == theirs or type(ours) is not type(theirs)
    # Copies may drift in the last bits, where the ranks' hardware differs.
    return all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(ours, theirs))
