"""shard_size: a replica of the state in each node, and only gradients between the nodes."""

import copy
import io
import math
import os
import re
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from models import HOOKS, Given
from oracles import assert_same_training, params_of, timm_optim
from sharding.ddp.test_compress import (
    OPTIONS,
    alone,
    assert_close_to,
    assert_replicas_are_equal,
    build,
    gradients,
    model,
    train,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from dist_mars import ShardedMars
from dist_mars.comm.all_reduce import _as_rows
from dist_mars.comm.communicator import LEAVES_NODE
from dist_mars.compat import private
from dist_mars.mesh import replica_sync

RECIPE = dict(mars_type="normuon", max_grad_norm=1.0)


def on_nodes(nodes):
    os.environ["GROUP_RANK"] = nodes[dist.get_rank()]


def shard_size(optimizer):
    return int(re.search(r"shard_size=(\d+)", optimizer.summary())[1])


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.ranks(4)
def test_without_compression_every_layout_gives_timms_result():
    on_nodes("0110")
    expected = alone(timm_optim().Mars)
    for size, mode in zip([1, 2, 2, 2, 1, 2], [*HOOKS, "hook"]):
        ours = train(*build(HOOKS[mode] | dict(shard_size=size), compress=False))
        assert_same_training(ours, expected)
    ddp, ours = build(dict(shard_size=2), compress=False)
    for rank in range(2):  # without no_sync
        ddp(*gradients(1, rank)).backward()
    total = [a + b for a, b in zip(gradients(1, 0), gradients(1, 1))]
    for order in 1, 2, math.inf:
        norm = torch.nn.utils.get_total_norm([p.grad for p in ddp.parameters()], order)
        torch.testing.assert_close(norm, torch.nn.utils.get_total_norm(total, order))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("nodes", "given", "expected"),
    [("0011", None, 2), ("0110", 1, 1), ("0100", 1, 1), ("0123", 2, 2), ("0000", 2, 2)],
)
def test_with_compression_every_mode_is_near_timm_and_bit_equal(nodes, given, expected):
    on_nodes(nodes)
    runs = [train(*build(flags | dict(shard_size=given))) for flags in HOOKS.values()]
    assert shard_size(runs[0]) == expected
    assert_close_to(runs[0], alone(timm_optim().Mars))
    for other in runs[1:]:
        assert_equal(params_of(other), params_of(runs[0]))


@pytest.mark.ranks(4)
def test_other_options():
    on_nodes("0011")
    for options in RECIPE, dict(state_dtype=torch.int8), dict(dtype=torch.bfloat16, exact=True):
        assert_close_to(train(*build(**options)), alone(**options), 0.06)


@pytest.mark.ranks(2)
def test_one_rank_in_each_node_gives_up_sharding_only_to_save_bytes():
    assert shard_size(build(**RECIPE)[1]) == 2
    on_nodes("01")
    assert shard_size(build()[1]) == shard_size(build(compress=False, **RECIPE)[1]) == 2
    assert shard_size(build(**RECIPE)[1]) == shard_size(build(dtype=torch.bfloat16)[1]) == 1
    for size in 0, 3, True, "2":
        with pytest.raises(ValueError, match="shard_size"):
            build(dict(shard_size=size))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("nodes", ["0011", "0100", "0120"])
def test_no_node_sends_more_than_8_bit_gradients(nodes):
    on_nodes(nodes)
    ddp = DistributedDataParallel(Given(torch.zeros(512, 384), torch.zeros(384, 512)))
    optimizer = ShardedMars(ddp.parameters(), mars_type="muon", ns_steps=0)
    optimizer.register_ddp(ddp, compress=True)
    ddp(*map(torch.randn_like, ddp.parameters())).backward()
    optimizer.step()
    own, sent = nodes[dist.get_rank()], torch.zeros(3)
    sent[int(own)] = optimizer._state.sharding.traffic.last[LEAVES_NODE] / (2 * 512 * 384)
    dist.all_reduce(sent)
    share = nodes.count(own) / 4  # others' chunks go out once, and its own to each other node
    assert sent[int(own)] == pytest.approx(33 / 32 * (1 + share * (len(set(nodes)) - 2)), rel=0.01)


