"""Every change that we make to torch's own objects. Those that can be undone return an `Undo`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Undo = Callable[[], Any]


def support_foreach(cls: type[Tensor]) -> None:
    """Lets clip_grad_norm_ take tensors of this class in one operation, not one by one."""
    torch.utils._foreach_utils._foreach_supported_types.append(cls)


def replace_parameters(module: nn.Module, wrap: Callable[[dict], Any]) -> Undo:
    """Wraps the dict in which `module.weight` is looked up."""
    own = module._parameters
    if not isinstance(own, dict):  # it is wrapped already
        return lambda: None
    vars(module)["_parameters"] = wrap(own)
    return lambda: vars(module).update(_parameters=own)


class _BeforeCall(NamedTuple):
    module: nn.Module
    hook: Callable[[], None]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.hook()
        return self.module._call_impl(*args, **kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the module has no hook


def before_call(module: nn.Module, hook: Callable[[], None]) -> Undo:
    """Runs `hook` before each call of `module`, unless Module.compile() was used on it.

    A forward pre-hook would be copied, pickled and scripted with the module, and turn off fused
    paths.
    """
    call = _BeforeCall(module, hook)
    if module._compiled_call_impl is None:
        vars(module)["_compiled_call_impl"] = call

    def undo() -> None:
        if module._compiled_call_impl is call:  # the key stays: a deepcopy may be iterating
            vars(module)["_compiled_call_impl"] = None

    return undo


def around_compiled(
    before_call: Callable[[Any, Any, Any], None], before_graph: Callable[[Sequence[Any]], None]
) -> Undo | None:
    """Reports each call of what torch.compile returned, before its guards, and each graph's run.

    `before_call` gets a key for the callable, what it wraps, and the arguments. `before_graph` gets
    the inputs. torch has no hook for either, but both of its wrappers call one function, which this
    replaces. Returns None if they no longer do.
    """
    from torch._dynamo import eval_frame

    original: Any = getattr(eval_frame, "_callback_from_stance", None)
    if original is None:
        return None

    def replacement(callback: Any) -> Any:
        names = sys._getframe(1).f_locals
        if callback is None:
            before_graph(names.get("args", ()))
        elif "fn" in names:
            before_call(names["self"], names["fn"], (names["args"], names["kwargs"]))
        return original(callback)

    def undo() -> None:
        eval_frame._callback_from_stance = original

    eval_frame._callback_from_stance = replacement
    seen: list[Any] = []
    report, before_graph = before_graph, seen.extend
    torch.compiler.disable(lambda _: None)(original)
    before_graph = report
    if any(thing is original for thing in seen):
        return undo
    undo()
    return None


def set_compile_callback(callback: Callable[[Any], None], wanted: bool) -> None:
    """Adds or removes a callback for the start of compilation. torch.compiler.reset() drops it."""
    from torch._dynamo.callback import callback_handler as handler

    if wanted != (callback in handler.start_callbacks):
        (handler.register_start_callback if wanted else handler.remove_start_callback)(callback)
