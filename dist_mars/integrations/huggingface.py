"""Mars and ShardedMars under the Hugging Face Trainer."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME

from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.compat import introspection
from dist_mars.docstrings import documented
from dist_mars.integrations import common
from dist_mars.integrations.accelerate import unwrapped
from dist_mars.optimizer import Mars
from dist_mars.sharding.optimizer import ShardedMars

GRADIENT_EVENTS = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
# The Trainer's name for each of these options.
ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay"}


class MarsRecipe:
    """Builds the tuned recipe for the Trainer: ShardedMars under DDP, and else Mars.

    It adds a ShardedMarsCallback to a Trainer that has none.

    Args:
        model: the Trainer passes it.
        options: any of for_model's; see help(Mars.for_model). Without `lr`, the rate is the
            Trainer's learning_rate.

    Example:
        >>> recipe = MarsRecipe, {"lr": 1e-3}
        >>> Trainer(model, args, optimizer_cls_and_kwargs=recipe, callbacks=[ShardedMarsCallback()])
    """

    def __call__(self, model: nn.Module, **options: Any) -> Mars:
        theirs: dict[str, Any] = {}
        if (trainer := _patch_calling_trainer()) is not None:
            # Only for_model can tell the recipe's decay from an override of the same value.
            theirs["lr"] = trainer.args.learning_rate
            if (decay := _chosen(trainer.args, "weight_decay")) is not None:
                theirs["weight_decay"] = decay
            callbacks = trainer.callback_handler.callbacks
            if not any(isinstance(callback, ShardedMarsCallback) for callback in callbacks):
                trainer.add_callback(ShardedMarsCallback())
        # The model is not wrapped yet, unless transformers sharded it as it loaded.
        state = PartialState()
        ddp = state.distributed_type.name.startswith("MULTI_") and state.num_processes > 1
        cls = ShardedMars if ddp and not _is_sharded(model) else Mars
        optimizer = cls.for_model(model, **theirs | options)
        optimizer._state.given = set(options)
        if trainer is not None:
            _apply_arguments(optimizer, trainer.args)
        return optimizer


@documented
class ShardedMarsCallback(TrainerCallback):
    """Switches on the hook, and makes every checkpoint hold the whole state.

    For Mars too, it applies the Trainer's learning_rate, weight_decay and max_grad_norm. One at
    transformers' default, and max_grad_norm=0, yields to the optimizer's. Any other is used if you
    gave the optimizer none, and else refused if the two differ.

    In GRADIENT_EVENTS, other callbacks may read gradients in any way. With an optimizer that is
    not ours it does nothing.

    Args:
        {flags}

    Example:
        >>> callbacks = [ShardedMarsCallback(compress=True)]
        >>> recipe = MarsRecipe, {"lr": 1e-3}
        >>> Trainer(model, args, optimizer_cls_and_kwargs=recipe, callbacks=callbacks)
    """

    def __init__(self, **flags: Any) -> None:
        self._flags, self._undo = common.checked(flags), ExitStack()

    def on_init_end(self, *_: Any, **kwargs: Any) -> None:
        _patch_calling_trainer()  # this is the only event before a resume loads the optimizer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any
    ) -> None:
        self._undo.close()  # a run that raised had no end
        optimizer = unwrapped(kwargs["optimizer"])
        if not isinstance(optimizer, Mars):
            return
        _refuse_orthogonalised_tables(optimizer, kwargs["model"])
        if (trainer := _patch_calling_trainer()) is None:
            raise RuntimeError("ShardedMarsCallback must be called by a Trainer")
        if state.global_step == 0:  # for a callback that was added after the constructor
            _apply_arguments(optimizer, args)
        self._clip_once(trainer, optimizer)
        if not isinstance(optimizer, ShardedMars):
            if self._flags and _is_sharded(kwargs["model"]):
                raise ValueError(f"{', '.join(self._flags)} needs a model under DDP, not FSDP2")
            return
        if args.world_size > 1 and getattr(args, "enable_jit_checkpoint", False):
            raise ValueError(
                "enable_jit_checkpoint lets each rank save at a moment of its own, but the ranks "
                "must gather ShardedMars's state together. Turn it off, or use Mars."
            )
        if (in_backward := self._flags.get("step_in_backward")) and args.max_grad_norm:
            raise ValueError("with step_in_backward the Trainer cannot clip; set max_grad_norm=0")
        if ddp := common.start_hook(optimizer, trainer.model_wrapped, **self._flags):
            handler = trainer.callback_handler
            for event in common.overridden(GRADIENT_EVENTS, handler.callbacks, ddp):
                self._undo.enter_context(common.run_before(handler, event, optimizer.gather_grads))
            if in_backward:  # the Trainer gets its norm from a clip at infinity, which is a change
                self._undo.enter_context(patch.object(trainer, "_get_grad_norm", _grad_norm))

    def _clip_once(self, trainer: Trainer, optimizer: Mars) -> None:
        """Leaves the clip to an optimizer that has one. The Trainer still logs the norm."""
        if (limit := _chosen(trainer.args, "max_grad_norm")) is not None:
            common.set_clip(optimizer, limit)
        if optimizer.param_groups[0]["max_grad_norm"] is None or not trainer.args.max_grad_norm:
            return
        if not hasattr(trainer, "_clip_grad_norm"):
            raise RuntimeError(
                "this release of transformers would clip before the optimizer does. Give the clip "
                "to the optimizer, and the Trainer max_grad_norm=0."
            )
        self._undo.enter_context(patch.object(trainer, "_clip_grad_norm", trainer._get_grad_norm))

    def on_train_end(self, *_: Any, **kwargs: Any) -> None:
        self._undo.close()
        if isinstance(optimizer := unwrapped(kwargs["optimizer"]), ShardedMars):
            common.finish(optimizer)


def _patch_calling_trainer() -> Trainer | None:
    """Makes the Trainer build, save and load us rightly. It never gives itself to a callback."""
    if not (found := introspection.callers(Trainer)):
        return None
    trainer = found[Trainer]["self"]
    # No event comes between the decision to save and the writing: a later callback or the best
    # metric can still ask for one, and by on_save the older checkpoints are deleted.
    load, save = trainer._load_optimizer_and_scheduler, trainer._save_optimizer_and_scheduler
    if getattr(save, "func", None) is not _save_full:
        trainer._load_optimizer_and_scheduler = partial(_load_shard, trainer, load)
        trainer._save_optimizer_and_scheduler = partial(_save_full, trainer, save)
        trainer.create_optimizer = partial(_create, trainer, trainer.create_optimizer)
    return trainer


def _is_sharded(model: nn.Module) -> bool:
    return any(isinstance(param, DTensor) for param in model.parameters())


def _chosen(args: TrainingArguments, name: str) -> float | None:
    """Returns an argument of the Trainer's, or None if it yields to the optimizer's."""
    value = getattr(args, name)
    is_off = name == "max_grad_norm" and (value or 0) <= 0
    return None if is_off or value == getattr(TrainingArguments, name) else value


def _create(trainer: Trainer, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Applies the Trainer's arguments before a scheduler reads them, or a checkpoint loads."""
    cls, options = trainer.optimizer_cls_and_kwargs or (None, dict[str, Any]())
    ours = isinstance(cls, type) and issubclass(cls, Mars)
    with ExitStack() as undo:
        if ours and "weight_decay" in options and _chosen(trainer.args, "weight_decay") is None:
            # The Trainer writes its decay into the groups, where it would hide the optimizer's.
            undo.enter_context(patch.object(trainer.args, "weight_decay", options["weight_decay"]))
        created = create(*args, **kwargs)
    if isinstance(optimizer := unwrapped(trainer.optimizer), Mars):
        _apply_arguments(optimizer, trainer.args)
    return created


