"""Gets and loads model and optimizer state by parameter name, the same under every strategy."""

from typing import Any

import torch
from torch.optim import Optimizer

from dist_mars.train.checkpoints.extra_state import load_extra_state, split_extra_state
from dist_mars.train.checkpoints.reader import Reader, is_extra_state
from dist_mars.train.errors import TrainError
from dist_mars.train.models.weights import full_tensor, tied_names
from dist_mars.train.strategy import Strategy


def named_state(strategy: Strategy) -> dict[str, Any]:
    """Returns this rank's state. The optimizer's options are left out, as the config has them."""
    state = {}
    for optimizer in strategy.local_optimizers:
        names = list(_parameters(strategy, optimizer))
        state.update({names[i]: dict(x) for i, x in optimizer.state_dict()["state"].items()})
    return {**split_extra_state(strategy.model.state_dict()), "optimizer": state}


def load_named_state(strategy: Strategy, reader: Reader) -> None:
    stored = reader.metadata
    quantized = any(key.endswith("_codes") for key in stored.state_dict_metadata)
    groups = [optimizer.state_dict()["param_groups"] for optimizer in strategy.local_optimizers]
    owned, changed = {}, []
    for optimizer in strategy.local_optimizers:
        owned.update(_parameters(strategy, optimizer))
        # 8-bit state has keys of its own, so DCP must be shown the kind that it is to read.
        for group in optimizer.param_groups:
            if "state_dtype" in group and (group["state_dtype"] == torch.int8) != quantized:
                changed.append((group, group["state_dtype"]))
                group["state_dtype"] = torch.int8 if quantized else None
                optimizer.state.clear()
    state = named_state(strategy)
    for group, dtype in changed:
        group["state_dtype"] = dtype
    # torch's optimizers have no state before their first step, so allocate what is stored.
    for key, (section, name, *field) in stored.planner_data.items():
        if section == "optimizer" and name in owned:
            entry = state["optimizer"].setdefault(name, {})
            if field[0] not in entry:
                scalar = not getattr(stored.state_dict_metadata[key], "size", ())
                entry[field[0]] = torch.zeros(()) if scalar else torch.zeros_like(owned[name])

    reader.load({"model": state["model"], "optimizer": state["optimizer"]})

    strategy.model.load_state_dict(state["model"] | load_extra_state(strategy.model, reader))
    for optimizer, options in zip(strategy.local_optimizers, groups):
        names = enumerate(_parameters(strategy, optimizer))
        loaded = {i: state["optimizer"][name] for i, name in names if name in state["optimizer"]}
        optimizer.load_state_dict({"param_groups": options, "state": loaded})


def shape_mismatch(strategy: Strategy, reader: Reader) -> str | None:
    """Describes the first tensor whose shape differs from the stored model's, if any."""
    state = {k: x for k, x in strategy.model.state_dict().items() if not is_extra_state(k)}
    own = {name: tuple(x.shape) for name, x in state.items() if isinstance(x, torch.Tensor)}
    stored = {name: tuple(entry.size) for name, entry in reader.weights().items()}
    for name in {**own, **stored}:
        if own.get(name) != stored.get(name):
            return (
                f"{name} is {stored.get(name, 'absent')} there and {own.get(name, 'absent')} here"
            )
    return None


def load_weights(strategy: Strategy, reader: Reader) -> None:
    tied = tied_names(strategy.model)
    weights = split_extra_state(strategy.model.state_dict())["model"]
    # Read tied tensors into separate buffers, or one would overwrite the other.
    weights.update({name: torch.empty_like(weights[name]) for name in tied})
    reader.load({"model": weights})
    for name, original in tied.items():
        if not torch.equal(full_tensor(weights[name]), full_tensor(weights[original])):
            raise TrainError(f"{name} and {original} are tied here, but differ in {reader.folder}")
    strategy.model.load_state_dict(weights | load_extra_state(strategy.model, reader))


def _parameters(strategy: Strategy, optimizer: Optimizer) -> dict[str, torch.Tensor]:
    """Returns the optimizer's parameters by name, in the order of its state dict."""
    names = {id(p): name for name, p in strategy.model.named_parameters()}
    return {names[id(p)]: p for group in optimizer.param_groups for p in group["params"]}
