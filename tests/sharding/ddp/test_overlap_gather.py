"""overlap_gather: step() returns early, and nobody can tell."""

import copy
import functools
import gc
import io
import os
import pickle
import signal
import sys
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import HOOKS, OPTIONS, Net, batch, sharded, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from dist_mars import ShardedMars
from dist_mars.comm import p2p, packed
from dist_mars.sharding.ddp import all_gather as gather

X = batch(0, whole=True)[0]
packed_and_p2p = pytest.mark.parametrize("smallest_p2p", [1 << 17, 40])


def pending(model):
    return [name for name, p in model.named_parameters() if type(p) is not nn.Parameter]


def pair(model=Net, cap=2e-4, **hook):
    """The same set-up with the overlap and without."""
    for overlap in True, False:
        ddp = DistributedDataParallel(model(), bucket_cap_mb=cap)
        optimizer = ShardedMars(ddp.parameters(), **OPTIONS)
        optimizer.register_ddp(ddp, overlap_gather=overlap, **hook)
        yield ddp, optimizer


def slow_gathers():
    """So that a reader that does not wait is sure to find the old weights."""

    def late(function):
        def call(*args):
            time.sleep(0.01 * (threading.current_thread() is not threading.main_thread()))
            return function(*args)

        return call

    gather._start, packed.AllGather.unpack = late(gather._start), late(packed.AllGather.unpack)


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
@packed_and_p2p
def test_readers(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    for hook in {}, HOOKS["in backward"], HOOKS["whole grads"]:
        (ddp, ours), (plain, theirs) = pair(**hook)
        for step, read in enumerate(READERS):
            train(plain, theirs, 1, step)
            train(ddp, ours, 1, step)
            assert pending(ddp)
            torch.testing.assert_close(read(ddp.module), read(plain.module), rtol=0, atol=0)
        states = [optimizer.full_state_dict()["state"] for optimizer in (ours, theirs)]
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert not pending(ddp)


@pytest.mark.ranks(2)
@packed_and_p2p
def test_what_waits(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    (ddp, optimizer), (plain, theirs) = pair()
    train(plain, theirs, 3)
    train(ddp, optimizer, 3)
    before = pending(ddp)
    assert "module.first.weight" in before
    ddp.zero_grad()
    for p in ddp.parameters():
        assert p.grad is None and p.numel() == p.shape.numel() and p.dtype == torch.float32
        assert isinstance(p, nn.Parameter) and p in {p} and p.device.type == "cpu"
    assert pending(ddp) == before
    ddp.module.conv(X)
    assert "module.tied.weight" in pending(ddp) and "module.conv.weight" not in pending(ddp)
    optimizer.wait_for_weights()
    assert not pending(ddp)
    # An alias could read a weight unseen, so step() waits for as long as there is one.
    alias = ddp.module.first.weight.detach()
    train(plain, theirs, 1), train(ddp, optimizer, 1)
    assert not pending(ddp) and torch.equal(alias, plain.module.first.weight)
    assert "alias" in optimizer.summary()
    del alias
    train(ddp, optimizer, 1)
    assert pending(ddp) == before


@pytest.mark.ranks(2)
@packed_and_p2p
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
@packed_and_p2p
def test_order(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    ddp, optimizer = sharded("overlapped", Backwards())
    train(ddp, optimizer, 2)
    optimizer.wait_for_weights()  # another thread starts the gathers
    with mock.patch.object(gather, "_start", wraps=gather._start) as gathers:
        train(ddp, optimizer, 1)
        optimizer.wait_for_weights()
    gathered = [id(p) for call in gathers.call_args_list for p in call.args[0].params]
    assert gathered == [id(layer.weight) for layer in reversed(ddp.module.layers)]


@pytest.mark.ranks(2)
@packed_and_p2p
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
@packed_and_p2p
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
@packed_and_p2p
def test_past_torch_function(smallest_p2p):
    slow_gathers()
    p2p.SMALLEST_BYTES = smallest_p2p
    results = []
    for ddp, optimizer in pair(Unseen):
        for step in range(3):
            train(ddp, optimizer, 2 if step else 1, step)
            with torch.inference_mode():
                results.append(ddp.module.eval()(X))
            ddp.train()
    torch.testing.assert_close(results[:3], results[3:], rtol=0, atol=0)


@pytest.mark.ranks(2)
@packed_and_p2p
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
@packed_and_p2p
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
    slow_gathers()
    warnings.filterwarnings("ignore", "overlap_gather is off")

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


class Blocks(nn.Module):
    """`head` is applied by `self.finish`, without its own call."""

    def __init__(self, finish=lambda net, x: net.head(x)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(18, 18), nn.Tanh()) for _ in "abc"))
        self.head, self.finish = nn.Linear(18, 18, bias=False), finish

    def forward(self, x):
        return self.finish(self, self.blocks(x.flatten(1)))[:, :1]


def same_weights(set_ups, steps=3):
    """Trains them, and returns the one with the overlap."""
    set_ups = list(set_ups)
    for ddp, optimizer in set_ups:
        train(ddp, optimizer, steps)
    torch.testing.assert_close(*(ddp.state_dict() for ddp, _ in set_ups), rtol=0, atol=0)
    return set_ups[0]


def checkpointed(net, x):
    (weight,) = net.head.parameters()
    return checkpoint(lambda x, w: x @ w.t(), x, weight, use_reentrant=False)


class KeepsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0], None


