"""8-bit state on several ranks."""

import subprocess
import sys

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import ALL_MODES, OPTIONS, Given, sharded
from oracles import params_of, whole
from tensors import row_gradients, weights
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dist_mars import Mars

INT8 = dict(state_dtype=torch.int8)
# (1, 96, 200) is cut in its middle dimension, and (1, 24576) between the blocks of its row.
SHAPES = [(301, 200), (64, 3, 7, 7), (64, 3, 7, 7), (3, 40000), (1, 96, 200), (1, 24576), (7,)]
CASES = [{}, dict(mars_type="normuon", caution=True, max_grad_norm=3.0)]


def given(device="cpu"):
    params = weights(SHAPES, device=device)
    params[2] = params[2].detach().contiguous(memory_format=torch.channels_last)
    return Given(*map(torch.nn.Parameter, params))


def feed(model, optimizer, steps, start=0):
    for step in range(start, start + steps):
        # Times three, so that a third of them is exact too.
        model(*(3 * g for g in row_gradients(params_of(optimizer), step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def alone(steps, **options):
    model = given()
    return feed(model, Mars(model.parameters(), **OPTIONS | INT8 | options), steps)


def assert_moved_alike(ours, theirs, tolerance=1e-3):
    for p, q, origin in zip(params_of(ours), params_of(theirs), weights(SHAPES), strict=True):
        assert (whole(p) - q).norm() <= tolerance * (q - origin).norm(), p.shape


def assert_same_codes(ours, theirs):
    for a, b in zip(*(o.full_state_dict()["state"].values() for o in (ours, theirs))):
        assert a.keys() == b.keys()
        assert all((a[k] == b[k]).float().mean() > 0.999 for k in a if k.endswith("_codes"))


def every_mode(device="cpu"):
    for options, modes in zip(CASES, (ALL_MODES, ["overlapped"])):
        theirs = alone(3, **options)
        for mode in modes:
            ours = feed(*sharded(mode, given(device), **INT8, **options), 3)
            assert_moved_alike(ours, theirs, 0.02 if options and device == "cuda" else 1e-3)
            assert_same_codes(ours, theirs)
    ours = feed(*sharded("hook", given(device), **INT8, foreach=False), 3)
    assert_same_codes(ours, alone(3))


@pytest.mark.ranks(2, 3, 4)
def test_every_mode_moves_as_one_process():
    every_mode()


@pytest.mark.cuda
@pytest.mark.ranks(2, backend="nccl")
def test_every_mode_on_the_gpu():
    every_mode("cuda")


@pytest.mark.ranks(4)
def test_a_mesh_keeps_the_codes_unless_it_cuts_a_block():
    mesh = init_device_mesh("cpu", (2, 2))
    for shape, dims, coded in [
        ((301, 200), (0, 0), True),
        ((66, 512), (0, 1), True),
        ((66, 512), (1, 1), True),
        ((4, 11, 256), (2, 1), True),
        ((4, 6, 7, 64), (1, 2), True),
        ((66, 200), (0, 1), False),
    ]:
        (q,) = weights([shape])
        p = torch.nn.Parameter(distribute_tensor(q.detach().clone(), mesh, [*map(Shard, dims)]))
        ours, theirs = (
            Mars([p], **INT8),
            Mars([q], state_dtype=torch.int8 if coded else torch.bfloat16),
        )
        origin = q.detach().clone()
        for step in range(3):
            (q.grad,) = row_gradients([q], step)
            p.grad = distribute_tensor(q.grad, mesh, p.placements, src_data_rank=None)
            ours.step(), theirs.step()
        assert (whole(p) - q).norm() <= 1e-3 * (q - origin).norm()
        assert_same_codes(ours, theirs)
        assert coded or ours.state[p]["exp_avg"].dtype == torch.bfloat16


def relay(leg, folder):
    model, ours = sharded("hook", given(), **INT8)
    stored = dict(zip("mo", helpers.get_state_dict(model, ours)))
    if leg:
        dcp.load(stored, checkpoint_id=folder / str(leg - 1))
        helpers.set_state_dict(
            model, ours, model_state_dict=stored["m"], optim_state_dict=stored["o"]
        )
    feed(model, ours, 2, 2 * leg)
    dcp.save(dict(zip("mo", helpers.get_state_dict(model, ours))), checkpoint_id=folder / str(leg))
    results = [(params_of(o), o.full_state_dict()["state"]) for o in (ours, alone(2 * leg + 2))]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def into_fp32(file):
    model, ours = sharded("hook", given())
    stored = torch.load(file, weights_only=True)
    helpers.set_state_dict(model, ours, model_state_dict=stored["m"], optim_state_dict=stored["o"])
    assert "exp_avg" in feed(model, ours, 2, 4).state[params_of(ours)[0]]
    assert_moved_alike(ours, alone(6, state_dtype=None), 0.05)

    # And back and forth in a running optimizer, where the cut of (3, 40000) has to move.
    cuts = []
    for step, dtype in enumerate([torch.int8, torch.bfloat16], 6):
        ours.param_groups[0]["state_dtype"] = dtype
        with pytest.raises(RuntimeError, match="Take a step"):
            ours.state_dict()
        entry = feed(model, ours, 1, step).state[params_of(ours)[3]]
        cuts += entry["exp_avg_codes" if dtype == torch.int8 else "exp_avg"].placements
    assert cuts == [Shard(0), Shard(1)]
    stored = ours.state_dict()
    ours.param_groups[0]["state_dtype"] = torch.int8
    ours.load_state_dict(stored)
    assert all("exp_avg" not in ours.state_dict()["state"][i] for i in range(6))
    assert_moved_alike(ours, alone(8, state_dtype=None), 0.05)


@pytest.mark.slow
def test_a_checkpoint_resumes_bit_for_bit_on_other_ranks_and_converts(tmp_path):
    ranks.run(3, relay, 0, tmp_path)
    ranks.run(2, relay, 1, tmp_path)
    convert = "-m torch.distributed.checkpoint.format_utils dcp_to_torch 1 whole.pt"
    subprocess.run([sys.executable, *convert.split()], cwd=tmp_path, check=True, timeout=120)
    ranks.run(2, into_fp32, tmp_path / "whole.pt")


@pytest.mark.ranks(2, group_timeout=10)
@pytest.mark.parametrize("saved, live", [({}, INT8), (INT8, {})], ids=["to", "from"])
def test_one_bad_file_raises_on_every_rank_if_converting_moves_the_shards(saved, live, tmp_path):
    source, rank = feed(*sharded("hook", given(), **saved), 2), dist.get_rank()
    torch.save(source.shard_state_dict(), tmp_path / f"{rank}.pt")
    dist.barrier()
    ours, expected = sharded("hook", given(), **live)[1], Mars(given().parameters(), **live)
    with pytest.raises(ValueError, match="cannot load the state"):
        ours.load_state_dict(torch.load(tmp_path / "0.pt"))
    assert not ours.state
    ours.load_state_dict(torch.load(tmp_path / f"{rank}.pt"))
    expected.load_state_dict(source.full_state_dict())
    states = (o.full_state_dict()["state"] for o in (ours, expected))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.ranks(2, group_timeout=10)
@pytest.mark.parametrize("order", [None, [0, 1], [1, 0]], ids=["unnamed", "named", "reordered"])
def test_a_load_joins_the_ranks_only_if_some_tensor_changes_its_state_dtype(order, tmp_path):
    def build(options, order):
        model = Given(*map(torch.nn.Parameter, weights([(3, 40000)] * 2)))
        params = list(model.named_parameters() if order else model.parameters())
        groups = [{"params": [params[i]], **options[i]} for i in order or [0, 1]]
        return sharded("hook", model, groups)

    source = feed(*build([{}, INT8], order and [0, 1]), 2)
    torch.save(source.shard_state_dict(), tmp_path / f"{dist.get_rank()}.pt")
    dist.barrier()
    with pytest.raises(ValueError, match="cannot load the state"):
        build([INT8, {}], order)[1].load_state_dict(torch.load(tmp_path / "0.pt"))
    unchanged = build([{}, INT8], order)[1]
    if dist.get_rank() == 0:  # nothing has to move, so one rank may load alone
        unchanged.load_state_dict(torch.load(tmp_path / "0.pt"))
        assert len(unchanged.state) == 2


@pytest.mark.ranks(2)
def test_loading_shards_replaces_live_options_that_are_not_valid():
    model, optimizer = sharded("hook", given())
    stored, beta = feed(model, optimizer, 1).shard_state_dict(), optimizer.param_groups[0]["betas"]
    optimizer.param_groups[0]["betas"] = (2.0, 2.0)
    optimizer.load_state_dict(stored)
    assert optimizer.param_groups[0]["betas"] == beta
