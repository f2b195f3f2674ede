"""An iteration's operations and collectives grow with the buckets, not with the tensors."""

from collections import Counter
from concurrent.futures import Future

import pytest
import torch
from models import HOOKS
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

from dist_mars import ShardedMars
from dist_mars.comm.communicator import Communicator
from dist_mars.sharding.ddp import all_gather as gather


class Sum(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        rows = 1024 // tensors
        shapes = [(rows, 8), (rows - 1, 8)] * (tensors // 2)  # split evenly, and not
        self.weights = nn.ParameterList(torch.ones(shape) for shape in shapes)

    def forward(self):
        return sum(weight.sum() for weight in self.weights)


class SameThread:
    """The profiler does not see the thread of the overlapped gathers."""

    def submit(self, function, *args):
        (done := Future()).set_result(function(*args))
        return done


def operations(tensors, buckets, mode):
    """Those that we call ourselves, in the hook and in step()."""
    cap = 1024 * 8 * 4 / buckets / 2**20
    ddp = DistributedDataParallel(Sum(tensors), bucket_cap_mb=cap, gradient_as_bucket_view=True)
    optimizer = ShardedMars(ddp.parameters(), skip_nonfinite=True)
    optimizer.register_ddp(ddp, **HOOKS[mode])
    for _ in range(3):
        with profile() as recorded:
            ddp().backward()
            optimizer.step()
            with torch.profiler.record_function("dist_mars.land"):
                optimizer.wait_for_weights()
        optimizer.zero_grad()
    ours = ("dist_mars.", "Optimizer.step")
    parents = [event for event in recorded.events() if event.name.startswith(ours)]
    return Counter(child.name for event in parents for child in event.cpu_children)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["hook", "in backward", "overlapped"])
def test_counts(mode):
    Communicator.is_gloo = lambda *_: False  # as on NCCL
    gather.ThreadPoolExecutor = lambda *args, **kwargs: SameThread()
    few, many, split = operations(8, 2, mode), operations(64, 2, mode), operations(64, 4, mode)
    assert few == many
    assert few.total() < split.total() <= 2 * few.total()
    for found, buckets in (many, 2), (split, 4):
        sent = Counter({name: n for name, n in found.items() if name.startswith("c10d::")})
        sums = buckets if "in backward" in mode else 1
        assert sent.pop("c10d::allreduce_") == sums + 1  # CPU ranks also ask about misuse
        assert list(sent.values()) == [buckets, buckets], sent
