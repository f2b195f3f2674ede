"""Makes whoever reads a weight wait until its all-gather has finished.

There are four ways to a weight, and each is watched until its bucket has arrived:

- A torch operation. The parameter has a subclass of its own class, with a `__torch_function__`.
- `module.weight`, whose value may go on to what bypasses that, such as vmap or TorchScript.
- Its module's call, which may use an alias.
- Compiled code, which reads memory without asking, and whose guards must find none of the above.
"""

import functools
import inspect
import os
import threading
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dist_mars.compat import patches, private

_PENDING: dict[int, tuple["PendingParams", int]] = {}  # a parameter's id: its bucket's number
_LOCK = threading.RLock()
_OPEN: weakref.WeakSet["PendingParams"] = weakref.WeakSet()
_UNDO: list[patches.Undo] = []

# What does not read a weight's values, and so need not wait.
_ATTRIBUTES = (
    "grad shape ndim dtype device layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta "
    "is_sparse itemsize nbytes"
)
_METHODS = (
    "size dim numel nelement stride element_size is_contiguous is_complex is_floating_point "
    "get_device __len__"
)
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    Tensor.grad.__set__,  # type: ignore[union-attr]
}


class PendingBucket(NamedTuple):
    params: Sequence[Tensor]
    wait: Callable[[], None]
    memory: Any  # the memory that is in use until then


class PendingParams:
    """One optimizer's pending all-gathers, which finish in the order in which they started."""

    def __init__(self) -> None:
        self.are_needed_at_once = False  # whether a forward pass began by asking for every weight
        self.weights: set[int] = set()
        self._queue: deque[tuple[int, PendingBucket, ExitStack]] = deque()
        self._failure: Exception | None = None
        _OPEN.add(self)
        if not _UNDO and (undo := patches.around_compiled(_before_compiled_call, _before_graph)):
            _UNDO.append(undo)
        self.can_make_compiled_code_wait = bool(_UNDO)

    def close(self) -> None:
        """Takes our patches off the compiler, unless another optimizer still needs them."""
        _OPEN.discard(self)
        if not _OPEN:
            patches.set_compile_callback(_wait_for_all, wanted=False)
            while _UNDO:
                _UNDO.pop()()

    def start(self, buckets: Sequence[PendingBucket], model: nn.Module | None) -> None:
        patches.set_compile_callback(_wait_for_all, wanted=True)
        with _LOCK:  # another thread must not wait for what is half marked
            _wait_for([id(param) for bucket in buckets for param in bucket.params])
            for number, bucket in enumerate(buckets):
                self._queue.append((number, bucket, ExitStack()))
                for param in bucket.params:
                    _PENDING[id(param)] = self, number
                    param.__class__ = _pending_class(type(param))
            self.weights = {id(param) for bucket in buckets for param in bucket.params}
            for module in model.modules() if model is not None else ():
                self._watch(module)

    def _watch(self, module: nn.Module) -> None:
        opaque = _has_opaque_forward(module)
        used = module.parameters() if opaque else private.own_parameters(module)
        if keys := [key for key in map(id, used) if key in self.weights]:
            last = max(_PENDING[key][1] for key in keys)
            if not opaque:  # so that waiting for one weight leaves its module as guards expect it
                _PENDING.update(dict.fromkeys(keys, (self, last)))
            *_, undo = self._queue[last]
            wait = functools.partial(_before_call, keys, opaque)
            undo.callback(patches.before_call(module, wait))
            undo.callback(patches.replace_parameters(module, _Parameters))

    def wait(self, last: float = float("inf")) -> None:
        """Waits for the buckets up to number `last`."""
        with _LOCK:
            while self._queue and self._queue[0][0] <= last:
                _, bucket, undo = self._queue[0]
                try:
                    if self._failure is None:
                        bucket.wait()  # no tensor is touched here, but a signal's handler may run
                except Exception as failure:
                    self._failure, last = failure, float("inf")  # the rest will never come
                if not self._queue or self._queue[0][1] is not bucket:
                    continue  # that handler has waited for it
                self._queue.popleft()
                undo.close()
                for param in bucket.params:
                    _restore(param)
                    del _PENDING[id(param)]
            if self._failure is not None:
                raise self._failure

    def wait_for_all(self) -> None:
        """Waits for every bucket. Also raises a failure that another thread has met first."""
        try:
            self.wait()
        finally:
            self._failure = None