def saved_before_it_lands(net, x):
    return net.head(KeepsWeight.apply(x, *net.head.parameters()))


def jagged(net, x):
    nested = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, len(x)]))
    return nn.functional.linear(nested, net.head.weight).values()


def unseen(net, x):
    with torch._C.DisableTorchFunction():
        return x @ net.head.weight.t()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("finish", [checkpointed, saved_before_it_lands, jagged, unseen])
def test_a_weight_outside_its_module(finish):
    slow_gathers()
    same_weights(pair(lambda: Blocks(finish)))


@pytest.mark.ranks(2)
def test_a_call_waits_for_aliases_of_its_own_weights():
    class Cached(nn.Linear):
        def forward(self, x):
            return x @ self.alias + 0 * (x @ self.weight)

    def model():
        net = Blocks()
        net.head = Cached(18, 18, bias=False)
        net.head.alias = net.head.weight.detach()
        return net

    slow_gathers()
    (ddp, ours), (plain, theirs) = pair(model)
    for each, optimizer in (plain, theirs), (ddp, ours):
        each(X).sum().backward()
        next(each.module.head.parameters()).grad.add_(1)
        optimizer.step()
    assert torch.equal(ddp.module.head(torch.ones(18)), plain.module.head(torch.ones(18)))


@pytest.mark.ranks(2)
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
def test_scripted_after_training():
    slow_gathers()
    saved = []
    for ddp, optimizer in pair(Blocks):
        train(ddp, optimizer, 2)
        file = io.BytesIO()
        torch.jit.save(torch.jit.script(ddp.module.blocks), file)
        saved.append(torch.jit.load(io.BytesIO(file.getvalue())).state_dict())
    torch.testing.assert_close(*saved, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_tensors_made_from_a_weights_class():
    ddp, optimizer = next(pair(Blocks))
    train(ddp, optimizer, 1)
    cls = type(next(ddp.parameters()))
    assert cls is not nn.Parameter and cls.__name__ == "Parameter"
    made = cls(torch.ones(2), requires_grad=False)
    assert type(made) is nn.Parameter and not made.requires_grad
    assert (torch.ones(2).as_subclass(cls) + 1).tolist() == [2, 2]


@pytest.mark.ranks(2)
def test_a_copy_of_a_parametrized_module_is_its_own():
    def model():
        net = Blocks()
        nn.utils.parametrizations.weight_norm(net.blocks[0][0])
        return net

    ddp, optimizer = next(pair(model))
    train(ddp, optimizer, 1)
    layer = copy.deepcopy(ddp.module.blocks[0][0])
    expected = ddp.module.blocks[0][0](torch.ones(18))
    train(ddp, optimizer, 1)
    assert torch.equal(layer(torch.ones(18)), expected) and type(layer._parameters) is dict


@pytest.mark.ranks(2)
def test_a_forked_child_has_the_new_weights():
    slow_gathers()
    (ddp, ours), (plain, theirs) = pair(Blocks)
    train(plain, theirs, 1)
    train(ddp, ours, 1)
    if not (child := os.fork()):
        os._exit(
            bool(pending(ddp))
            or ddp.module.head.weight.tolist() != plain.module.head.weight.tolist()
        )
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.ranks(2)
def test_a_thread_that_reads_weights():
    def model():
        net = Blocks(lambda net, x: net.head(x) * sum(net.gains))
        net.gains = nn.ParameterList(torch.full([1], 0.02) for _ in range(50))
        return net

    def monitor():
        while not done.wait(1e-4):
            reads.append(watched.detach().sum().item())

    set_ups, done, reads = list(pair(model, cap=None)), threading.Event(), []
    watched, thread = set_ups[0][0].module.gains[25], threading.Thread(target=monitor)
    sys.setswitchinterval(1e-5)
    thread.start()
    ddp, _ = same_weights(set_ups, 20)
    assert thread.is_alive() and reads
    done.set()
    thread.join()
    assert not pending(ddp)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_profiler_sees_no_message_that_outlives_it():
    p2p.SMALLEST_BYTES = 40
    ddp, optimizer = next(pair(Blocks))
    for _ in range(3):
        ddp(X).sum().backward()
        with torch.profiler.profile() as profile:
            optimizer.step()
        names = {event.name for event in profile.events()}
        assert "dist_mars.gather" in names and not names & {"gloo:send", "gloo:recv"}
        assert pending(ddp)


@pytest.mark.ranks(2)
@packed_and_p2p
def test_other_collectives_do_not_queue_behind_the_gathers(smallest_p2p):
    """Rank 1 sends its shards only after them, and only rank 0 reads a weight."""
    p2p.SMALLEST_BYTES = smallest_p2p
    (ddp, ours), (plain, theirs) = pair(Blocks)
    train(plain, theirs, 1)
    start, go = gather._start, threading.Event()
    if dist.get_rank():
        gather._start = lambda bucket: go.wait() and start(bucket)
    train(ddp, ours, 1)
    dist.all_reduce(count := torch.ones(1))
    go.set()
    assert count == 2 and pending(ddp)
    if dist.get_rank() == 0:
        assert torch.equal(ddp.module.head.weight, plain.module.head.weight)
    dist.barrier()


@pytest.mark.ranks(2)
def test_a_gather_of_several_stages_needs_no_reader():
    stages = packed.AllGather.__call__

    def two_stages(self, tensors, buffer):
        work = dist.all_reduce(torch.ones(1), group=self.comm.group, async_op=True)
        yield
        work.wait()
        yield from stages(self, tensors, buffer)

    packed.AllGather.__call__ = two_stages
    (ddp, ours), (plain, theirs) = pair(Blocks)
    train(plain, theirs, 2)
    train(ddp, ours, 2)
    if dist.get_rank() == 0:
        assert torch.equal(ddp.module(X), plain.module(X))
    dist.barrier()


@pytest.mark.ranks(2)
@packed_and_p2p
def test_the_group_is_destroyed_while_weights_travel(smallest_p2p):
    p2p.SMALLEST_BYTES = smallest_p2p
    slow_gathers()
    (ddp, ours), (plain, theirs) = pair(Blocks)
    train(plain, theirs, 1)
    train(ddp, ours, 1)
    dist.destroy_process_group()
    torch.testing.assert_close(ddp.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(3)
def test_a_subgroup_whose_members_have_made_different_groups():
    dist.new_group([0, 2])
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        results = []
        for overlap in True, False:
            ddp = DistributedDataParallel(Blocks(), process_group=group)
            optimizer = ShardedMars(ddp.parameters(), process_group=group)
            optimizer.register_ddp(ddp, overlap_gather=overlap)
            ddp(X + dist.get_rank()).sum().backward()
            optimizer.step()
            assert bool(pending(ddp)) == overlap
            results.append(ddp.state_dict())
        torch.testing.assert_close(*results, rtol=0, atol=0)
    dist.barrier(dist.new_group())


@pytest.mark.ranks(2)
def test_a_failure_that_another_thread_met_reaches_the_loop():
    ddp, optimizer = next(pair(Blocks))
    with mock.patch.object(gather, "_start", side_effect=RuntimeError("a peer has gone")):
        train(ddp, optimizer, 1)
        with ThreadPoolExecutor(1) as reader:
            assert "a peer has gone" in str(reader.submit(ddp.state_dict).exception())
    assert not pending(ddp)
    with pytest.raises(RuntimeError, match="a peer has gone"):
        optimizer.wait_for_weights()


def accelerates_forward(net):
    from accelerate.utils import convert_outputs_to_fp32

    forward = torch.autocast("cpu", enabled=False)(Blocks.forward)
    net.forward = types.MethodType(convert_outputs_to_fp32(forward), net)


def compiled_elsewhere(net):
    torch.compile(lambda x: x + 1, backend="eager")(X)


def compiled_in_place(net):
    for block in net.blocks:
        block.compile(backend=raw_backend)


def compiled_wrappers(net):
    for i, block in enumerate(net.blocks):
        net.blocks[i] = torch.compile(block, backend=raw_backend)


def compiled_closure(net):
    """It reads a later weight than any that it is given."""
    early = torch.compile(lambda x: x + net.blocks[1][0].weight.sum(), backend=raw_backend)
    net.blocks[0].register_forward_pre_hook(lambda _, args: early(*args))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "change",
    [
        accelerates_forward,
        compiled_elsewhere,
        compiled_in_place,
        compiled_wrappers,
        compiled_closure,
    ],
)
def test_it_stays_on(change):
    def model():
        change(net := Blocks())
        return net

    slow_gathers()
    torch._dynamo.config.optimize_ddp = False  # it refuses buckets as small as these
    warnings.filterwarnings("error", ".*(overlap_gather|global hooks)")
    set_ups, travelling = list(pair(model)), []
    ddp, optimizer = same_weights(set_ups)
    ddp.module.finish = lambda net, x: travelling.append(pending(net)) or net.head(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        same_weights(set_ups)
    assert travelling[1:] == [["head.weight"]] * 2 and "overlap     on" in optimizer.summary()


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["compiled", "replaced"])
def test_it_says_once_that_it_is_off(how):
    def model():
        net = Blocks()
        if how == "replaced":
            net.forward = functools.partial(Blocks.forward, net)
        return torch.compile(net, backend=raw_backend) if how == "compiled" else net

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ddp, optimizer = same_weights(pair(model, cap=None), 4)
        train(ddp, optimizer, 1)
    assert sum("overlap_gather is off" in str(warning.message) for warning in caught) == 1
    assert "overlap     off" in optimizer.summary() and not pending(ddp)


@pytest.mark.ranks(2)
def test_a_signals_handler_reads_the_new_weights_while_forward_waits():
    (ddp, optimizer), (plain, theirs) = pair()
    train(plain, theirs, 1)
    seen, start = [], gather._start
    signal.signal(signal.SIGALRM, lambda *_: seen.append(copy.deepcopy(ddp.state_dict())))
    with mock.patch.object(gather, "_start", lambda bucket: (time.sleep(0.1), start(bucket))[1]):
        train(ddp, optimizer, 1)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        ddp(X)
    torch.testing.assert_close(seen, [plain.state_dict()], rtol=0, atol=0)
