"""Every use of DistributedDataParallel's private names."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` once DDP has written the gradients. Call it from the last bucket's hook."""
    engine = torch.autograd.Variable._execution_engine
    # DDP queues its own callback after the hook returns, so ours has to queue itself again.
    engine.queue_callback(lambda: engine.queue_callback(callback))


def buckets_are_final(ddp: DistributedDataParallel) -> bool:
    """Returns whether DDP's one rebuild is past. It has none if it looks for unused parameters."""
    return ddp._has_rebuilt_buckets or (ddp.find_unused_parameters and not ddp.static_graph)


def bucket_bytes(ddp: DistributedDataParallel) -> int | None:
    """Returns the bucket_cap_mb that `ddp` was given, in bytes, or None."""
    if config := getattr(ddp, "_bucket_config", None):
        default = config.first_bucket_bytes_cap < config.bucket_bytes_cap
        return None if default else config.bucket_bytes_cap
    return None if ddp.bucket_bytes_cap_default else ddp.bucket_bytes_cap


def frees_buckets(ddp: DistributedDataParallel) -> bool:
    """Returns whether `ddp` makes its buckets anew in each backward, which torch can from 2.15."""
    return getattr(ddp, "lazy_bucket_allocation", False)


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Rebuilds the buckets now, as the next forward pass would. It is a collective."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """Returns the parameters whose gradients pass through `ddp`'s comm hook."""
    return [p for p in ddp._module_parameters if p.requires_grad]


def ignored_parameters(ddp: DistributedDataParallel) -> list[tuple[str, Tensor]]:
    """Returns the named parameters whose gradients `ddp` was told not to average."""
    delayed, named = set(ddp._delay_all_reduce_params), ddp.module.named_parameters()
    return [(n, p) for n, p in named if n in ddp.parameters_to_ignore and p not in delayed]


def register_hook(ddp: DistributedDataParallel, state: object, hook: Callable) -> None:
    """Registers a comm hook that stays out of `ddp`'s copies and pickles, which cannot run it."""
    ddp.register_comm_hook(state, hook)
    ddp._comm_hooks.pop()


def bypasses_hook(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._delay_all_reduce_params) or ddp.skip_all_reduce_unused_params


def reduces_in_python(ddp: DistributedDataParallel) -> bool:
    return ddp._use_python_reducer


def takes_uneven_inputs(ddp: DistributedDataParallel) -> bool:
    """Returns whether `ddp` is under a Join that goes on after a rank has run out."""
    return ddp._join_config.enable and not ddp._join_config.throw_on_early_termination


def comm_hook(ddp: DistributedDataParallel) -> str | None:
    """Returns the full name of `ddp`'s comm hook, if it has one."""
    for hook, _ in ddp._comm_hooks:
        return f"{hook.__module__}.{hook.__qualname__}"
    return ddp._get_ddp_logging_data().get("comm_hook") or None  # one written in C++
