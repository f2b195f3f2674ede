"""For small tensors that every rank holds whole: an all-reduce, and a broadcast."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.primitives.strides import as_real
from dist_mars.sharding.bucket import Bucket
from dist_mars.sharding.transports.base import Hops


class Reduce(NamedTuple):
    bucket: Bucket
    group: dist.ProcessGroup
    dtype: torch.dtype

    def hops(self, grads: list[Tensor], mean: Tensor) -> Hops:
        torch._foreach_copy_(self.bucket.split(mean), grads)
        total = (mean / self.bucket.ranks).to(self.dtype)
        work = dist.all_reduce(as_real(total), group=self.group, async_op=True)
        yield
        work.wait()
        mean.copy_(total)

    def forget(self) -> None:
        pass


class Gather:
    """Every rank has stepped them, but unlike hardware could round otherwise. Rank 0's count."""

    buffered = True

    def __init__(self, bucket: Bucket, group: dist.ProcessGroup) -> None:
        self._bucket, self._group = bucket, group

    def hops(self, row: Tensor, wholes: list[Tensor]) -> Hops:
        work = dist.broadcast(as_real(row), group=self._group, group_src=0, async_op=True)
        yield
        work.wait()
        torch._foreach_copy_(wholes, self._bucket.split(row))

    def forget(self) -> None:
        pass
