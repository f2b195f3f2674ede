"""Starts torch's collectives, and counts the bytes that they send."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.compat import private
from dist_mars.primitives.strides import as_real

LEAVES_NODE = "leaves the node"


class Traffic:
    """The bytes that this rank sends in an iteration, by label. LEAVES_NODE is a part of them."""

    def __init__(self) -> None:
        self.current: Counter[str] = Counter()
        self.last: Counter[str] | None = None
        self.remote: set[int] = set()  # the global ranks that are known to be on other nodes

    def end_iteration(self) -> None:
        """Makes the count readable as `last`. What is still being sent goes on adding to it."""
        self.last = self.current

    def start_iteration(self) -> None:
        if self.current is self.last:
            self.current = Counter()


@dataclass
class Communicator:
    """A process group whose sends are counted under `label`. Each method returns the Work.

    Bytes are counted as for a ring, which sends the fewest.
    """

    group: dist.ProcessGroup
    label: str = ""
    traffic: Traffic = field(default_factory=Traffic)

    def __post_init__(self) -> None:
        ranks = dist.get_process_group_ranks(self.group)
        self._is_remote = [rank in self.traffic.remote for rank in ranks]

    def count(self, nbytes: float, leaving: float | None = None) -> None:
        if leaving is None:  # a ring leaves a node once, and that node's ranks share the count
            leaving = any(self._is_remote) * nbytes / self._is_remote.count(False)
        self.traffic.current[self.label] += round(nbytes)
        self.traffic.current[LEAVES_NODE] += round(leaving)

    def is_gloo(self, device: torch.device) -> bool:
        return f"{device.type}:gloo" in dist.get_backend_config(self.group)

    def all_reduce(self, tensor: Tensor) -> Any:
        self.count(2 * tensor.nbytes * (1 - 1 / self.group.size()))
        return dist.all_reduce(as_real(tensor), group=self.group, async_op=True)

    def broadcast(self, tensor: Tensor) -> Any:
        """Sends the first rank's tensor to the others."""
        self.count(tensor.nbytes * (1 - 1 / self.group.size()))
        return dist.broadcast(as_real(tensor), group=self.group, group_src=0, async_op=True)

    def reduce_scatter(self, output: Tensor, source: Tensor) -> Any:
        self.count(source.nbytes - output.nbytes)
        return private.reduce_scatter(as_real(output), as_real(source), self.group)

    def all_gather(self, output: Tensor, source: Tensor) -> Any:
        self.count(output.nbytes - source.nbytes)
        return private.all_gather(as_real(output.view(-1)), as_real(source.view(-1)), self.group)

    def all_to_all(
        self,
        output: Tensor,
        source: Tensor,
        output_sizes: list[int] | None = None,
        source_sizes: list[int] | None = None,
    ) -> Any:
        sizes = source_sizes or [1] * self.group.size()
        unit = source.nbytes / max(sum(sizes), 1)
        leaving = unit * sum(compress(sizes, self._is_remote))
        self.count(source.nbytes - unit * sizes[self.group.rank()], leaving)
        return dist.all_to_all_single(
            as_real(output), as_real(source), output_sizes, source_sizes, self.group, async_op=True
        )

    def send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        self.count(tensor.nbytes, tensor.nbytes * self._is_remote[peer])
        return self.group.send([as_real(tensor)], peer, tag)

    def recv(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self.group.recv([as_real(tensor)], peer, tag)
