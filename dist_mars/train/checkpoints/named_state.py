"""Model and optimizer state under parameter names, the same whatever the strategy."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer

from dist_mars.train.errors import TrainError
from dist_mars.train.models.weights import whole
from dist_mars.train.strategy import Strategy


def named_state(strategy: Strategy) -> dict[str, Any]:
    """This rank's part. Options are left out: they come from the config."""
    state = {}
    for optimizer in strategy.local_optimizers:
        names = list(_parameters(strategy, optimizer))
        state.update({names[i]: dict(x) for i, x in optimizer.state_dict()["state"].items()})
    return {"model": strategy.model.state_dict(), "optimizer": state}


def load_named_state(strategy: Strategy, folder: Path) -> None:
    stored = dcp.FileSystemReader(folder).read_metadata()
    coded = any(key.endswith("_codes") for key in stored.state_dict_metadata)
    groups = [optimizer.state_dict()["param_groups"] for optimizer in strategy.local_optimizers]
    owned, changed = {}, []
    for optimizer in strategy.local_optimizers:
        owned.update(_parameters(strategy, optimizer))
        # 8-bit state has keys of its own, so DCP must be shown the kind that it is to read.
        for group in optimizer.param_groups:
            if "state_dtype" in group and (group["state_dtype"] == torch.int8) != coded:
                changed.append((group, group["state_dtype"]))
                group["state_dtype"] = torch.int8 if coded else None
                optimizer.state.clear()
    state = named_state(strategy)
    for group, dtype in changed:
        group["state_dtype"] = dtype
    # torch's optimizers have no state before their first step, so make room for what is stored.
    for key, (section, name, *field) in stored.planner_data.items():
        if section == "optimizer" and name in owned:
            entry = state["optimizer"].setdefault(name, {})
            if field[0] not in entry:
                scalar = not getattr(stored.state_dict_metadata[key], "size", ())
                entry[field[0]] = torch.zeros(()) if scalar else torch.zeros_like(owned[name])

    dcp.load(state, checkpoint_id=folder)

    strategy.model.load_state_dict(state["model"])
    for optimizer, options in zip(strategy.local_optimizers, groups):
        names = enumerate(_parameters(strategy, optimizer))
        loaded = {i: state["optimizer"][name] for i, name in names if name in state["optimizer"]}
        optimizer.load_state_dict({"param_groups": options, "state": loaded})


def stored_weights(folder: Path) -> dict[str, TensorStorageMetadata]:
    """The shape and the dtype of each of the model's tensors."""
    return {
        key.removeprefix("model."): entry
        for key, entry in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items()
        if key.startswith("model.") and isinstance(entry, TensorStorageMetadata)
    }


def misfit(strategy: Strategy, folder: Path) -> str | None:
    """The first tensor in which the stored model differs from this one."""
    state = strategy.model.state_dict()
    own = {name: tuple(x.shape) for name, x in state.items() if isinstance(x, torch.Tensor)}
    stored = {name: tuple(entry.size) for name, entry in stored_weights(folder).items()}
    for name in {**own, **stored}:
        if own.get(name) != stored.get(name):
            return (
                f"{name} is {stored.get(name, 'absent')} there and {own.get(name, 'absent')} here"
            )
    return None


def load_weights(strategy: Strategy, folder: Path) -> None:
    first: dict[torch.Tensor, str] = {}
    named = strategy.model.named_parameters(remove_duplicate=False)
    twins = {name: first[p] for name, p in named if first.setdefault(p, name) != name}
    weights = strategy.model.state_dict()
    # Read apart, or one of two tied tensors would overwrite the other.
    weights.update({name: torch.empty_like(weights[name]) for name in twins})
    dcp.load({"model": weights}, checkpoint_id=folder)
    for name, twin in twins.items():
        if not torch.equal(whole(weights[name]), whole(weights[twin])):
            raise TrainError(f"{name} and {twin} are tied here, but differ in {folder}")
    strategy.model.load_state_dict(weights)


def _parameters(strategy: Strategy, optimizer: Optimizer) -> dict[str, torch.Tensor]:
    """In the order in which the optimizer's state dict numbers them."""
    names = {id(p): name for name, p in strategy.model.named_parameters()}
    return {names[id(p)]: p for group in optimizer.param_groups for p in group["params"]}
