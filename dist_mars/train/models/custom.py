"""Builds the user's own model class, which `model._target_` names."""

import inspect
import os
import sys

from hydra.utils import instantiate
from torch import nn

from dist_mars.train.errors import TrainError
from dist_mars.train.settings.config import escape
from dist_mars.train.settings.schema import CustomConfig


def build_custom(cfg: CustomConfig) -> nn.Module:
    # `python -m` finds a module in the working folder, and so should the `dist-mars` script.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        target = instantiate({"_target_": cfg._target_, "_partial_": True})
        takes = inspect.signature(target).parameters
        sizes = {key: getattr(cfg, key) for key in ("vocab_size", "seq_len") if key in takes}
        # Hydra resolves the values twice.
        call = {"_target_": cfg._target_, **sizes, **escape(escape(cfg.arguments))}
        model = instantiate(call, _convert_="all")
    except Exception as error:  # the user's code may raise anything, and Hydra wraps it
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        words = " ".join(f"{type(cause).__name__}: {cause}".split())
        raise TrainError(f"cannot build model._target_={cfg._target_}: {words}") from None
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise TrainError(f"model._target_={cfg._target_} must give an nn.Module with parameters")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise TrainError(f"model._target_={cfg._target_} has lazy layers; give them their sizes")
    return model
