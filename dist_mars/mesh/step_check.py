"""Checks in each step that the ranks which share a state are taking the same step.

One small all-reduce gives the largest and the smallest of a few numbers. CPU ranks read it at once.
GPU ranks read it in the next step, so that nothing waits, and then also raise together. Only if the
numbers differ do the ranks trade descriptions, to name the difference.
"""

import zlib
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdRef

from dist_mars.comm.agreement import check_ranks_agree, gather_objects
from dist_mars.compat import private
from dist_mars.engine.plan import StepPlan
from dist_mars.engine.settings import Settings
from dist_mars.mesh.shard import DTensorShard
from dist_mars.primitives.readback import Readback
from dist_mars.primitives.upload import capturing, upload

SOME_RANKS = (
    "only some ranks asked for what takes all of them: gather_grads(), full_tensor(), or a norm of "
    "a sharded .grad, other than its 2-norm after backward or a clip by norm. Ask on every rank, "
    "or use register_ddp(ddp, shard_grads=False)."
)


class _Message(NamedTuple):
    is_reading: float = 0  # a full gradient, and not stepping
    has_error: float = 0
    has_written: float = 0  # to a gradient, since backward measured it
    has_loaded: float = 0
    digest: float = 0
    tensor_lr: float = 0


class _Facts(NamedTuple):
    options: dict[int, Any]  # by group
    no_grad: list[int]  # the positions of the parameters whose gradient is None
    is_zeroed: bool  # by zero_grad(set_to_none=False), with no backward since
    has_written: bool


class StepCheck:
    """Runs the check when it is called, and remembers what it needs between steps."""

    def __init__(self) -> None:
        self.has_loaded = False  # since the last step
        self.is_late = False  # whether the last call left its result unread
        self._zeroed: list[Any] = []
        self._unread: tuple[Readback, _Facts, list[Tensor]] | None = None

    def after_zero_grad(self, params: Sequence[Tensor]) -> None:
        self._zeroed = _first_gradient(params)

    def read(self, groups: Sequence[dist.ProcessGroup], plan: StepPlan) -> None:
        """Raises for a difference that GPU ranks had in their last step."""
        unread, self._unread = self._unread, None
        if unread:
            _judge(unread[0].tolist(), *unread[1:], groups, plan, None)

    def __call__(
        self, groups: Sequence[dist.ProcessGroup], plan: StepPlan, settings: Settings,
        error: str | None, has_written: bool = False,
    ) -> _Message:  # fmt: skip
        """Raises if any rank has an `error`, or if the ranks differ.

        Returns each flag's maximum over the ranks on CPUs, and only this rank's on GPUs.
        """
        shared = [(i, s) for i, s in enumerate(plan.shards) if isinstance(s, DTensorShard)]
        device = _device_of(shared[0][1]) if shared else torch.device("meta")
        if error and device.type != "cpu":
            raise RuntimeError(error)
        if device.type == "meta" or capturing(device):
            return _Message(has_written=has_written)
        self.read(groups, plan)
        # A scheduler writes a tensor lr in place, so it is compared on its device, in a copy.
        options: dict[int, Any]
        options = {g: settings.groups[g] for g in sorted({plan.groups[i] for i, _ in shared})}
        lrs = [o.lr.detach().clone() for o in options.values() if isinstance(o.lr, Tensor)]
        for g, o in options.items():
            lr = None if isinstance(o.lr, Tensor) else o.lr
            options[g] = o._replace(lr=lr, foreach=None, fused=None)
        no_grad = [plan.positions[i] for i, shard in shared if shard.param.grad is None]
        # CPU ranks can still all measure again. GPU ranks have to agree on it by themselves.
        self.is_late = device.type != "cpu"
        is_zeroed = bool(self._zeroed) and self._zeroed == _first_gradient(plan.params)
        facts = _Facts(options, no_grad, is_zeroed, has_written and self.is_late)
        digest = zlib.crc32(repr(facts).encode())
        message = _Message(0, bool(error), has_written, self.has_loaded, digest)
        self.has_loaded = False
        bounds = _bounds(message, lrs, device, groups)
        if not self.is_late:
            return _judge(bounds.tolist(), facts, lrs, groups, plan, error)
        self._unread = Readback(bounds), facts, lrs
        return _Message(has_written=has_written)