def _apply_arguments(optimizer: Mars, args: TrainingArguments) -> None:
    """Gives the optimizer the Trainer's rate and decay, and raises for any conflict."""
    if (limit := _chosen(args, "max_grad_norm")) is not None:
        common.check_clip(optimizer, "max_grad_norm", limit)
    for name, theirs in ARGUMENTS.items():
        if (value := _chosen(args, theirs)) is not None:
            _apply(optimizer, name, value)


def _apply(optimizer: Mars, name: str, value: float) -> None:
    """Sets an option in the groups that have no value of their own."""
    default, groups = optimizer.defaults[name], optimizer.param_groups
    values = [group.get(f"initial_{name}", group[name]) for group in groups]
    if name in optimizer._state.given:
        # A tensor holds the rate in fp32, and a scheduler changes it in place.
        own = values[0] if isinstance(default, Tensor) else default
        if own != value:
            raise common.conflict(ARGUMENTS[name], value, name, own)
        return
    if default and not any(values) and name == "weight_decay":
        return  # only tensors that the recipe never decays are trained
    # Beside a group with decay, one without is meant to have none.
    is_meant = default == 0 and any(values)
    following = [group for group, own in zip(groups, values) if own == default and not is_meant]
    if not following and value not in values:
        raise common.conflict(ARGUMENTS[name], value, name, values)
    if not following or default == value:
        return
    if name == "lr" and any("initial_lr" in group for group in following):
        raise ValueError(
            f"the Trainer has learning_rate={value}, but a scheduler has already read the "
            f"optimizer's lr={default}. Build the optimizer with lr={value}."
        )
    for group in optimizer.defaults, *following:
        group[name] = value


def _refuse_orthogonalised_tables(optimizer: Mars, model: nn.Module) -> None:
    """Raises if an embedding has a matrix type. Mars checks only what a Trainer builds."""
    tables = {m.weight: name for name, m in model.named_modules() if isinstance(m, nn.Embedding)}
    for group in optimizer.param_groups:
        found = [tables[param] for param in group["params"] if param in tables]
        if found and not is_elementwise(rule := group["mars_type"]):
            raise ValueError(
                f"mars_type={rule!r} would orthogonalise the embedding {found[0]}. Give the "
                "Trainer MarsRecipe instead, which builds for_model's groups."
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
