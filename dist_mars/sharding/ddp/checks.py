"""Checks for what ShardedMars cannot do right."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dist_mars.compat import ddp as ddp_compat
from dist_mars.mesh import ddp_modules

UNEVEN_INPUTS = (
    "ShardedMars cannot take uneven inputs under Join: a rank that has run out would stop "
    "stepping its shards. Give every rank the same number of batches, pass "
    "throw_on_early_termination=True, or use Mars."
)
NOT_REDUCED = (
    "step() found a gradient that did not pass through DDP's hook. Run the last backward outside "
    "no_sync, call step() once for it, call zero_grad() after one that raised, and "
    "after unfreezing or adding parameters, build a new DDP and call register_ddp with it."
)


def refuse_uneven_inputs(ddp: DistributedDataParallel) -> None:
    if ddp_compat.takes_uneven_inputs(ddp):
        raise RuntimeError(UNEVEN_INPUTS)


def refuse_manual_finalization(ddp: DistributedDataParallel) -> None:
    if getattr(ddp, "require_manual_backward_finalization", False):
        raise ValueError(
            "register_ddp cannot be used with require_manual_backward_finalization, since DDP "
            "would then overwrite the mean gradients. Turn that off, or call unregister_ddp()."
        )


def check_ranks(ddp: DistributedDataParallel, group: dist.ProcessGroup, same: bool) -> None:
    """Raises unless DDP averages over all ranks of `group`, and with `same` over no others."""
    ours, theirs = (dist.get_process_group_ranks(g) for g in (group, ddp.process_group))
    if not set(ours) <= set(theirs) or (same and len(ours) != len(theirs)):
        raise ValueError(
            f"ShardedMars is spread over ranks {ours}, but DDP averages over ranks {theirs}. "
            "Give both the same process_group."
        )


def check_for_hook(ddp: DistributedDataParallel, params: Sequence[Tensor]) -> None:
    refuse_manual_finalization(ddp)
    ddp_modules.record(ddp, ddp.module)  # a copy of a DDP was never built
    ddp_modules.check_strides(ddp)
    if ddp_compat.bypasses_hook(ddp):
        raise ValueError(
            "register_ddp needs every gradient to reach the hook; build DDP without "
            "delay_all_reduce_named_params and skip_all_reduce_unused_params."
        )
    if ddp_compat.reduces_in_python(ddp):
        raise ValueError(
            "register_ddp cannot hook into dynamo's python_reducer, which has no buckets. Leave "
            "torch._dynamo.config.optimize_ddp at its default, or do not call register_ddp."
        )
    theirs, ours = set(ddp_modules.averaged_by(ddp)), set(params)
    for name, param in ddp.module.named_parameters():
        if param in theirs and param not in ours:
            raise ValueError(
                f"DDP's parameter {name!r} is not in this optimizer, so under the hook nothing "
                "would average its gradient. Add it as a group, or do not call register_ddp."
            )
    for param in params:
        if param.requires_grad and param not in theirs:
            raise ValueError(
                f"a trainable parameter of shape {tuple(param.shape)} is not in this DDP module, "
                "or was frozen when that was built, so its gradient would never reach the hook."
            )


def refuse_torchscript(ddp: DistributedDataParallel) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in ddp.modules()):
        raise ValueError(
            "overlap_gather cannot be used with a TorchScript module, which would read its "
            "weights without waiting for them."
        )
