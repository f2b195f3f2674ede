"""ShardedMars under the Hugging Face Trainer."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME

from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.compat import introspection
from dist_mars.docstrings import documented
from dist_mars.integrations import common
from dist_mars.integrations.accelerate import unwrapped
from dist_mars.optimizer import Mars
from dist_mars.sharding.optimizer import ShardedMars

GRADIENT_EVENTS = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")


@documented
class ShardedMarsCallback(TrainerCallback):
    """Switches on the hook, and makes every checkpoint hold the whole state.

    In GRADIENT_EVENTS, other callbacks may read gradients in any way. With an optimizer that is
    not ours it does nothing.

    Args:
        {flags}

    Example:
        >>> optimizers = ShardedMars.for_model(model, lr=0.016), None
        >>> Trainer(model, args, optimizers=optimizers, callbacks=[ShardedMarsCallback()])
    """

    def __init__(self, **flags: Any) -> None:
        self._flags, self._undo = common.checked(flags), ExitStack()

    def on_init_end(self, *_: Any, **kwargs: Any) -> None:
        _patch_calling_trainer()  # this is the only event before a resume loads the optimizer

    def on_train_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        self._undo.close()  # a run that raised had no end
        optimizer = unwrapped(kwargs["optimizer"])
        if isinstance(optimizer, Mars):
            _refuse_orthogonalised_tables(optimizer, kwargs["model"])
        if not isinstance(optimizer, ShardedMars):
            return
        if args.world_size > 1 and getattr(args, "enable_jit_checkpoint", False):
            raise ValueError(
                "enable_jit_checkpoint lets each rank save at a moment of its own, but the ranks "
                "must gather ShardedMars's state together. Turn it off, or use Mars."
            )
        if (in_backward := self._flags.get("step_in_backward")) and args.max_grad_norm:
            raise ValueError("with step_in_backward the Trainer cannot clip; set max_grad_norm=0")
        trainer = _patch_calling_trainer()
        if ddp := common.start_hook(optimizer, trainer.model_wrapped, **self._flags):
            handler = trainer.callback_handler
            for event in common.overridden(GRADIENT_EVENTS, handler.callbacks, ddp):
                common.wrap(handler, event, partial(common.gathered_grads, optimizer), self._undo)
            if in_backward:  # the Trainer gets its norm from a clip at infinity, which is a change
                common.replace(trainer, "_get_grad_norm", _grad_norm, self._undo)

    def on_train_end(self, *_: Any, **kwargs: Any) -> None:
        self._undo.close()
        if isinstance(optimizer := unwrapped(kwargs["optimizer"]), ShardedMars):
            common.finish(optimizer)


def _patch_calling_trainer() -> Trainer:
    """Makes the Trainer save and load ShardedMars rightly. It never gives itself to a callback."""
    if (trainer := introspection.calling_instance(Trainer)) is None:
        raise RuntimeError("ShardedMarsCallback must be called by a Trainer")
    # No event comes between the decision to save and the writing: a later callback or the best
    # metric can still ask for one, and by on_save the older checkpoints are deleted.
    load, save = trainer._load_optimizer_and_scheduler, trainer._save_optimizer_and_scheduler
    if getattr(save, "func", None) is not _save_full:
        trainer._load_optimizer_and_scheduler = partial(_load_shard, trainer, load)
        trainer._save_optimizer_and_scheduler = partial(_save_full, trainer, save)
    return trainer


def _refuse_orthogonalised_tables(optimizer: Mars, model: nn.Module) -> None:
    """Raises if an embedding has a matrix type. The Trainer's own groups only tell decay apart."""
    tables = {m.weight: name for name, m in model.named_modules() if isinstance(m, nn.Embedding)}
    for group in optimizer.param_groups:
        found = [tables[param] for param in group["params"] if param in tables]
        if found and not is_elementwise(rule := group["mars_type"]):
            raise ValueError(
                f"mars_type={rule!r} would orthogonalise the embedding {found[0]}. Give the "
                f"Trainer optimizers=({type(optimizer).__name__}.for_model(model, lr), None)."
            )


def _grad_norm(model: nn.Module, grad_norm: None = None) -> Tensor:
    return nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])


def _load_shard(trainer: Trainer, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    ours = isinstance(unwrapped(trainer.optimizer), ShardedMars)
    with common.mmap_loads(OPTIMIZER_NAME) if ours else nullcontext():
        load(*args, **kwargs)


def _save_full(trainer: Trainer, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if isinstance(optimizer := unwrapped(trainer.optimizer), ShardedMars):
        common.consolidate(optimizer, writes=trainer.args.should_save)
    save(*args, **kwargs)
