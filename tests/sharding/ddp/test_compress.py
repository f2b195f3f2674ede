"""compress=True: near one process's run, with bit-equal replicas, in a quarter of the bytes."""

import copy
import gc
import math
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from models import HOOKS, Given
from oracles import params_of, timm_optim
from tensors import weights
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars
from dist_mars.algorithm.precision import master_weight
from dist_mars.comm.nodes import Relays, find_nodes
from dist_mars.compat import private

# Uneven, cut by columns, channels_last, and too small to be coded.
SHAPES = [(67, 130), (1, 16640), (33, 16, 3, 3), (64, 64), (9,), ()]
OPTIONS = dict(lr=1e-2, weight_decay=0.1, gamma=0.1, eps=1e-4)


def model(dtype=torch.float32):
    params = weights(SHAPES, dtype)
    params[2] = params[2].detach().contiguous(memory_format=torch.channels_last)
    return Given(*params)


def gradients(step, rank):
    """Norms on both sides of the clip. Row 1 of the first never has any."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    grads = [torch.randn(shape, generator=generator) * [0.002, 0.1][step % 2] for shape in SHAPES]
    grads[0][1] = 0
    return grads


def build(hook=(), dtype=torch.float32, compress=True, ddp=(), **options):
    ddp = DistributedDataParallel(model(dtype), bucket_cap_mb=0.05, **dict(ddp))
    optimizer = ShardedMars(ddp.parameters(), **OPTIONS | options)
    optimizer.register_ddp(ddp, compress=compress, **dict(hook))
    return ddp, optimizer


def train(net, optimizer, steps=range(4)):
    ranks = range(dist.get_world_size())
    for step in steps:

        def closure(step=step):
            own = [dist.get_rank()] if isinstance(net, DistributedDataParallel) else ranks
            (sum(net(*gradients(step, rank)) for rank in own) / len(own)).backward()

        optimizer.step(closure)
        optimizer.zero_grad()
    return optimizer


def assert_replicas_are_equal(optimizer):
    for param in params_of(optimizer):
        copies = [None] * dist.get_world_size()
        dist.all_gather_object(copies, param.detach().clone())
        assert all(torch.equal(copy, copies[0]) for copy in copies)


def assert_close_to(ours, theirs, tolerance=0.03):
    """Movement and moments. What is coded must be off a little, and the rest not."""
    states = ours.full_state_dict()["state"].values()
    for p, state, q, start in zip(params_of(ours), states, params_of(theirs), model().parameters()):
        expected = theirs.state[q]
        a, b = master_weight(p, state.get("remainder")), master_weight(q, expected.get("remainder"))
        error = (a - b).norm() / (b - start).norm()
        if p.numel() > 4000:
            assert 1e-4 < error < tolerance, (p.shape, error)
        else:
            assert error < 1e-4 + 0.02 * (p.dtype != start.dtype)
        for key in {"exp_avg", "exp_avg_sq", "last_grad"} & state.keys():
            error = (state[key] - expected[key]).norm() / expected[key].norm()
            assert error <= tolerance, (key, p.shape, error)
    assert_replicas_are_equal(ours)


def alone(cls=Mars, dtype=torch.float32, **options):
    net = model(dtype)
    return train(net, cls(net.parameters(), **OPTIONS | options))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("mode", HOOKS)
def test_every_mode_is_near_timm_and_they_are_bit_equal(mode):
    ours = train(*build(HOOKS[mode], ddp=dict(gradient_as_bucket_view="whole" in mode)))
    assert_close_to(ours, alone(timm_optim().Mars))
    torch.testing.assert_close(params_of(ours), params_of(train(*build())), rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (dict(mars_type="normuon", max_grad_norm=1.0), 0.06),
        (dict(state_dtype=torch.int8), 0.06),
        (dict(exact=True), 0.03),
        (dict(dtype=torch.bfloat16), 0.03),
        (dict(dtype=torch.float16), 0.03),
    ],
    ids=str,
)
def test_other_options(options, tolerance):
    assert_close_to(train(*build(HOOKS["overlapped"], **options)), alone(**options), tolerance)


@pytest.mark.ranks(2)
def test_exact_sees_the_very_weights_of_the_step_before():
    ddp, optimizer = build(exact=True)
    seen = []
    ddp.module.register_forward_pre_hook(lambda net, _: seen.append(net.params[0].detach().clone()))
    train(ddp, optimizer, range(3))
    assert torch.equal(seen[4], seen[3]) and not torch.equal(seen[5], seen[4])


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(101, 64), torch.nn.Linear(64, 101, bias=False)
        self.rare, self.unused = torch.nn.Embedding(101, 64), torch.nn.Linear(64, 64)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.table(tokens) + self.rare(tokens)).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["hook", "in backward"])
def test_what_has_no_gradient_does_not_move(mode):
    ddp, start = DistributedDataParallel(Tied(), find_unused_parameters=True), Tied()
    optimizer = ShardedMars(ddp.parameters())
    optimizer.register_ddp(ddp, compress=True, **HOOKS[mode])
    for _ in range(3):
        ddp(torch.tensor([3, 90]) + dist.get_rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
    moved = (ddp.module.rare.weight != start.rare.weight).any(1)
    assert moved.nonzero().flatten().tolist() == [3, 4, 90, 91]
    assert torch.equal(ddp.module.unused.weight, start.unused.weight)
    assert (ddp.module.head.weight != start.head.weight).any(1).all()
    assert_replicas_are_equal(optimizer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.parametrize("scaled", [False, True])
def test_one_ranks_overflow_skips_the_step_on_all(poison, scaled):
    ddp, optimizer = build(skip_nonfinite=not scaled, max_grad_norm=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=scaled)
    before = copy.deepcopy(
        [params_of(train(ddp, optimizer, [0])), optimizer.full_state_dict()["state"]]
    )
    grads = gradients(1, dist.get_rank())
    grads[0][-1, -1] = poison if dist.get_rank() == 0 else 0  # in the other rank's shard
    scaler.scale(ddp(*grads)).backward()
    scaler.step(optimizer)
    scaler.update()
    after = [params_of(optimizer), optimizer.full_state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert scaler.get_scale() == 2 if scaled else optimizer.skipped_steps == 1


@pytest.mark.ranks(2, 3)
def test_a_resume_is_bit_equal_and_checkpoints_move_freely():
    ddp, first = build(compress=False)
    stored = copy.deepcopy([train(ddp, first, range(2)).full_state_dict(), ddp.state_dict()])
    runs = []
    for legs in [range(2, 6)], [range(2, 3), range(3, 6)]:
        state, model_state = stored
        for leg in legs:
            ddp, optimizer = build()
            ddp.load_state_dict(model_state)
            optimizer.load_state_dict(state)
            state, model_state = train(ddp, optimizer, leg).full_state_dict(), ddp.state_dict()
        runs.append([state["state"], model_state])
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    first.load_state_dict(state)


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("nodes", "mode"), [("0011", "overlapped"), ("0100", "in backward"), ("0120", "whole grads")]
)
def test_a_shard_crosses_each_nodes_link_once_in_each_direction(nodes, mode):
    own = os.environ["GROUP_RANK"] = nodes[dist.get_rank()]
    ddp, optimizer = build(HOOKS[mode] | dict(shard_size=4))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swaps:
        assert_close_to(train(ddp, optimizer), alone(timm_optim().Mars))
    calls = [call.args for call in swaps.call_args_list if call.args[0].dtype == torch.uint8]
    slots = torch.zeros(3)
    slots[int(own)] = sum(
        n for _, _, _, to, _ in calls for n, node in zip(to, nodes) if node != own
    )
    dist.all_reduce(slots)
    inside, transfers = nodes.count(own), len(calls) / 4  # two hops each way
    assert slots[int(own)] / transfers == (4 - inside) + inside * (len(set(nodes)) - 1)


@pytest.mark.ranks(2)
def test_the_launcher_decides_on_the_nodes_and_else_the_host():
    def count(**variables):
        with mock.patch.dict(os.environ, variables, clear=True):
            return len(set(find_nodes(dist.group.WORLD, [])))

    rank = str(dist.get_rank())
    assert [count(), count(LOCAL_WORLD_SIZE="1"), count(GROUP_RANK=rank)] == [1, 2, 2]
    with mock.patch("socket.gethostname", return_value=rank):
        assert [count(), count(LOCAL_WORLD_SIZE="2"), count(GROUP_RANK="0")] == [2, 1, 1]


@given(st.lists(st.integers(0, 3), min_size=2, max_size=12))
def test_each_node_has_one_relay_for_each_rank(nodes):
    plans = [Relays(nodes, rank) for rank in range(len(nodes))]
    for plan in plans:
        assert sorted(r for served in plan.served.values() for r in served) == [*range(len(nodes))]
        relaying = [p.rank for p in plans if plan.rank in p.served[p.rank][:-1]]
        assert plan.ours == relaying and all(plans[r].served == plan.served for r in plan.local)


@pytest.mark.ranks(2)
def test_it_sends_a_quarter_and_keeps_no_buffer():
    ddp = DistributedDataParallel(Given(torch.zeros(512, 384), torch.zeros(384, 512)))
    optimizer = ShardedMars(ddp.parameters())
    optimizer.register_ddp(ddp, compress=True)
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swaps,
        mock.patch.object(private, "all_gather", wraps=private.all_gather) as gathers,
    ):
        ddp(*map(torch.randn_like, ddp.parameters())).backward()
        optimizer.step()
    sent = [call.args[1] for call in swaps.call_args_list + gathers.call_args_list]
    assert sum(t.nbytes for t in sent) / sum(p.nbytes for p in ddp.parameters()) == 33 / 128
    gone = list(map(weakref.ref, sent))
    del swaps, gathers, sent
    gc.collect()
    assert not any(ref() for ref in gone)


@pytest.mark.ranks(2)
def test_what_it_cannot_do_is_named():
    for flag in "false", 4:
        with pytest.raises(ValueError, match=f"Invalid compress value: {flag!r}"):
            build(compress=flag)
    with pytest.warns(UserWarning, match="leaves 4 matrices uncompressed.*float64"):
        ddp, optimizer = build(dtype=torch.float64)
    torch.testing.assert_close(
        params_of(train(ddp, optimizer)), params_of(alone(dtype=torch.float64)), rtol=0, atol=1e-6
    )
    with pytest.raises(ValueError, match=r"compress=True.*reduce_dtype"):
        build(dict(reduce_dtype=torch.bfloat16))