def _first_gradient(params: Sequence[Tensor]) -> list[Any]:
    """Returns a value that changes when a backward adds to the first gradient."""
    grads = islice((p.grad for p in params if p.grad is not None and p.requires_grad), 1)
    return [(WeakIdRef(grad), private.version(private.local(grad))) for grad in grads]


def check_all_ranks_read(device: torch.device, group: dist.ProcessGroup) -> None:
    """Raises on CPUs if the other ranks are stepping, and not reading a gradient as we are."""
    if device.type == "cpu":
        most, least = _unpack(_bounds(_Message(is_reading=1), [], device, [group]).tolist())
        _raise_for_misuse(most, least, [group], None)


def _device_of(shard: DTensorShard) -> torch.device:
    """Returns where the shard's collectives run, which is not where offloaded weights are."""
    device, kind = shard.weight.device, shard.mesh.device_type
    return device if device.type in (kind, "meta") else torch.empty(0, device=kind).device


def _bounds(
    message: _Message, lrs: list[Tensor], device: torch.device, groups: Sequence[dist.ProcessGroup]
) -> Tensor:
    bounds = upload([*message, *(-x for x in message)], torch.float64, device).view(2, -1)
    if lrs:
        total = torch.stack([lr.reshape(()).to(device, non_blocking=True) for lr in lrs]).sum()
        bounds[:, -1] = torch.stack([total, -total])
    for group in groups:
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    return bounds


def _unpack(bounds: list[list[float]]) -> tuple[_Message, _Message]:
    return _Message(*bounds[0]), _Message(*(-x for x in bounds[1]))


def _raise_for_misuse(
    most: _Message, least: _Message, groups: Sequence[dist.ProcessGroup], error: str | None
) -> None:
    if most.has_error:
        rank, first = next(item for item in gather_objects(error, groups, []).items() if item[1])
        raise RuntimeError(error or f"on rank {rank}: {first}")
    if most.is_reading != least.is_reading:
        raise RuntimeError(SOME_RANKS)


def _judge(
    bounds: list[list[float]], facts: _Facts, lrs: list[Tensor],
    groups: Sequence[dist.ProcessGroup], plan: StepPlan, error: str | None,
) -> _Message:  # fmt: skip
    most, least = _unpack(bounds)
    _raise_for_misuse(most, least, groups, error)
    if most.has_loaded or (most.digest, most.tensor_lr) != (least.digest, least.tensor_lr):
        try:
            with check_ranks_agree(groups, "the step that they take", plan.params) as lines:
                lines += _describe(facts, lrs, plan)
        except ValueError as difference:
            raise RuntimeError(
                f"{difference}. Every rank must load the same state, run the scheduler, and clear "
                "or change the same gradients."
            ) from None
    return most


def _describe(facts: _Facts, lrs: list[Tensor], plan: StepPlan) -> list[str]:
    lines = [
        f"{name}={value!r} in group {group}"
        for group, options in facts.options.items()
        for name, value in options._asdict().items()
    ]
    lines += [f"lr={float(lr)!r}" for lr in lrs]
    no_grad = set(facts.no_grad)
    for position, shard, tensor in zip(plan.positions, plan.shards, plan.tensors):
        if shard.is_distributed:
            lines.append(
                f"{'no' if position in no_grad else 'a'} gradient for parameter {position}"
            )
            lines.append(f"step {int(tensor.state['step'])} for parameter {position}")
    lines.append(f"{'' if facts.is_zeroed else 'not '}zeroed the gradients after backward")
    return [*lines, f"{'' if facts.has_written else 'not '}written to .grad after backward"]
