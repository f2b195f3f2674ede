"""summary(): what it says, against the state that is there and the bytes that are sent."""

import re
import sys
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from models import Given
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars
from dist_mars.compat import private

# Large, uneven, cut by columns, with short rows, not cut at all, and 1-D.
SHAPES = [(512, 600), (301, 130), (1, 70000), (4000, 16), (1, 9000), (3000,)]
linux = pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")


def size_in(optimizer, label):
    number, unit = re.search(rf"^{label} +([\d,.]+) (\w+)", optimizer.summary(), re.M).groups()
    return float(number.replace(",", "")) * {"bytes": 1, "MiB": 2**20}[unit]


def counted(optimizer):
    """What summary() says that a rank sends, as a mean over the ranks."""
    dist.all_reduce(total := torch.tensor(size_in(optimizer, "sends")))
    return total.item() / dist.get_world_size()


def held(optimizer):
    values = (value for entry in optimizer.state.values() for value in entry.values())
    return sum(private.local(value).nbytes for value in values if value.dim())


def written(job):
    """What the kernel saw the ranks write to their sockets, for each rank."""
    dist.barrier()
    before = psutil.Process().io_counters().write_chars
    job()
    dist.barrier()
    total = torch.tensor(psutil.Process().io_counters().write_chars - before)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def test_each_rule_of_each_group_has_a_line():
    net = nn.ModuleDict(dict(table=nn.Embedding(10, 4), up=nn.Linear(4, 6), down=nn.Linear(6, 4)))
    net.down.bias.requires_grad_(False)
    table, *rest = net.named_parameters()
    hidden = dict(params=rest, mars_type="normuon", split_sizes=2, weight_decay=0.1)
    optimizer = Mars([dict(params=[table]), hidden], foreach=True)
    assert optimizer.summary().splitlines() == [
        "group 0     adamw, gamma=0.025, weight_decay=0: 1 tensor, 40 weights (table)",
        "group 1     normuon, gamma=0.025, weight_decay=0.1, split_sizes=2: "
        "2 tensors, 48 weights (up, down)",
        "            adamw, gamma=0, weight_decay=0.1: 1 tensor, 6 weights (bias)",
        "            frozen: 1 tensor, 4 weights (bias)",
        "kernel      foreach",
        f"state       {4 * (3 * 40 + 2 * 48 + 10 + 2 * 6)} bytes",
        "sends       not known before the first step; the model's wrapper is not counted",
    ]
    assert not optimizer.state
    single_buffer = Mars(
        [net.up.weight], mars_type="muon", clip_threshold=None, keep_last_grad=False
    )
    assert "muon, gamma=0.025," in single_buffer.summary()


CASES = [
    ({}, {}),
    ({}, dict(exact=True)),
    (dict(reduce_dtype=torch.bfloat16, shard_grads=False), {}),
    (dict(step_in_backward=True), dict(mars_type="normuon", ns_steps=0)),
    (dict(compress=True, overlap_gather=True), dict(state_dtype=torch.int8)),
    (dict(compress=True), dict(mars_type="muon", ns_steps=0, dtype=torch.bfloat16)),
]


@linux
@pytest.mark.ranks(2, 3)
def test_the_bytes_are_those_that_are_sent_and_held():
    def check(hook, dtype=torch.float32, **options):
        ddp = DistributedDataParallel(Given(*(torch.ones(s, dtype=dtype) for s in SHAPES)))
        optimizer = ShardedMars(ddp.parameters(), **options)
        optimizer.register_ddp(ddp, **hook)
        state = size_in(optimizer, "state")

        def iterate():
            optimizer.step(lambda: ddp(*map(torch.ones, SHAPES)).backward())
            optimizer.zero_grad()
            optimizer.wait_for_weights()

        iterate()
        assert written(iterate) == pytest.approx(counted(optimizer), rel=0.02), (hook, options)
        assert state == pytest.approx(held(optimizer), abs=0.005 * 2**20)

    with mock.patch.dict("os.environ", GROUP_RANK=str(dist.get_rank() // 2)):
        for hook, options in CASES:
            check(hook, **options)


@linux
@pytest.mark.ranks(2)
def test_under_fsdp2_it_counts_the_matrices():
    net = nn.Sequential(nn.Linear(300, 200), nn.Linear(300, 200))
    fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    optimizer = Mars(net.parameters(), mars_type="normuon", ns_steps=0)
    for param in net.parameters():
        param.grad = torch.ones_like(param)
    assert written(optimizer.step) == pytest.approx(counted(optimizer), rel=0.05)
    assert size_in(optimizer, "state") == pytest.approx(held(optimizer), abs=0.005 * 2**20)


@pytest.mark.ranks(2)
def test_one_rank_alone_can_ask_what_is_really_on():
    def switches(optimizer):
        return re.findall(r"^(?:hook|overlap|compression) +(.*)", optimizer.summary(), re.M)

    net = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1))
    ddp, off = DistributedDataParallel(net), ["off, so DDP averages the gradients", "off", "off"]
    first, second = ShardedMars(net.parameters()), ShardedMars(net.parameters())
    first.register_ddp(ddp, overlap_gather=True, compress=True)
    if dist.get_rank() == 1:
        assert switches(first) == ["on", "on", "on for 96.9% of the weights, over 1 node(s)"]
    net.forward = lambda x, forward=net.forward: forward(x)
    with pytest.warns(UserWarning, match="overlap_gather is off"):
        for _ in range(3):
            ddp(torch.ones(64)).backward()
            first.step()
            first.zero_grad()
    assert switches(first)[1].startswith("off: the model is compiled whole, or its forward")
    second.register_ddp(ddp, step_in_backward=True)
    now, _, earlier = zip(
        *(line.partition("; until unregister_ddp(): ") for line in switches(first))
    )
    assert list(now) == off and earlier[0] == "on" and earlier[2].startswith("on for 96.9%")
    assert switches(second) == ["on, stepping in backward", "off", "off"]
