"""All-gathers the updated parameters: at once, or while the next forward pass begins."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from multiprocessing.util import Finalize
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

from dist_mars.comm.collective import Pending
from dist_mars.compat import private
from dist_mars.primitives.streams import SideStream
from dist_mars.primitives.upload import capturing
from dist_mars.sharding.ddp.bucket import Bucket
from dist_mars.sharding.ddp.pending_params import PendingBucket, PendingParams

_THREAD_NAME = "dist_mars.gather"
# Optimizers that share a gather group share its thread, which keeps their gathers in order.
_THREADS: weakref.WeakKeyDictionary[dist.ProcessGroup, weakref.ref] = weakref.WeakKeyDictionary()


def gather_now(buckets: Sequence[Bucket], uncompressed: bool = False) -> None:
    _tell_autograd(buckets)
    if uncompressed:
        for bucket in buckets:
            Pending(bucket.gather_uncompressed(bucket.param_data, bucket.weights)).wait()
        return
    for _ in _one_by_one(buckets):
        pass


class OverlappedGather:
    """Starts the gathers in step(), and leaves the waiting to whoever reads a weight.

    `group` has the ranks of `parent`, so that no other collective queues behind the gathers. A
    reader only ever waits, since it may be one rank alone. So on a GPU every stage is queued on the
    side stream at once, and on CPUs a thread runs them.
    """

    def __init__(
        self, model: nn.Module, parent: dist.ProcessGroup, group: dist.ProcessGroup,
        stream: SideStream, device: torch.device,
    ) -> None:  # fmt: skip
        self._model, self._parent, self._group = model, parent, group
        self._stream, self._device = stream, device
        shared = _THREADS[group]() if group in _THREADS else None
        self._thread: ThreadPoolExecutor = shared or ThreadPoolExecutor(
            1, _THREAD_NAME, initializer=private.hide_thread_from_profiler
        )
        _THREADS[group] = weakref.ref(self._thread)
        self._pending = PendingParams()
        # The other ranks need our shards. Unlike atexit, this also runs as a forked process ends.
        self._at_exit = Finalize(self, _wait_at_exit, (self._pending,), exitpriority=0)
        self.why_off = ""  # why step() waits after all. Ranks may differ in it
        self.saw_alias = False  # in the last step, which then waited
        if not self._pending.can_make_compiled_code_wait:
            self.turn_off("this release of torch gives no way to make compiled code wait")

    def turn_off(self, reason: str) -> None:
        self.why_off = reason
        warnings.warn(f"overlap_gather is off, and step() waits: {reason}", stacklevel=2)

    def start(self, buckets: Sequence[Bucket]) -> None:
        """Starts to gather the buckets, in their order."""
        # A graph must end with its streams joined, and our thread is only for CPUs.
        if capturing(self._device) or not (self._stream or all(b.weights.is_cpu for b in buckets)):
            gather_now(buckets)
            return
        timeout = private.timeout_of(self._parent, self._device)
        if timeout != private.timeout_of(self._group, self._device):
            self._group.set_timeout(timeout)
        _tell_autograd(buckets)
        self.saw_alias = _is_aliased(buckets)
        gathers = _one_by_one(buckets)
        waits: list[Callable[[], None]]
        if self._stream:
            model_stream = torch.cuda.current_stream(self._device)
            with self._stream.after_current():
                waits = [self._stream.marker(model_stream) for _ in gathers]
        else:
            waits = [self._thread.submit(_gather_next, gathers).result for _ in buckets]
        pending = [PendingBucket(b.params, wait, b) for b, wait in zip(buckets, waits)]
        self._pending.start(pending, self._model)
        if self._pending.are_needed_at_once and not self.why_off:
            self.turn_off(
                "the model is compiled whole, or its forward was replaced, so it needs every "
                "weight before it starts. Compile its blocks instead, or use functools.wraps."
            )
        if self.why_off or self.saw_alias:  # maybe on one rank alone, so nothing else changes
            self.wait()

    def wait(self) -> None:
        self._pending.wait_for_all()

    def close(self) -> None:
        """Undoes what it did to the process. The thread ends when its last user drops it."""
        self._at_exit.cancel()
        self._pending.close()


def _is_aliased(buckets: Sequence[Bucket]) -> bool:
    """Returns whether another tensor shares a weight's memory, and could read it unseen."""
    storages = Counter(private.storage_users(p) for bucket in buckets for p in bucket.params)
    # Each parameter counts, and so does its bucket's alias of it.
    return any(users > 2 * params for (_, users), params in storages.items())


def _gather_next(gathers: Iterator[None]) -> None:
    with private.outside_modes(), torch.no_grad():  # this thread must never wait for a weight
        next(gathers)


def _wait_at_exit(pending: PendingParams) -> None:
    # The garbage collector may run on our own thread, which cannot wait for itself.
    if not threading.current_thread().name.startswith(_THREAD_NAME):
        pending.wait_for_all()


def _tell_autograd(buckets: Sequence[Bucket]) -> None:
    """Marks the weights as changed now. The writes themselves are hidden from autograd."""
    torch.autograd.graph.increment_version([p for bucket in buckets for p in bucket.params])


def _start(bucket: Bucket) -> Pending:
    return Pending(bucket.gather_params(bucket.param_data, bucket.weights))


def _one_by_one(buckets: Sequence[Bucket]) -> Iterator[None]:
    """Unpacks one bucket while the next travels, and yields after each."""
    for pending, _ in pairwise(chain(map(_start, buckets), [None])):
        cast(Pending, pending).wait()
        yield