@pytest.mark.ranks(3)
def test_zeros_stay_and_one_replicas_overflow_reaches_all():
    ddp, optimizer = build(dict(shard_size=1), skip_nonfinite=True, max_grad_norm=1.0)
    before = copy.deepcopy(params_of(train(ddp, optimizer, [0])))
    assert not optimizer.full_state_dict()["state"][0]["exp_avg"][1].any()
    for rank, poison in enumerate([math.inf, -math.inf, math.nan]):
        grads = gradients(1, dist.get_rank())
        grads[0][30, 5] = poison if dist.get_rank() == rank else 0
        ddp(*grads).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_equal(params_of(optimizer), before)
    assert optimizer.skipped_steps == 3


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "options", [dict(dtype=torch.bfloat16), RECIPE | dict(state_dtype=torch.int8)], ids=str
)
def test_state_moves_between_layouts_bit_for_bit(options):
    on_nodes("0011")
    ddp, optimizer = build(**options)
    expected = train(ddp, optimizer, range(2)).full_state_dict()["state"]
    files = []
    for nodes, size in ("0011", 2), ("0101", 2), ("0011", 1), ("0011", 4):
        on_nodes(nodes)
        optimizer.unregister_ddp()
        assert_equal(optimizer.full_state_dict()["state"], expected)
        optimizer.register_ddp(ddp, shard_size=size)
        files.append(through_a_file(optimizer.shard_state_dict()))
        for file in files[0], files[-1], files[len(files) // 2]:
            assert_equal(optimizer.full_state_dict()["state"], expected)
            optimizer.load_state_dict(file)
    on_nodes("0011")
    ddp, optimizer = build(**options)
    optimizer.load_state_dict(files[-1])
    assert_equal(optimizer.full_state_dict()["state"], expected)


@pytest.mark.ranks(2)
def test_shards_in_another_layout_are_checked_first_and_left_as_they_were():
    ddp, optimizer = build(dict(shard_size=1))
    stored = through_a_file(train(ddp, optimizer, range(2)).shard_state_dict())
    ddp, optimizer = build(dict(shard_size=2))
    expected = train(ddp, optimizer, range(1)).full_state_dict()["state"]
    entry, other = stored["state"][0], stored["state"][1]
    lacking = {key: value for key, value in entry.items() if key != "exp_avg_sq"}
    misshapen = entry | {"exp_avg_sq": other["exp_avg_sq"]}
    for bad, message in (lacking, "lacks exp_avg_sq"), (misshapen, "has shape"):
        state = stored["state"] | ({0: bad} if dist.get_rank() else {})
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(stored | {"state": state})
        assert_equal(optimizer.full_state_dict()["state"], expected)
    optimizer.load_state_dict(stored)
    train(ddp, optimizer, range(1))
    assert entry["step"] == 2


@pytest.mark.ranks(4)
def test_a_resume_is_bit_equal_and_dcp_stores_one_replica(tmp_path):
    on_nodes("0011")
    expected = train(*build(**RECIPE))
    for size in 4, 2:
        ddp, optimizer = build(dict(shard_size=size), **RECIPE)
        state = get_state_dict(ddp, train(ddp, optimizer, range(2)))
        dcp.save(dict(enumerate(state)), checkpoint_id=tmp_path / str(size))
    sizes = [sum(f.stat().st_size for f in (tmp_path / n).glob("*.distcp")) for n in "24"]
    assert sizes[0] <= sizes[1]
    ddp = DistributedDataParallel(model(), bucket_cap_mb=0.05)
    optimizer = ShardedMars(ddp.parameters(), **OPTIONS | RECIPE)
    weights, state = get_state_dict(ddp, optimizer)
    dcp.load(dict(enumerate([weights, state])), checkpoint_id=tmp_path / "2")
    set_state_dict(ddp, optimizer, model_state_dict=weights, optim_state_dict=state)
    optimizer.register_ddp(ddp, compress=True)  # after the load
    assert_equal(params_of(train(ddp, optimizer, range(2, 4))), params_of(expected))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("size", [1, 2])
def test_replicas_that_part_are_made_equal_and_it_is_said_once(size):
    replica_sync.INTERVAL = 3
    ddp, optimizer = build(HOOKS["overlapped"] | dict(shard_size=size), dtype=torch.float32)
    weight = params_of(optimizer)[0]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        train(ddp, optimizer, range(4))
        assert not said
        for _ in range(2):
            if dist.get_rank():
                weight.data[2, 3] += 1e-6
                private.local(optimizer.state[weight]["exp_avg"])[0, 0] += 1e-3
            assert_replicas_are_equal(train(ddp, optimizer, range(3)))
    assert len(said) == (dist.get_rank() == 0)
    moments = [None, None]
    dist.all_gather_object(moments, optimizer.full_state_dict()["state"])
    assert_equal(*moments)


@given(st.lists(st.integers(1, 700), min_size=2, max_size=3), st.integers(2, 70))
def test_a_chunk_holds_pieces_of_rows_and_little_padding(shape, replicas):
    rows, width = _as_rows(shape, replicas)
    assert rows * width == math.prod(shape) and math.prod(shape[1:]) % width == 0
    if shape[-1] % 128 == 0:
        assert -(-rows // replicas) * width <= rows * width / replicas + 2 * max(shape[-1], 128)
