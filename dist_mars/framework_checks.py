"""Refuses groups or a clip that would be silently wrong under the framework that uses Mars."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dist_mars.compat import introspection, private
from dist_mars.compat.introspection import FACTORIES, HF_TRAINER, TRAINERS, Callers
from dist_mars.groups import check_only_hidden

OVERRULED = (
    "the Trainer has {}={}, but the optimizer would clip again at max_grad_norm={}. Add our "
    "ShardedMarsCallback to the Trainer, or give the optimizer max_grad_norm=None."
)
PIPELINED = (
    "this optimizer has one stage of a pipeline, so for_model's clip would not see the whole "
    "model's norm. Pass max_grad_norm=None, and clip over all stages before step(). A checkpoint "
    "brings its own max_grad_norm, so after a load set it to None in each group. To clip each "
    "stage by its own norm, pass max_grad_norm=1.0."
)


def check_factory_groups(callers: Callers, groups: list[dict[str, Any]], cls: str) -> None:
    """Raises if a framework built groups that give a matrix type to an embedding or a head."""
    variables = (v for module in FACTORIES for v in callers.get(module, {}).values())
    model = next((value for value in variables if isinstance(value, nn.Module)), None)
    if model is not None:
        check_only_hidden(model, groups, cls)


def check_trainer_clip(callers: Callers, max_grad_norm: float) -> None:
    """Raises if our clip would overrule one that the user gave to a calling Trainer."""
    for module in callers.keys() & TRAINERS:
        trainer = callers[module]["self"]
        if module == HF_TRAINER:
            name, theirs = "max_grad_norm", trainer.args.max_grad_norm
            is_chosen = theirs != 1.0  # the default
        else:
            name, theirs = "gradient_clip_val", trainer.gradient_clip_val
            is_chosen = trainer.gradient_clip_algorithm != "value"
        if is_chosen and (theirs or 0) > max_grad_norm:
            raise ValueError(OVERRULED.format(name, theirs, max_grad_norm))


def check_not_pipelined(params: Sequence[Tensor]) -> None:
    """Raises if `params` are trained in a torch.distributed.pipelining stage, among other ranks."""
    cls = private.pipeline_stage_class()
    for stage in introspection.instances(cls) if cls else ():
        # One whose constructor raised may lack this attribute.
        trains = getattr(stage, "has_backward", False)
        if trains and stage.group_size > 1 and set(params) & set(stage.submod.parameters()):
            raise ValueError(PIPELINED)
