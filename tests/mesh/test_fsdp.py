"""register_fsdp: HSDP's all-reduce in 8 bits, against torch's own."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from oracles import whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dist_mars import Mars
from dist_mars.comm.communicator import LEAVES_NODE
from dist_mars.mesh import replica_sync


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.unused, self.frozen = nn.Linear(64, 80), nn.Linear(67, 67).requires_grad_(False)
        self.up, self.down = nn.Linear(67, 130), nn.Linear(130, 67)
        self.row = nn.Parameter(torch.randn(1, 67 * 70))  # of which one rank has nothing
        self.last = nn.Linear(70, 65)

    def forward(self, x):
        x = self.down(self.up(self.frozen(x)).tanh()) @ self.row.view(67, 70)
        return self.last(x).float().square().mean()


def hsdp(shape, compress=True, device="cpu", **policy):
    names = ("replicate", "shard", "tp")[: len(shape)]
    mesh, net = init_device_mesh(device, shape, mesh_dim_names=names), Net().to(device)
    if "tp" in names:
        parallelize_module(net, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for module in net.last, net:
        fully_shard(module, mesh=mesh[names[:2]], mp_policy=MixedPrecisionPolicy(**policy))
    optimizer = Mars(net.parameters(), lr=1e-3, mars_type="normuon")
    if compress:
        optimizer.register_fsdp(net, compress=True)
    return net, optimizer


def backward(net, step=0, micro=1, tp=1):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank() // tp)
    for left in reversed(range(micro)):
        net.set_requires_all_reduce(not left)
        net(torch.randn(8, 67, generator=generator).to(net.row.device)).backward()


def train(net, optimizer, steps):
    for step in steps:
        backward(net, step)
        optimizer.step()
        optimizer.zero_grad()
    return [whole(param) for param in net.parameters()]


def assert_near_torchs(ours, theirs, small=1e-6):
    for p, q in zip(ours.parameters(), theirs.parameters()):
        assert (p.grad is None) == (q.grad is None)
        if p.grad is not None:
            error = (whole(p.grad) - whole(q.grad)).norm() / whole(q.grad).norm()
            assert 1e-4 < error < 0.025 if p.dim() > 1 else error <= small, (p.shape, error)
            copies = [None] * dist.get_world_size()
            dist.all_gather_object(copies, whole(p.grad))
            assert all(torch.equal(other, copies[0]) for other in copies)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("nodes", "shape"), [("0011", (2, 2)), ("0010", (4, 1))])
def test_it_follows_accumulation_mixed_precision_and_the_divide_factor(nodes, shape):
    os.environ["GROUP_RANK"] = nodes[dist.get_rank()]
    cases = [(None, None), (torch.bfloat16, None), (torch.float16, None), (None, 3.0)]
    for dtype, factor in cases:
        (ours, optimizer), (theirs, _) = (hsdp(shape, c, reduce_dtype=dtype) for c in (True, False))
        for net in ours, theirs:
            for module in (net, net.last) if factor else ():
                module.set_force_sum_reduction_for_comms(True)  # gloo has no other way
                module.set_gradient_divide_factor(factor)
            backward(net, micro=3)
        assert_near_torchs(ours, theirs, 0.01 if dtype else 1e-6)
    sent = torch.tensor(optimizer._state.sharding.traffic.current[LEAVES_NODE])
    dist.all_reduce(sent)
    assert 1 < sent / 2 / sum(p.numel() for p in ours.parameters() if p.grad is not None) < 1.3


@pytest.mark.ranks(4)
def test_beside_tensor_parallelism():
    (ours, _), (theirs, _) = hsdp((2, 1, 2)), hsdp((2, 1, 2), compress=False)
    for net in ours, theirs:
        backward(net, tp=2)
    assert_near_torchs(ours, theirs)


@pytest.mark.ranks(2)
def test_a_resume_is_bit_equal_and_it_can_be_switched_off():
    expected = train(*hsdp((2, 1)), range(4))
    first, optimizer = hsdp((2, 1))
    train(first, optimizer, range(2))
    stored = copy.deepcopy([first.state_dict(), optimizer.full_state_dict()])
    net, optimizer = hsdp((2, 1))
    net.load_state_dict(stored[0])
    optimizer.load_state_dict(stored[1])
    torch.testing.assert_close(train(net, optimizer, range(2, 4)), expected, rtol=0, atol=0)
    assert "between 2 replicas" in optimizer.summary()
    net, optimizer = hsdp((2, 1))
    optimizer.register_fsdp(net, compress=False)
    exact = train(*hsdp((2, 1), compress=False), range(2))
    torch.testing.assert_close(train(net, optimizer, range(2)), exact, rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:the replicas")
def test_replicas_that_part_are_made_equal():
    replica_sync.INTERVAL = 2
    net, optimizer = hsdp((2, 1))
    net.up.weight.detach().to_local()[0, 0] += dist.get_rank()
    copies = [None, None]
    dist.all_gather_object(copies, [train(net, optimizer, range(3)), optimizer.full_state_dict()])
    torch.testing.assert_close(copies[0][0], copies[1][0], rtol=0, atol=0)
    torch.testing.assert_close(copies[0][1]["state"], copies[1][1]["state"], rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_model_without_replicas_is_refused():
    with pytest.raises(ValueError, match=r"(?s)has none.*init_device_mesh.*fully_shard"):
        hsdp((1, 2))
    flat = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
    for net, message in (flat, "has none"), (Net(), "fully_shard was called"):
        with pytest.raises(ValueError, match=message):
            Mars(net.parameters()).register_fsdp(net, compress=True)
