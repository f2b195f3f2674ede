"""ShardedMars under Lightning, which consolidates an optimizer by itself before it saves."""

import importlib
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from dist_mars.compat import private
from dist_mars.docstrings import documented
from dist_mars.integrations import common
from dist_mars.mesh import ddp_modules
from dist_mars.optimizer import Mars
from dist_mars.sharding.optimizer import ShardedMars

GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
UNFROZEN = (
    "the parameter {!r} was frozen or missing when fit() built DDP, so nothing averages its "
    "gradient. Unfreeze it between two calls of fit(), or leave it trainable from the start, in a "
    "group with lr=0 until its turn."
)


def _callback_classes() -> list[Any]:
    """Returns Callback from each of Lightning's two packages, which accept only their own."""
    classes = []
    for name in "lightning.pytorch", "pytorch_lightning":
        with suppress(ImportError):
            classes.append(importlib.import_module(name).Callback)
    return classes or importlib.import_module("lightning.pytorch").Callback  # for its error


class _Requeue:
    """Holds back Lightning's save on Slurm's signal until the ranks can make it together.

    The signal finds each rank at another place, where it could not join a gather.
    """

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        connector = trainer._signal_connector
        self._save_and_requeue = connector._slurm_sigusr_handler_fn
        self._signal = trainer.strategy.cluster_environment.requeue_signal
        # On gloo, the ranks can agree at every step without waiting for a GPU.
        world: Any = dist.group.WORLD
        timeout = private.timeout_of(world, trainer.strategy.root_device)
        self._hosts = hosts = dist.new_group(timeout=timeout, backend="gloo")
        undo.callback(lambda: dist.is_initialized() and dist.destroy_process_group(hosts))
        # Counts, so that a rank which hears of a signal late does not cause a second save.
        self._heard = self._served = 0
        undo.enter_context(patch.object(connector, "_slurm_sigusr_handler_fn", self._hear))

    def _hear(self, *_: Any) -> None:
        self._heard += 1

    def serve(self) -> None:
        """Saves if any rank has had the signal. Call it on every rank, between steps."""
        heard = torch.tensor(self._heard, device="cpu")
        dist.all_reduce(heard, dist.ReduceOp.MAX, self._hosts)
        if heard > self._served:
            self._served = int(heard)
            self._save_and_requeue(self._signal, None)


@documented
class ShardedMarsCallback(*_callback_classes()):  # type: ignore[misc]
    """Switches on the hook, and moves the save on Slurm's signal to the end of the step.

    The Trainer's gradient_clip_val replaces for_model's clip, for Mars too, and is refused if you
    gave the optimizer another. In GRADIENT_HOOKS, the module and other callbacks may read
    gradients in any way. With an optimizer that is not ours it does nothing.

    Args:
        {flags}

    Example:
        >>> lightning.Trainer(strategy="ddp", callbacks=[ShardedMarsCallback(compress=True)])
    """

    def __init__(self, **flags: Any) -> None:
        self._flags, self._undo = common.checked(flags), ExitStack()
        self._requeue: _Requeue | None = None
        self._steps_before_batch = 0

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._undo.close()
        for optimizer in _clipped_by_norm(trainer):
            common.check_clip(optimizer, "gradient_clip_val", trainer.gradient_clip_val)
        if (
            _sharded(trainer)
            and trainer.world_size > 1
            and getattr(trainer.strategy.cluster_environment, "auto_requeue", False)
        ):
            self._requeue = _Requeue(trainer, self._undo)
            self._undo.callback(setattr, self, "_requeue", None)
        for optimizer in _sharded(trainer):
            if ddp := common.start_hook(
                optimizer, trainer.strategy.model or pl_module, **self._flags
            ):
                self._around_hooks(trainer, optimizer, ddp)

    def _around_hooks(
        self, trainer: Any, optimizer: ShardedMars, ddp: DistributedDataParallel
    ) -> None:
        """Wraps the precision plugin's calls, since no callback runs after the module's hooks."""
        plugin, owners = trainer.precision_plugin, [trainer.lightning_module, *trainer.callbacks]
        hooks = common.overridden(GRADIENT_HOOKS, owners, ddp)
        averaged = set(map(id, ddp_modules.averaged_by(ddp)))

        def before_step() -> None:
            ours = {id(p) for g in optimizer.param_groups for p in g["params"] if p.requires_grad}
            if late := ours - averaged:
                names = (name for name, p in ddp.module.named_parameters() if id(p) in late)
                raise RuntimeError(UNFROZEN.format(next(names, "outside the module")))
            if "on_before_optimizer_step" in hooks:
                optimizer.gather_grads()

        enter = self._undo.enter_context
        if "on_after_backward" in hooks:
            enter(common.run_before(plugin, "post_backward", optimizer.gather_grads))
        enter(common.run_before(plugin, "_after_closure", before_step))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for optimizer in _clipped_by_norm(trainer):
            common.set_clip(optimizer, trainer.gradient_clip_val)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._steps_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # Not during accumulation: a checkpoint holds no gradients.
        if self._requeue and trainer.global_step > self._steps_before_batch:
            self._requeue.serve()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._requeue:
            self._requeue.serve()
        for optimizer in _sharded(trainer):
            common.finish(optimizer)

    def on_fit_end(self, *_: Any) -> None:
        self._undo.close()

    on_exception = on_fit_end


def _clipped_by_norm(trainer: Any) -> list[Mars]:
    if (trainer.gradient_clip_val or 0) <= 0 or trainer.gradient_clip_algorithm == "value":
        return []
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Mars)]


def _sharded(trainer: Any) -> list[ShardedMars]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, ShardedMars)]
