"""The tuned settings that `for_model` gives to each of a model's tensors."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.groups import Choice, Overrides, choices, merge_into_groups
from dist_mars.options import DEFAULTS, checked, option_needing_last_grad

COMMON = {"weight_decay": 0.1, "clip_threshold": None, "max_grad_norm": 1.0, "skip_nonfinite": True}
MATRIX = {"betas": (0.9, 0.95), "gamma": 0.4}
ELEMENTWISE = {"betas": DEFAULTS["betas"], "gamma": DEFAULTS["gamma"]}
# A correction as strong as the matrices' harms the embeddings and the head.
PLAIN_ADAMW = {"betas": (0.95, 0.95), "gamma": 0.0}


def arguments(
    model: nn.Module, mars_type: str, overrides: Overrides | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the constructor's arguments. The defaults, plain AdamW, suit groups added later."""
    mars_type, given = checked({"mars_type": mars_type})["mars_type"], checked(options)
    defaults = COMMON | PLAIN_ADAMW | {"weight_decay_1d": 0.0} | given
    defaults["gamma"] = PLAIN_ADAMW["gamma"]
    chosen = list(choices(model, mars_type, overrides))
    unknown = [choice for choice in chosen if choice.unknown and not is_elementwise(mars_type)]
    if 2 * sum(c.param.numel() for c in unknown) > sum(p.numel() for p in model.parameters()):
        names = ", ".join(f"{c.name} {tuple(c.param.shape)}" for c in unknown[:4])
        raise ValueError(
            f"most of the weights are in bare tensors that for_model cannot classify: {names}. "
            f'Choose their rule, as in overrides={{"{unknown[0].name}": {{"mars_type": '
            f'"{mars_type}", "stacked": True}}}} for a batch of matrices, or "adamw" for a table.'
        )
    groups = merge_into_groups((c, _merge_options(c, mars_type, given)) for c in chosen)
    if "keep_last_grad" not in given:
        groups = [{"keep_last_grad": needs_last_grad(defaults | g)} | g for g in groups]
    return {"params": groups, **options, **defaults}


def needs_last_grad(group: Mapping[str, Any]) -> bool:
    return option_needing_last_grad(group) is not None


def _merge_options(choice: Choice, mars_type: str, given: dict[str, Any]) -> dict[str, Any]:
    """Merges the recipe, the user's options and the tensor's override. A later one wins."""
    rule = (choice.options | choice.override)["mars_type"]
    plain = rule == "adamw" and not (choice.hidden and mars_type == "adamw")
    tuned = PLAIN_ADAMW if plain else ELEMENTWISE if is_elementwise(rule) else MATRIX
    # Unless it is None, betas_1d would hide an override's betas from the 1-D tensors.
    options = tuned | {"betas_1d": None} | choice.options
    if choice.transposed and rule in ("normuon", "shampoo"):  # the others are symmetric
        options["transposed"] = True
    # The user's weight_decay and gamma do not reach tensors for which the recipe turns them off.
    protected = ("weight_decay", "gamma") if plain else ("weight_decay",)
    options |= {k: given[k] for k in options if k in given and k not in protected}
    return options | choice.override
