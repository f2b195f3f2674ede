"""What every framework needs: the hook switched on and off, and whole state where it is written."""

import warnings

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dist_mars.compat import private
from dist_mars.sharding.hook import hook_of
from dist_mars.sharding.optimizer import ShardedMars


def ddp_in(model: nn.Module) -> DistributedDataParallel | None:
    """Also looks inside a wrapper, such as torch.compile's."""
    return next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)


def start_hook(optimizer: ShardedMars, model: nn.Module) -> None:
    """Registers the hook on `model`'s DDP, or warns and leaves the averaging to DDP."""
    ddp = ddp_in(model)
    if ddp is None or ddp.process_group.size() == 1:
        return
    ours, name = hook_of(ddp), private.ddp_comm_hook(ddp)
    if ours is None and name is not None:
        if "post_localSGD" in name:
            raise ValueError(
                "under post-local SGD the ranks' gradients differ, so they cannot share the "
                "optimizer's state. Use Mars."
            )
        _go_without(f"DDP already has the comm hook {name}.")
    elif ours is None or not ours.serves(optimizer):
        try:
            optimizer.register_ddp(ddp, shard_grads=True, overlap_gather=True)
        except ValueError as error:
            _go_without(str(error))


def _go_without(reason: str) -> None:
    warnings.warn(
        "ShardedMars goes on without its hook, which takes more traffic and needs DDP to give "
        f"every rank the same gradients. The reason: {reason}",
        stacklevel=3,
    )


def finish(optimizer: ShardedMars) -> None:
    """Leaves a plain model, which can be moved, exported or wrapped in another DDP."""
    optimizer.zero_grad()
    optimizer.unregister_ddp()


def consolidate(optimizer: ShardedMars, writes: bool) -> None:
    """Call it on every rank. The next state_dict() is whole on rank 0 and each that `writes`."""
    optimizer.consolidate_state_dict(dist.get_rank() if writes and dist.is_initialized() else 0)
