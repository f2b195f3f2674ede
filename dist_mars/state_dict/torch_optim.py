"""Translates the groups and state of torch's own optimizers into ours."""

import warnings
from collections.abc import Mapping
from typing import Any

from dist_mars.options import DEFAULTS

SECOND_MOMENTS: dict[str | None, str] = {"adamw": "exp_avg_sq", "adamax": "exp_inf"}
_MUON_ONLY = ("momentum", "nesterov", "adjust_lr_fn", "eps")


def rule_of(group: Mapping[str, Any]) -> str | None:
    """Returns the mars_type of the torch optimizer that wrote `group`, if we have its rule."""
    if "gamma" in group:
        return None
    if "adjust_lr_fn" in group:
        return "muon" if group["adjust_lr_fn"] == "match_rms_adamw" else "shampoo"
    if "betas" in group and "amsgrad" in group:
        return "adamw"
    # Its group has no key of its own, and lacks those of its kin, such as NAdam and RAdam.
    others = group.keys() & {"decoupled_weight_decay", "decoupled", "momentum_decay"}
    adamax = {"betas", "differentiable"} <= group.keys() and not others
    return "adamax" if adamax else None


def translated_group(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """Returns their options as ours. The clip is off, since the moments were made without one."""
    rule, group = rule_of(theirs), dict(theirs) | {"clip_threshold": None, "betas_1d": None}
    if ours["clip_threshold"] not in (None, DEFAULTS["clip_threshold"]):
        warnings.warn(
            f"clip_threshold={ours['clip_threshold']} would shrink the steps, since the loaded "
            "moments were made without it. It is now None; to clip, use max_grad_norm.",
            stacklevel=2,
        )
    if rule == "adamax":
        group["decoupled_weight_decay"] = False
        if ours["mars_type"] in ("adamw", "adamax"):
            group |= {"mars_type": rule, "optimize_1d": True}
    elif rule != "adamw":
        group = {key: value for key, value in group.items() if key not in _MUON_ONLY}
        group |= {"betas": (theirs["momentum"], ours["betas"][1]), "decoupled_weight_decay": True}
        if theirs["nesterov"] and not ours["gamma"]:
            group["gamma"] = 1 - theirs["momentum"]
        if ours["mars_type"] in ("adamw", "muon", "shampoo"):
            group["mars_type"] = rule
    return group


def translated_entry(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Makes Muon's buffer both exp_avg and last_grad, which continues Nesterov momentum."""
    if (buffer := entry.get("momentum_buffer")) is None:
        return entry
    return {"step": 1, "exp_avg": buffer, "last_grad": buffer}
