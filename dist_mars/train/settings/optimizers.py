"""Chooses the optimizers, their parameter groups and their options from the config."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dist_mars import Mars, param_groups
from dist_mars.recipe import needs_last_grad
from dist_mars.train.errors import TrainError
from dist_mars.train.settings.schema import MarsConfig, MuonConfig, OptimizerConfig

Group = dict[str, Any]


class OptimizerPlan(NamedTuple):
    """An optimizer not yet built, so that a strategy can shard or wrap it."""

    cls: Any
    groups: list[Group]
    options: dict[str, Any]


def _embeddings(model: nn.Module, with_head: bool) -> set[Tensor]:
    """Returns the embeddings, or `with_head` every matrix that `param_groups` leaves to AdamW."""
    key, value = ("mars_type", "adamw") if with_head else ("weight_decay", 0)
    spared = [group for group in param_groups(model, "muon") if group.get(key) == value]
    return {p for group in spared for p in group["params"] if p.ndim >= 2}


def choose_groups(
    cfg: OptimizerConfig,
    model: nn.Module,
    embeddings: Callable[[nn.Module, bool], set[Tensor]] = _embeddings,
    overrides: dict[str, Group] | None = None,
) -> list[Group]:
    """Returns a new run's groups, with names in place of parameters, as checkpoints store them."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if p.requires_grad}
    groups: list[Group] = [{"params": list(names)}]
    try:
        if isinstance(cfg, MarsConfig):
            if cfg.auto_groups:
                groups = _auto_groups(cfg, model, overrides)
            for key in ("mars_type", "gamma"):
                if (value := getattr(cfg, f"embedding_{key}")) is not None:
                    groups = _split_off(groups, embeddings(model, True), **{key: value})
        else:
            if isinstance(cfg, MuonConfig):
                hidden = {p for p in names if p.ndim == 2} - embeddings(model, True)
                groups = _split_off(groups, hidden, muon=True)
            groups = _split_off(groups, {p for p in names if p.ndim < 2}, weight_decay=0.0)
        if not cfg.decay_embeddings:
            groups = _split_off(groups, embeddings(model, False), weight_decay=0.0)
    except TypeError as error:  # a scripted model hides the kinds of its layers
        raise TrainError(f"optimizer: {error}, or use optimizer=mars or adamw") from None
    return [{**group, "params": [names[p] for p in group["params"]]} for group in groups]


def plan_optimizers(
    cfg: OptimizerConfig, model: nn.Module, named: list[Group]
) -> list[OptimizerPlan]:
    """Returns one plan, or two for torch's Muon, which takes only the hidden matrices."""
    params = dict(model.named_parameters())
    groups = [{**group, "params": [params[name] for name in group["params"]]} for group in named]
    if isinstance(cfg, MarsConfig):
        options = _mars_options(cfg)
        if cfg.for_model:
            groups = [g | {"keep_last_grad": needs_last_grad(options | g)} for g in groups]
        return [OptimizerPlan(Mars, groups, options)]

    shared = {"lr": cfg.lr, "weight_decay": cfg.weight_decay}
    options = {**shared, "betas": tuple(cfg.betas), "eps": cfg.eps, "fused": True}
    adamw = OptimizerPlan(torch.optim.AdamW, [g for g in groups if "muon" not in g], options)
    if not isinstance(cfg, MuonConfig):
        return [adamw]
    muon = {"momentum": cfg.momentum, "nesterov": cfg.nesterov, "ns_steps": cfg.ns_steps}
    options = {**shared, **muon, "adjust_lr_fn": "match_rms_adamw"}
    options["ns_coefficients"] = tuple(cfg.ns_coefficients)
    hidden = [p for group in groups if "muon" in group for p in group["params"]]
    return [OptimizerPlan(torch.optim.Muon, [{"params": hidden}], options), adamw]


def check_options(cfg: OptimizerConfig) -> None:
    """Builds the optimizers on a tiny model, so that they refuse bad options early."""
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 3), nn.Linear(3, 2))
    if isinstance(cfg, MarsConfig):  # only the ranks know whether their device has a fused kernel
        cfg = replace(cfg, fused=None)
    try:
        for plan in plan_optimizers(cfg, model, choose_groups(cfg, model)):
            plan.cls(plan.groups, **plan.options)
    except ValueError as error:
        raise TrainError(f"optimizer: {error}") from None


def low_precision(name: str | None) -> torch.dtype | None:
    return None if name in (None, "float32") else getattr(torch, name)


def _mars_options(cfg: MarsConfig) -> dict[str, Any]:
    accepted = inspect.signature(Mars).parameters
    options = {key: value for key, value in asdict(cfg).items() if key in accepted}
    return options | {"state_dtype": low_precision(cfg.state_dtype)}


def _auto_groups(cfg: MarsConfig, model: nn.Module, overrides: Any) -> list[Group]:
    """Returns the library's groups, without the options that the config decides."""
    if cfg.for_model:
        groups = _recipe_groups(cfg, model, overrides)
    else:
        groups = param_groups(model, cfg.mars_type, overrides=overrides)
    # ZeRO partitions a group's tensors but not their names. `plan_optimizers` sets keep_last_grad.
    dropped = ["param_names", "weight_decay_1d", "keep_last_grad"]
    if cfg.decay_embeddings:
        dropped += ["weight_decay"]
    if not cfg.split_fused:
        dropped += ["split_sizes", "split_dim"]
    return [{key: value for key, value in g.items() if key not in dropped} for g in groups]


def _recipe_groups(cfg: MarsConfig, model: nn.Module, overrides: Any) -> list[Group]:
    """Returns the groups of `Mars.for_model`, with the options that differ from the config's."""
    options = _mars_options(cfg)
    defaults = Mars(model.parameters(), **options).defaults
    # The config's betas and gamma are for the hidden matrices: the groups that have a gamma.
    hidden = {key: options.pop(key) for key in ("betas", "gamma")}
    groups = Mars.for_model(model, overrides=overrides, **options).param_groups
    return [
        {"params": group["params"]} | {k: group[k] for k in defaults if group[k] != defaults[k]}
        for group in (g | hidden if g["gamma"] else g for g in groups)
    ]


def _split_off(groups: list[Group], tensors: set[Tensor], **options: Any) -> list[Group]:
    """Moves these tensors into groups of their own, which also get `options`."""
    result = []
    for group in groups:
        if rest := [p for p in group["params"] if p not in tensors]:
            result.append({**group, "params": rest})
        if chosen := [p for p in group["params"] if p in tensors]:
            result.append({**group, **options, "params": chosen})
    return result
