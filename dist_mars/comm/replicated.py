"""Collectives for small tensors that are not sharded, so that the buffer holds all of each."""

import torch
from torch import Tensor

from dist_mars.comm.collective import Collective, Stages
from dist_mars.comm.communicator import Communicator
from dist_mars.comm.layout import BufferLayout


class AllReduce(Collective):
    """Averages the tensors into the buffer. They travel as `dtype`."""

    def __init__(self, layout: BufferLayout, comm: Communicator, dtype: torch.dtype) -> None:
        super().__init__(layout, comm)
        self._dtype = dtype

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        torch._foreach_copy_(self.layout.split(buffer), tensors)
        total = (buffer / self.layout.ranks).to(self._dtype)
        work = self.comm.all_reduce(total)
        yield
        work.wait()
        buffer.copy_(total)


class Broadcast(Collective):
    """Gives every rank the first one's values, since different hardware may round differently."""

    def __call__(self, tensors: list[Tensor], buffer: Tensor) -> Stages:
        work = self.comm.broadcast(buffer)
        yield
        work.wait()
        torch._foreach_copy_(tensors, self.layout.split(buffer))
