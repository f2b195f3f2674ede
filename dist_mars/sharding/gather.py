"""Gives the model every rank's new weights: at once, or while the next forward pass begins.

While its bucket is in flight a parameter has a subclass of its own class, whose
`__torch_function__` waits and puts the class back. Forward hooks alone would miss an EMA, a
state dict, and a weight that is used outside its module. But they catch what bypasses
`__torch_function__` inside its own module, such as a TorchScript function, so there is one too.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from dist_mars.compat import private
from dist_mars.kernels.upload import capturing
from dist_mars.sharding.streams import SideStream
from dist_mars.sharding.transports.base import Route, Transfer

_FLIGHTS: dict[int, "Flight"] = {}  # by the parameter's id
_LOCK = threading.RLock()
_HOOKS: list[Any] = []  # the hook on all modules, which exists only while a weight is in flight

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
_FUSED_IN_EVAL = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention


def gather_now(routes: Sequence[Route]) -> None:
    transfers = [_start(route) for route in routes if not route.gather.buffered]
    for _ in _in_turn([route for route in routes if route.gather.buffered]):
        pass
    for transfer in transfers:
        transfer.wait()


def start_gathers(routes: Sequence[Route], side: SideStream) -> list["Flight"]:
    """The buckets travel in their order. Whoever touches a weight waits for its bucket."""
    device = routes[0].bucket.weights.device
    if capturing(device):  # a graph must end with its streams joined
        gather_now(routes)
        return []
    waits: list[Callable[[], None]]
    if side:
        model_stream = torch.cuda.current_stream(device)
        with side.after_current():
            waits = [side.marker(model_stream) for _ in _in_turn(routes)]
    else:
        if direct := [route for route in routes if not route.gather.buffered]:
            # The rest are small, and would queue behind all of these on the same connections.
            gather_now([route for route in routes if route.gather.buffered])
            routes = direct
        waits = [_start(route).wait for route in routes]
    return [Flight(route.bucket.params, wait, keeps=route) for route, wait in zip(routes, waits)]


def _start(route: Route) -> Transfer:
    # Neither gloo nor a write into a view of the same memory is sure to tell autograd.
    torch.autograd.graph.increment_version(route.bucket.params)
    return Transfer(route.gather.hops(route.bucket.weights, route.bucket.wholes))


def _in_turn(routes: Sequence[Route]) -> Iterator[None]:
    """Unpacks one bucket while the next travels, and yields after each."""
    for transfer, _ in pairwise(chain(map(_start, routes), [None])):
        cast(Transfer, transfer).wait()
        yield


class Flight:
    """`params` until `wait` has been called. It `keeps` the memory that is still in use."""

    def __init__(self, params: Sequence[Tensor], wait: Callable[[], None], keeps: Any) -> None:
        self._params, self._wait, self._keeps = params, wait, keeps
        self._classes = list(map(type, params))
        private.before_compiling(_land_all)
        if not _HOOKS:
            _HOOKS.append(nn.modules.module.register_module_forward_pre_hook(_before_forward))
        _FLIGHTS.update(dict.fromkeys(map(id, params), self))
        for param, cls in zip(params, self._classes):
            param.__class__ = _in_flight(cls)

    def land(self) -> None:
        with _LOCK:
            if not self._params:
                return
            params, self._params = self._params, ()
            try:
                with private.outside_modes():
                    self._wait()
            finally:
                for param, cls in zip(params, self._classes):
                    param.__class__ = cls
                    del _FLIGHTS[id(param)]
                del self._wait, self._keeps
                if not _FLIGHTS:
                    _HOOKS.pop().remove()


def land(things: Sequence[Any]) -> bool:
    """Waits for those that are weights in flight. Returns whether there were any."""
    flights = [flight for flight in map(_FLIGHTS.get, map(id, things)) if flight]
    for flight in flights:
        flight.land()
    return bool(flights)


@private.not_compiled
def _before_forward(module: nn.Module, args: Any) -> None:
    # A forward that was replaced, as by a CUDA graph, and torch's fast paths for evaluation
    # use the children's weights without calling the children.
    with_children = "forward" in vars(module) or (
        not module.training and isinstance(module, _FUSED_IN_EVAL)
    )
    land([*module.parameters()] if with_children else private.own_parameters(module))


def _land_all(*_: Any) -> None:
    for flight in list(_FLIGHTS.values()):
        flight.land()


@functools.cache
def _in_flight(cls: type) -> type:
    @private.not_compiled
    def torch_function(
        _: type, function: Callable, types: Any, args: Sequence = (), kwargs: Any = None
    ) -> Any:
        if function in _HARMLESS:
            with private.plain_tensors():
                return function(*args, **kwargs or {})
        if not land(private.leaves((args, kwargs))):  # it is inside some container of torch's
            _land_all()
        return function(*args, **kwargs or {})

    def deep_copy(self: Any, memo: dict) -> Any:
        land([self])  # Parameter's own would give the copy this class
        return self.__deepcopy__(memo)

    methods = {"__torch_function__": classmethod(torch_function), "__deepcopy__": deep_copy}
    return type(f"{cls.__name__}InFlight", (cls,), methods | {"__slots__": ()})
