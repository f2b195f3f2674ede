"""overlap_gather: step() returns early, and nobody can tell."""

import copy
import gc
import pickle
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import HOOKS, OPTIONS, Net, batch, sharded, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn.parallel import DistributedDataParallel

from dist_mars import ShardedMars
from dist_mars.sharding import gather
from dist_mars.sharding.transports import p2p

X = batch(0, whole=True)[0]
both_routes = pytest.mark.parametrize("smallest_p2p", [1 << 17, 40])


def in_flight(model):
    return [name for name, p in model.named_parameters() if type(p) is not nn.Parameter]


def pair(model=Net, cap=2e-4, **hook):
    """The same set-up with the overlap and without."""
    for overlap in True, False:
        ddp = DistributedDataParallel(model(), bucket_cap_mb=cap)
        optimizer = ShardedMars(ddp.parameters(), **OPTIONS)
        optimizer.register_ddp(ddp, overlap_gather=overlap, **hook)
        yield ddp, optimizer


def average(net):
    ema = [torch.zeros(p.shape) for p in net.parameters()]
    torch._foreach_lerp_(ema, list(net.parameters()), 0.5)
    return ema


def validate(net):
    with torch.inference_mode():
        return net(X)


def assigned(net):
    target = torch.zeros(7, 20)
    target[:] = net.first.weight
    return target


READERS = [
    lambda net: net(X),
    validate,
    average,
    assigned,
    lambda net: nn.functional.linear(torch.ones(7), weight=net.twin.weight),
    lambda net: [p.data.clone() for p in net.parameters()],
    lambda net: copy.deepcopy(net.state_dict()),
    lambda net: copy.deepcopy(get_model_state_dict(net)),
    lambda net: copy.deepcopy(net)(X),
    lambda net: pickle.loads(pickle.dumps(net))(X),
    lambda net: net.first.weight.tolist(),
    lambda net: nn.utils.parameters_to_vector(net.first.parameters()),
    lambda net: torch.func.functional_call(net, dict(net.named_parameters()), X),
]