def _wait_for(keys: Iterable[int]) -> bool:
    """Waits for the pending weights among these ids. Returns whether there were any."""
    found = [entry for entry in map(_PENDING.get, keys) if entry]
    for pending, number in found:
        pending.wait(number)
    return bool(found)


def _wait_for_all(*_: Any) -> None:
    _wait_for(list(_PENDING))


def _before_fork() -> None:
    _LOCK.acquire()
    _wait_for_all()


# A child inherits no thread that could finish a gather, or release the lock. Python cannot remove
# such handlers, so they are set once, and do nothing unless a gather is pending.
os.register_at_fork(
    before=_before_fork, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


# Torch operations


class _PendingParam:
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Makes a tensor of the usual class, for code that calls type(p)(...)."""
        _wait_for(map(id, args))
        return cls.__bases__[1](*args, **kwargs)

    @classmethod
    @private.not_compiled
    def __torch_function__(
        cls, function: Callable, types: Any, args: Sequence = (), kwargs: Any = None
    ) -> Any:
        if function in _HARMLESS:
            with private.plain_tensors():
                return function(*args, **kwargs or {})
        given = private.leaves((args, kwargs))
        with _LOCK:
            if not _wait_for(map(id, given)):  # it is inside some container of torch's
                _wait_for_all()
            for thing in given:
                _restore(thing)  # as_subclass(type(p)) gives the class to a stranger
        return function(*args, **kwargs or {})


@functools.cache
def _pending_class(cls: type) -> type:
    return type(cls.__name__, (_PendingParam, cls), {"__slots__": ()})


def _restore(thing: Any) -> None:
    if issubclass(type(thing), _PendingParam):
        thing.__class__ = type(thing).__bases__[1]


# Modules


class _Parameters(UserDict):
    """Stands in for a module's dict. Fetching a weight waits, and listing them does not."""

    def __init__(self, data: dict) -> None:
        self.data = data

    @private.not_compiled
    def __getitem__(self, name: str) -> Any:
        _wait_for([id(self.data[name])])
        return self.data[name]

    def items(self) -> Any:
        return self.data.items()

    def values(self) -> Any:
        return self.data.values()

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce__(self) -> Any:
        return type(self.data), (), None, None, iter(self.items())


def _has_opaque_forward(module: nn.Module) -> bool:
    """Returns whether forward was replaced, as by a CUDA graph, which reads weights unseen."""
    if "forward" not in vars(module) or private.wrapped_module(module) is not None:
        return False
    inner = inspect.unwrap(module.forward)
    return inspect.unwrap(type(module).forward) is not getattr(inner, "__func__", inner)


@private.not_compiled
def _before_call(keys: Sequence[int], opaque: bool) -> None:
    (_wait_before_opaque_call if opaque else _wait_for)(keys)


def _wait_before_opaque_call(keys: Sequence[int]) -> None:
    """Waits for all weights of a call inside which nothing can wait."""
    if torch.is_grad_enabled():
        for pending in {entry[0] for entry in map(_PENDING.get, keys) if entry}:
            pending.are_needed_at_once |= pending.weights.issubset(keys)
    _wait_for(keys)


# Compiled code


class _Compiled(threading.local):
    """The compiled call that this thread began last."""

    left: frozenset[int] = frozenset()  # the weights that it did not wait for
    others: set[int]


_COMPILED = _Compiled()
# For each compiled callable, the weights that it has taken from elsewhere, such as a closure.
_OTHERS: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def _before_compiled_call(key: Any, function: Any, args: Any) -> None:
    if _PENDING:
        function = inspect.unwrap(function, stop=inspect.ismethod)
        given = [getattr(function, "__self__", function), *private.leaves(args)]
        modules = [thing for thing in given if isinstance(thing, nn.Module)]
        _COMPILED.others = _OTHERS.setdefault(key, set())
        _wait_before_opaque_call([id(param) for module in modules for param in module.parameters()])
        _wait_for([*map(id, given), *_COMPILED.others])
        _COMPILED.left = frozenset(_PENDING)
    else:
        _COMPILED.left = frozenset()


def _before_graph(inputs: Sequence[Any]) -> None:
    """Waits for a graph's inputs, and records them, so that next time its guards pass."""
    if _COMPILED.left and (others := _COMPILED.left.intersection(map(id, inputs))):
        _COMPILED.others |= others
    if _PENDING:
        _wait_for(map(id, inputs))
