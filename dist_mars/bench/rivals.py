"""Finds other libraries' MARS and 8-bit AdamW, where they are installed."""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any


@functools.cache
def timm_optim() -> Any:
    """Returns timm.optim, or None. It skips timm's models, which need a matching torchvision."""
    if "timm" in sys.modules:
        return importlib.import_module("timm.optim")
    spec = importlib.util.find_spec("timm")
    if spec is None:
        return None
    models: Any = types.SimpleNamespace(group_parameters=None)
    sys.modules.update({"timm": importlib.util.module_from_spec(spec), "timm.models": models})
    try:
        return importlib.import_module("timm.optim")
    finally:
        del sys.modules["timm"], sys.modules["timm.models"]


def other_mars() -> dict[str, Callable[..., Any]]:
    found = {}
    if timm_optim():
        found["timm Mars"] = timm_optim().Mars
    if importlib.util.find_spec("pytorch_optimizer"):
        found["pytorch_optimizer MARS"] = importlib.import_module("pytorch_optimizer").MARS
    return found


def other_8_bit() -> dict[str, Callable[..., Any]]:
    if not importlib.util.find_spec("torchao"):
        return {}
    return {"torchao AdamW8bit": importlib.import_module("torchao.optim").AdamW8bit}
