"""ShardedMars under accelerate."""

from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import OPTIMIZER_NAME
from torch import nn
from torch.optim import Optimizer

from dist_mars.docstrings import documented
from dist_mars.integrations import common
from dist_mars.sharding.optimizer import ShardedMars


@documented
def enable_sharded_mars(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, **flags: Any
) -> None:
    """Switches on the hook, and makes `accelerator.save_state` write the whole state.

    `load_state` then puts only this rank's shard on its device. Call all three on every rank.
    With another optimizer it does nothing.

    Args:
        accelerator: the one that prepared the next two.
        model: as `accelerator.prepare` returned it.
        optimizer: likewise.
        {flags}

    Example:
        >>> model, opt = accelerator.prepare(model, ShardedMars.for_model(model, lr=0.016))
        >>> enable_sharded_mars(accelerator, model, opt, compress=True)
    """
    common.checked(flags)
    sharded = unwrapped(optimizer)
    if not isinstance(sharded, ShardedMars):
        return
    if accelerator.num_processes > 1 and common.ddp_in(model) is None:
        raise ValueError(
            "the model is not under DDP. Pass the one that accelerator.prepare returned; "
            "for FSDP2, use Mars."
        )
    common.start_hook(sharded, model, **flags)

    def consolidate(*_: Any) -> None:
        each_node = accelerator.project_configuration.save_on_each_node
        common.consolidate(sharded, writes=each_node and accelerator.is_local_main_process)

    load_state = accelerator.load_state

    def load_mapped(*args: Any, **kwargs: Any) -> Any:
        # Only our file: another optimizer may keep the tensors that it is given.
        places = [i for i, o in enumerate(accelerator._optimizers) if unwrapped(o) is sharded]
        with common.mmap_loads(*(f"{OPTIMIZER_NAME}{f'_{i}' if i else ''}.bin" for i in places)):
            return load_state(*args, **kwargs)

    accelerator.register_save_state_pre_hook(consolidate)
    accelerator.load_state = load_mapped
    if flags.get("overlap_gather"):  # end_training destroys the process group
        end = accelerator.end_training
        accelerator.end_training = common.preceded_by(sharded.wait_for_weights, end)


def unwrapped(optimizer: Optimizer | None) -> Optimizer | None:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
