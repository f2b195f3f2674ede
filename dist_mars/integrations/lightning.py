"""ShardedMars under Lightning, which consolidates an optimizer by itself before it saves."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from dist_mars.integrations import common
from dist_mars.sharding.optimizer import ShardedMars

GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")


class ShardedMarsCallback(Callback):
    """Switches on the hook. With another optimizer it does nothing.

    If the module or another callback has one of GRADIENT_HOOKS, the gradients are gathered for it.
    """

    _gathers = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in _sharded(trainer):
            common.start_hook(optimizer, trainer.strategy.model or pl_module)
        others = [c for c in trainer.callbacks if not isinstance(c, ShardedMarsCallback)]  # type: ignore[attr-defined]
        self._gathers = bool(_sharded(trainer)) and any(
            is_overridden(name, reader)
            for name in GRADIENT_HOOKS
            for reader in (pl_module, *others)
        )
        if self._gathers:  # before any of them reads
            trainer.callbacks = [self, *others]  # type: ignore[attr-defined]

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's grad_norm fails on shards, and code for plain DDP would read one as the whole.
        if self._gathers:
            for optimizer in _sharded(trainer):
                optimizer.gather_grads()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in _sharded(trainer):
            common.finish(optimizer)


def _sharded(trainer: Trainer) -> list[ShardedMars]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, ShardedMars)]