@pytest.mark.slow
@pytest.mark.ranks(2)
@both_routes
def test_readers(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    for hook in {}, HOOKS["in backward"], HOOKS["whole grads"]:
        (ddp, ours), (plain, theirs) = pair(**hook)
        for step, read in enumerate(READERS):
            train(plain, theirs, 1, step)
            train(ddp, ours, 1, step)
            assert in_flight(ddp)
            torch.testing.assert_close(read(ddp.module), read(plain.module), rtol=0, atol=0)
        states = [optimizer.full_state_dict()["state"] for optimizer in (ours, theirs)]
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert not in_flight(ddp)


@pytest.mark.ranks(2)
@both_routes
def test_what_waits(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    (ddp, optimizer), (plain, theirs) = pair()
    alias = ddp.module.first.weight.detach()
    train(plain, theirs, 3)
    train(ddp, optimizer, 3)
    before = in_flight(ddp)
    assert "module.first.weight" in before
    ddp.zero_grad()
    for p in ddp.parameters():
        assert p.grad is None and p.numel() == p.shape.numel() and p.dtype == torch.float32
        assert isinstance(p, nn.Parameter) and p in {p} and p.device.type == "cpu"
    assert in_flight(ddp) == before
    ddp.module.conv(X)
    assert "module.tied.weight" in in_flight(ddp) and "module.conv.weight" not in in_flight(ddp)
    optimizer.wait_for_weights()
    assert not in_flight(ddp) and torch.equal(alias, plain.module.first.weight)


@pytest.mark.ranks(2)
@both_routes
def test_writers(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    results = []
    for ddp, optimizer in pair():
        for step in range(3):
            train(ddp, optimizer, 1, step)
            with torch.no_grad():
                ddp.module.first.weight.clamp_(-0.1, 0.1)
            ddp.module.tied.load_state_dict(ddp.module.frozen.state_dict())
        results.append(ddp.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Backwards(nn.Module):
    """Uses its layers in the opposite order to that in which it lists them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(18, 18, bias=False) for _ in range(4))

    def forward(self, x):
        x = x.flatten(1)
        for layer in reversed(self.layers):
            x = layer(x)
        return x[:, :1]


@pytest.mark.ranks(2)
@both_routes
def test_order(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    ddp, optimizer = sharded("overlapped", Backwards())
    train(ddp, optimizer, 2)
    with mock.patch.object(gather, "_start", wraps=gather._start) as gathers:
        train(ddp, optimizer, 1)
    gathered = [id(p) for call in gathers.call_args_list for p in call.args[0].bucket.params]
    assert gathered == [id(layer.weight) for layer in reversed(ddp.module.layers)]


@pytest.mark.ranks(2)
@both_routes
def test_new_tables_on_one_rank(smallest_p2p):
    """They must not change the order of that rank's collectives."""
    p2p.SMALLEST_BYTES = smallest_p2p
    results = []
    for ddp, optimizer in pair(lambda: (torch.manual_seed(0), Backwards())[1]):
        train(ddp, optimizer, 2)
        ddp(X).sum().backward()
        if dist.get_rank() == 0:
            for entry in optimizer.state.values():
                entry["exp_avg"] = entry["exp_avg"].clone()
        optimizer.step()
        results.append(ddp.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.ranks(2)
@both_routes
def test_compiled_on_one_rank(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    results = []
    for ddp, optimizer in pair(lambda: (torch.manual_seed(0), Backwards())[1]):
        if dist.get_rank() == 0:
            torch.compile(lambda x: x + 1, backend="eager")(X)
        train(ddp, optimizer, 3)
        results.append(ddp.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Unseen(nn.Module):
    """vmap reads the weight without __torch_function__, and evaluation takes a fused path."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(4, 18))
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x):
        x = torch.vmap(lambda row: x.flatten(1) @ row, out_dims=1)(self.weight)
        padding = torch.tensor([False, True]).expand(len(x), 2)
        return self.encoder(x[:, None].expand(-1, 2, 4), src_key_padding_mask=padding)[:, :, 0]


@pytest.mark.ranks(2)
@both_routes
def test_past_torch_function(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    results = []
    for ddp, optimizer in pair(Unseen):
        for step in range(3):
            train(ddp, optimizer, 2 if step else 1, step)
            with torch.inference_mode():
                results.append(ddp.module.eval()(X))
            ddp.train()
    torch.testing.assert_close(results[:3], results[3:], rtol=0, atol=0)
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.ranks(2)
@both_routes
def test_a_slow_peer(smallest_p2p):
    """step() returns although the other rank has not sent its shards yet."""
    p2p.SMALLEST_BYTES = smallest_p2p
    (ddp, optimizer), (plain, theirs) = pair(Backwards)
    plain.load_state_dict(ddp.state_dict())
    train(plain, theirs, 1)
    store, start = dist.distributed_c10d._get_default_store(), gather._start
    key = f"returned {p2p.SMALLEST_BYTES}"

    def late(*args):
        store.wait([key])
        time.sleep(0.05)
        return start(*args)

    with mock.patch.object(gather, "_start", late if dist.get_rank() else start):
        train(ddp, optimizer, 1)
    store.set(key, "")
    assert torch.equal(ddp(X), plain(X))


@pytest.mark.ranks(2)
@both_routes
def test_garbage(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    ddp, optimizer = sharded("overlapped")
    train(ddp, optimizer, 2)
    weight = weakref.ref(ddp.module.first.weight)
    del ddp, optimizer
    for _ in range(3):
        gc.collect()
    assert weight() is None


def raw_backend(graph, inputs):
    """Like Inductor's code, it reads memory without calling __torch_function__."""

    def run(*args):
        with torch._C.DisableTorchFunction():
            return graph(*args)

    return run


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["ddp", "module", "layer", "forward", "function", "late", "twin"])
def test_compiled_code_sees_finished_weights_and_does_not_recompile(where):
    def compile_(thing):
        return torch.compile(thing, backend=raw_backend)

    def model():
        net = Net()
        if where == "layer":
            net.first.compile(backend=raw_backend)
        if where == "forward":
            net.forward = compile_(net.forward)
        return compile_(net) if where == "module" else net

    def call(net, x):
        return net(x)

    def layers(net, x):
        """A graph made for a weight that is not in flight serves one that is."""
        return function(net.frozen, torch.ones(7)) + function(net.tied, torch.ones(7))

    results, function = [], compile_(call)
    set_ups = list(pair(model, cap=None))
    # A twin reuses the graphs of the model before it, and the compiler never sees its weights.
    for ddp, optimizer in set_ups[::-1] if where == "twin" else set_ups:
        run, outputs = compile_(ddp) if where == "ddp" else ddp, []
        read = {"function": function, "twin": function, "late": layers}.get(where, call)
        if where != "late":
            read(ddp.module, X)
        for step in range(6):
            settled = step > 0 or where == "function"
            with torch.compiler.set_stance("fail_on_recompile" if settled else "default"):
                train(run, optimizer, 2, step)
                outputs.append(read(ddp.module, X).detach())
        results.append(outputs)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.ranks(1)
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
def test_torchscript_is_refused():
    ddp = DistributedDataParallel(nn.Sequential(torch.jit.script(nn.Linear(2, 2))))
    with pytest.raises(ValueError, match=r"overlap_gather.*TorchScript"):
        ShardedMars(ddp.parameters()).register_ddp(ddp, overlap_gather=True)
