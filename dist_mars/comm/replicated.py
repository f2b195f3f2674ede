"""Collectives for tensors that are not split, so that the buffer holds all of each."""

import torch
from torch import Tensor

from dist_mars.comm.all_reduce import exact_all_reduce
from dist_mars.comm.collective import Collective, Stages, wait_later
from dist_mars.comm.communicator import Communicator
from dist_mars.comm.layout import BufferLayout


class AllReduce(Collective):
    """Averages the tensors into the buffer. They travel as `dtype`."""

    def __init__(self, layout: BufferLayout, comm: Communicator, dtype: torch.dtype) -> None:
        super().__init__(layout, comm)
        self._dtype = dtype

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        torch._foreach_copy_(self.layout.split(buffer), tensors)
        if self.layout.ranks > 1:
            yield from exact_all_reduce(buffer, self.comm, 1 / self.layout.ranks, self._dtype)


class Broadcast(Collective):
    """Gives every rank the first one's values, since different hardware may round differently."""

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        if self.layout.ranks > 1:
            yield from wait_later(self.comm.broadcast(buffer))
        if len(buffer):  # else the values are in the tensors already
            torch._foreach_copy_(tensors, self.layout.split(buffer))
