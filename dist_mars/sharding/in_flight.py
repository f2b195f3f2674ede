"""Makes whoever wants a weight wait, while its new value is on the way.

There are four ways to a weight, and each is watched until its bucket has landed:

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

from dist_mars.compat import private

_FLIGHTS: dict[int, tuple["Flights", int]] = {}  # by the parameter's id, with its bucket's number
_LOCK = threading.RLock()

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


class Flight(NamedTuple):
    params: Sequence[Tensor]
    wait: Callable[[], None]
    keeps: Any  # the memory that is in use until then


class Flights:
    """One optimizer's buckets, which arrive in the order in which they left."""

    def __init__(self) -> None:
        self.wanted_at_once = False  # whether a forward pass began by asking for every weight
        self.weights: set[int] = set()
        self._queue: deque[tuple[int, Flight, ExitStack]] = deque()
        self._failure: Exception | None = None

    def take_off(self, flights: Sequence[Flight], model: nn.Module | None) -> None:
        private.before_compiling(_land_all)
        with _LOCK:  # another thread must not land what is half marked
            _land([id(param) for flight in flights for param in flight.params])
            for number, flight in enumerate(flights):
                self._queue.append((number, flight, ExitStack()))
                for param in flight.params:
                    _FLIGHTS[id(param)] = self, number
                    param.__class__ = _in_flight(type(param))
            self.weights = {id(param) for flight in flights for param in flight.params}
            for module in model.modules() if model is not None else ():
                self._watch(module)

    def _watch(self, module: nn.Module) -> None:
        opaque = _has_opaque_forward(module)
        used = module.parameters() if opaque else private.own_parameters(module)
        if keys := [key for key in map(id, used) if key in self.weights]:
            last = max(_FLIGHTS[key][1] for key in keys)
            if not opaque:  # so that waiting for one weight leaves its module as guards expect it
                _FLIGHTS.update(dict.fromkeys(keys, (self, last)))
            *_, undo = self._queue[last]
            wait = functools.partial(_before_call, keys, opaque)
            undo.callback(private.before_call(module, wait))
            undo.callback(private.replace_parameters(module, _Parameters))

    def land(self, last: float = float("inf")) -> None:
        """Waits for the buckets up to number `last`."""
        with _LOCK:
            while self._queue and self._queue[0][0] <= last:
                _, flight, undo = self._queue[0]
                try:
                    if self._failure is None:
                        flight.wait()  # no tensor is touched here, but a signal's handler may run
                except Exception as failure:
                    self._failure, last = failure, float("inf")  # the rest will never come
                if not self._queue or self._queue[0][1] is not flight:  # that handler has landed it
                    continue
                self._queue.popleft()
                undo.close()
                for param in flight.params:
                    _restore(param)
                    del _FLIGHTS[id(param)]
            if self._failure is not None:
                raise self._failure

    def finish(self) -> None:
        """Also raises a failure that another thread, or a fork, has met first."""
        try:
            self.land()
        finally:
            self._failure = None


def _land(keys: Iterable[int]) -> bool:
    """Waits for those ids that are of weights in flight. Returns whether there were any."""
    found = [entry for entry in map(_FLIGHTS.get, keys) if entry]
    for flights, number in found:
        flights.land(number)
    return bool(found)


def _land_all(*_: Any) -> None:
    _land(list(_FLIGHTS))


@functools.cache
def watch_process() -> bool:
    """Call it before any flight. Returns whether compiled code can be made to wait."""
    # A child inherits no thread that could finish a transfer, or release the lock.
    release = _LOCK.release
    os.register_at_fork(before=_before_fork, after_in_parent=release, after_in_child=release)
    return private.around_compiled(_before_compiled_call, _before_graph)


def _before_fork() -> None:
    _LOCK.acquire()
    _land_all()


# Torch operations


class _InFlight:
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """type(p)(...) makes a tensor of the usual class."""
        _land(map(id, args))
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
            if not _land(map(id, given)):  # it is inside some container of torch's
                _land_all()
            for thing in given:
                _restore(thing)  # as_subclass(type(p)) gives the class to a stranger
        return function(*args, **kwargs or {})


@functools.cache
def _in_flight(cls: type) -> type:
    return type(cls.__name__, (_InFlight, cls), {"__slots__": ()})


def _restore(thing: Any) -> None:
    if issubclass(type(thing), _InFlight):
        thing.__class__ = type(thing).__bases__[1]


# Modules


class _Parameters(UserDict):
    """Stands in for a module's dict. Fetching a weight waits, and listing them does not."""

    def __init__(self, data: dict) -> None:
        self.data = data

    @private.not_compiled
    def __getitem__(self, name: str) -> Any:
        _land([id(self.data[name])])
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
    """A CUDA graph in its place uses the children's weights unseen. A wrapper still calls them."""
    if "forward" not in vars(module) or private.wrapped_module(module) is not None:
        return False
    inner = inspect.unwrap(module.forward)
    return inspect.unwrap(type(module).forward) is not getattr(inner, "__func__", inner)


@private.not_compiled
def _before_call(keys: Sequence[int], opaque: bool) -> None:
    (_land_together if opaque else _land)(keys)


def _land_together(keys: Sequence[int]) -> None:
    """For a call inside which nothing can wait."""
    if torch.is_grad_enabled():
        for flights in {entry[0] for entry in map(_FLIGHTS.get, keys) if entry}:
            flights.wanted_at_once |= flights.weights.issubset(keys)
    _land(keys)


# Compiled code


class _Compiled(threading.local):
    """The compiled call that this thread began last."""

    left: frozenset[int] = frozenset()  # the weights that it did not wait for
    others: set[int]


_COMPILED = _Compiled()
# For each compiled callable, the weights that it has taken from elsewhere, such as a closure.
_OTHERS: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def _before_compiled_call(key: Any, function: Any, args: Any) -> None:
    if _FLIGHTS:
        function = inspect.unwrap(function, stop=inspect.ismethod)
        given = [getattr(function, "__self__", function), *private.leaves(args)]
        modules = [thing for thing in given if isinstance(thing, nn.Module)]
        _COMPILED.others = _OTHERS.setdefault(key, set())
        _land_together([id(param) for module in modules for param in module.parameters()])
        _land([*map(id, given), *_COMPILED.others])
        _COMPILED.left = frozenset(_FLIGHTS)
    else:
        _COMPILED.left = frozenset()


def _before_graph(inputs: Sequence[Any]) -> None:
    """Next time its caller waits for these before the guards, or it would compile at each step."""
    if _COMPILED.left and (others := _COMPILED.left.intersection(map(id, inputs))):
        _COMPILED.others |= others
    if _FLIGHTS:
        _land(map(id, inputs))
