"""Gives the model every rank's new weights: at once, or while the next forward pass begins.

Overlapped gathers have a process group of their own, so that no other collective queues behind
them. A reader only ever waits, since it may be one rank alone. On a GPU, step() queues every hop on
the side stream. On CPUs a thread takes them in turn.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from multiprocessing.util import Finalize
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

from dist_mars.compat import private
from dist_mars.primitives.streams import SideStream
from dist_mars.primitives.upload import capturing
from dist_mars.sharding.in_flight import Flight, Flights
from dist_mars.sharding.transports.base import Route, Transfer

_THREAD = "dist_mars.gather"
# Optimizers on one group share its twin, and so the thread, which keeps their gathers in order.
_LANES: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[dist.ProcessGroup, ThreadPoolExecutor]]
_LANES = weakref.WeakKeyDictionary()


def gather_now(routes: Sequence[Route]) -> None:
    _tell_autograd(routes)
    transfers = [_start(route) for route in routes if not route.gather.buffered]
    for _ in _in_turn([route for route in routes if route.gather.buffered]):
        pass
    for transfer in transfers:
        transfer.wait()


class Overlap:
    """Make it on every rank of `parent`. The routes that it starts must gather on its `group`."""

    def __init__(
        self,
        model: nn.Module | None,
        parent: dist.ProcessGroup,
        device: torch.device,
        side: SideStream,
    ) -> None:
        if parent not in _LANES:
            thread = ThreadPoolExecutor(1, _THREAD, initializer=private.hide_thread_from_profiler)
            _LANES[parent] = private.twin_of(parent, device), thread
        self.group, self._thread = _LANES[parent]
        self._model, self._parent = model, parent
        self._device, self._side = device, side
        self._timeout = private.timeout_of(self.group, device)
        self.flights = Flights()
        # The others need our shards. Unlike atexit, this also runs as a forked process ends.
        Finalize(self, _abandon, (self.flights,), exitpriority=0)

    def start(self, routes: Sequence[Route]) -> None:
        """The buckets travel in their order. Whoever touches a weight waits for its bucket."""
        if capturing(self._device):  # a graph must end with its streams joined
            gather_now(routes)
            return
        if (timeout := private.timeout_of(self._parent, self._device)) != self._timeout:
            self._timeout = timeout
            self.group.set_timeout(timeout)
        _tell_autograd(routes)
        turns = _in_turn(routes)
        waits: list[Callable[[], None]]
        if self._side:
            model_stream = torch.cuda.current_stream(self._device)
            with self._side.after_current():
                waits = [self._side.marker(model_stream) for _ in turns]
        else:
            waits = [self._thread.submit(_take_turn, turns).result for _ in routes]
        flights = [Flight(route.bucket.params, wait, route) for route, wait in zip(routes, waits)]
        self.flights.take_off(flights, self._model)


def _take_turn(turns: Iterator[None]) -> None:
    with private.outside_modes(), torch.no_grad():  # this thread must never wait for a weight
        next(turns)


def _abandon(flights: Flights) -> None:
    # The garbage collector may run on our own thread, which cannot wait for itself.
    if not threading.current_thread().name.startswith(_THREAD):
        flights.finish()


def _tell_autograd(routes: Sequence[Route]) -> None:
    """The weights change now, as far as it is concerned. The writes themselves are hidden."""
    torch.autograd.graph.increment_version([p for route in routes for p in route.bucket.params])


def _start(route: Route) -> Transfer:
    return Transfer(route.gather.hops(route.bucket.weights, route.bucket.wholes))


def _in_turn(routes: Sequence[Route]) -> Iterator[None]:
    """Unpacks one bucket while the next travels, and yields after each."""
    for transfer, _ in pairwise(chain(map(_start, routes), [None])):
        cast(Transfer, transfer).wait()
        yield
