"""ShardedMars under Lightning, which consolidates an optimizer by itself before it saves."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from dist_mars.integrations import common
from dist_mars.sharding import ddp_modules
from dist_mars.sharding.optimizer import ShardedMars

GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
UNFROZEN = (
    "the parameter {!r} was frozen or missing when fit() built DDP, so nothing averages its "
    "gradient. Unfreeze it between two calls of fit(), or leave it trainable from the start, in a "
    "group with lr=0 until its turn."
)


def _callback_classes() -> list[Any]:
    """Lightning's two names are two copies of it, and each accepts only its own class."""
    classes = []
    for name in "lightning.pytorch", "pytorch_lightning":
        with suppress(ImportError):
            classes.append(importlib.import_module(name).Callback)
    return classes or importlib.import_module("lightning.pytorch").Callback  # for its error


class ShardedMarsCallback(*_callback_classes()):  # type: ignore[misc]
    """Switches on the hook. With another optimizer it does nothing.

    `flags` are those of ShardedMars.register_ddp. In GRADIENT_HOOKS, the module and other
    callbacks may read gradients in any way.
    """

    def __init__(self, **flags: Any) -> None:
        self._flags, self._undo = common.checked(flags), ExitStack()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._undo.close()
        for optimizer in _sharded(trainer):
            if ddp := common.start_hook(
                optimizer, trainer.strategy.model or pl_module, **self._flags
            ):
                self._around_hooks(trainer, optimizer, ddp)

    def _around_hooks(
        self, trainer: Any, optimizer: ShardedMars, ddp: DistributedDataParallel
    ) -> None:
        """No callback runs after the module's own hook, so this goes round the plugin's calls."""
        plugin, undo = trainer.precision_plugin, self._undo
        hooks = common.overridden(
            GRADIENT_HOOKS, [trainer.lightning_module, *trainer.callbacks], ddp
        )
        reading = common.reading(ddp, undo) if hooks else nullcontext
        averaged, readers = set(map(id, ddp_modules.averaged_by(ddp))), ExitStack()

        @contextmanager
        def before_step() -> Iterator[None]:
            ours = {id(p) for g in optimizer.param_groups for p in g["params"] if p.requires_grad}
            if late := ours - averaged:
                names = (name for name, p in ddp.module.named_parameters() if id(p) in late)
                raise RuntimeError(UNFROZEN.format(next(names, "outside the module")))
            with readers:
                if "on_before_optimizer_step" in hooks:
                    readers.enter_context(reading())
                yield

        def before_clip() -> nullcontext:
            readers.close()  # among the readers, a change would gather
            return nullcontext()

        if "on_after_backward" in hooks:
            common.wrap(plugin, "post_backward", reading, undo)
        common.wrap(plugin, "_after_closure", before_step, undo)
        common.wrap(plugin, "_clip_gradients", before_clip, undo)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        for optimizer in _sharded(trainer):
            common.finish(optimizer)

    def on_fit_end(self, *_: Any) -> None:
        self._undo.close()

    on_exception = on_fit_end


def _sharded(trainer: Any) -> list[ShardedMars]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, ShardedMars)]
