"""Checks that the ranks hold copies of the same tensors. Equal shapes do not prove it."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dist_mars.compat import ddp as ddp_compat
from dist_mars.compat import private
from dist_mars.mesh import ddp_modules
from dist_mars.primitives.strides import as_real
from dist_mars.primitives.upload import capturing
from dist_mars.sharding.ddp import checks

SAMPLES = 256
DIFFERENT = (
    "the ranks hold different {} for the parameter of shape {}, and ShardedMars would splice them "
    "together. {}For pipeline stages or experts, give it the process_group of their copies, or "
    "use Mars with max_grad_norm=None."
)
ADVICE = {
    "weights": "It needs replicas, as under DDP: load the weights on every rank. ",
    "gradients": (
        "DDP has not averaged them if the layer is outside it or was unfrozen after it was built, "
        "if the last backward ran under no_sync, or if forward went round it. Let DDP average "
        "them, or do so yourself before step(). "
    ),
}


class _AveragingWatch:
    """Tracks whether a DDP averaged the last backward that added to its gradients.

    It averages only the first after a forward pass outside no_sync.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        params = ddp_modules.averaged_by(ddp)
        self.params, self.averaged = set(map(id, params)), False
        self.backwards = 0  # that it has averaged
        self._added: set[int] | None = None  # since such a forward
        if "post_localSGD" in (ddp_compat.comm_hook(ddp) or ""):  # it stops averaging midway
            return
        ddp.register_forward_hook(_after_forward)  # a function, so that the DDP can be pickled
        for i, param in enumerate(params):
            with torch.inference_mode(False):
                node = torch.autograd.graph.get_gradient_edge(param).node
            hook = node.register_prehook(functools.partial(self._before_adding, i))
            weakref.finalize(ddp, hook.remove)

    def after_forward(self, synced: bool) -> None:
        self._added = set() if synced else None

    def _before_adding(self, i: int, grads: Any) -> None:
        if self._added is None or i in self._added:
            self.averaged, self._added = False, None
        else:
            self.averaged = True
            self.backwards += not self._added
            self._added.add(i)


_WATCHES: weakref.WeakKeyDictionary[nn.Module, _AveragingWatch] = weakref.WeakKeyDictionary()


@private.not_compiled
def _after_forward(ddp: Any, *_: Any) -> None:
    if torch.is_grad_enabled() and ddp in _WATCHES:
        _WATCHES[ddp].after_forward(ddp.require_backward_grad_sync)


class SameTensorsCheck:
    """Checks at each step without the hook that the ranks have the same weights and gradients.

    Gradients that DDP has not averaged may have been averaged by hand, so their values decide.
    """

    def __init__(self) -> None:
        self._compared: set[int] = set()  # the parameters that the ranks are known to share
        self._is_ours: weakref.WeakKeyDictionary[DistributedDataParallel, bool]
        self._is_ours = weakref.WeakKeyDictionary()
        self._seen: weakref.WeakKeyDictionary[_AveragingWatch, int] = weakref.WeakKeyDictionary()

    def __call__(self, params: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        ddps = [ddp for ddp in ddp_modules.live() if self._has_any(ddp, params, group)]
        for ddp in ddps:
            checks.refuse_uneven_inputs(ddp)
        if group.size() == 1 or params[0].is_meta or capturing(params[0].device):
            return
        for ddp in ddps:
            if ddp not in _WATCHES:
                _WATCHES[ddp] = _AveragingWatch(ddp)
        watches = [_WATCHES[ddp] for ddp in ddps]
        if self._compared.issuperset(map(id, params)):
            # A DDP that is garbage may be gone on one rank only, but it has averaged nothing.
            new = [w for w in watches if w.averaged and w.backwards != self._seen.get(w)]
            averaged = [watch.params for watch in new]
            doubted = set(map(id, params)).difference(*averaged)
            _refuse_different([], [p for p in params if id(p) in doubted], group)
        else:
            _refuse_different(params, params, group)
            self._compared = set(map(id, params))
        self._seen.update({watch: watch.backwards for watch in watches})

    def compare_weights(
        self, params: Sequence[Tensor], group: dist.ProcessGroup, again: bool
    ) -> None:
        """Checks only the weights, the first time or `again`. That is enough under the hook."""
        if (again or not self._compared) and group.size() > 1 and not params[0].is_meta:
            _refuse_different(params, [], group)
            self._compared = set(map(id, params))

    def _has_any(
        self, ddp: DistributedDataParallel, params: Sequence[Tensor], group: dist.ProcessGroup
    ) -> bool:
        if ddp not in self._is_ours:
            if ours := not set(params).isdisjoint(ddp.parameters()):
                checks.check_ranks(ddp, group, same=False)
            self._is_ours[ddp] = ours
        return self._is_ours[ddp]


@torch.no_grad()
def _refuse_different(
    weights: Sequence[Tensor], gradients: Sequence[Tensor], group: dist.ProcessGroup
) -> None:
    """Compares the weights of some parameters and the gradients of others, in one collective."""
    if not (params := [*weights, *gradients]):
        return
    tensors = [*weights, *(param.grad for param in gradients)]
    ours = torch.stack([_digest(tensor, params[0].device) for tensor in tensors])
    # What is not finite is no evidence, and is left to the scaler or to skip_nonfinite.
    bounds = torch.stack([ours, -ours]).masked_fill_(~ours.isfinite().all(1, True), -math.inf)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    most, minus_least = bounds.cpu()
    # Copies may drift in the last bits, where the ranks' hardware differs.
    if odd := (most + minus_least > 1e-3 * most).any(1).nonzero().flatten().tolist():
        what = "weights" if odd[0] < len(weights) else "gradients"
        raise ValueError(DIFFERENT.format(what, tuple(params[odd[0]].shape), ADVICE[what]))


def _digest(tensor: Tensor | None, device: torch.device) -> Tensor:
    """Returns three sums. None can cancel, so a relative tolerance means something.

    A sample shows the signs. The norms of all rows show what it misses, as in an embedding.
    """
    if tensor is None or not tensor.numel():
        return torch.zeros(3, dtype=torch.float64, device=device)
    if tensor.layout is not torch.strided or isinstance(tensor, DTensor):
        return torch.full([3], math.nan, dtype=torch.float64, device=device)
    rows = as_real(tensor.detach().resolve_conj()).reshape(len(tensor) if tensor.dim() else 1, -1)
    wide = torch.promote_types(rows.dtype, torch.float32)
    sample = rows.flatten()[:: rows.numel() // SAMPLES | 1]
    terms = sample.relu(), (-sample).relu(), torch.linalg.vector_norm(rows, dim=1, dtype=wide)
    return torch.stack(list(map(_weighted_sum, terms))).to(device)


def _weighted_sum(terms: Tensor) -> Tensor:
    """Sums with weights that differ between neighbours, so that the order counts."""
    positions = torch.arange(len(terms), dtype=torch.float64, device=terms.device)
    return (terms * (positions * 0.6180339887).frac().add(1)).sum()
