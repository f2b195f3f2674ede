"""What release 83dd8d1 stored of `for_model` opens whole, and trains on as it did there.

Running this file with that release installed wrote `fixtures/83dd8d1/`. Never write it again.
"""

import os
import pickle
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracles import params_of
from tensors import gradients, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars, _FunctionalMars

FOLDER = Path(__file__).parents[1] / "fixtures" / "83dd8d1"
STATE_DTYPES = {"fp32": None, "int8": torch.int8}
needs_its_mesh = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="the fixture holds torch 2.13's DeviceMesh"
)


class Model(nn.Module):
    """Never change it. The two larger tensors can be quantized, and the inputs are gradients."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(16, 256)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(130, 33), nn.Linear(5, 130))])

    def forward(self, step):
        params = list(self.parameters())
        return sum((p * g).sum() for p, g in zip(params, gradients(params, step)))


def build(cls, state="fp32", lr=0.01):
    model = Model()
    if cls is _FunctionalMars:
        options = dict(mars_type="normuon", clip_threshold=None, keep_last_grad=False)
        return model, cls(list(model.blocks.parameters()), lr, transposed=True, **options)
    return model, cls.for_model(model, lr, state_dtype=STATE_DTYPES[state])


def iterate(model, optimizer, steps):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def on_two_nodes(model, optimizer, **flags):
    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)
    ddp = DistributedDataParallel(model)
    optimizer.register_ddp(ddp, compress=True, **flags)
    return ddp


def assert_moved_alike(ours, theirs, start):
    """Rounding noise was never promised, so they agree to a few percent of the way."""
    for p, q, origin in zip(ours, theirs, start, strict=True):
        assert (p - q).norm() <= 0.05 * (q - origin).norm()


def assert_opened(model, optimizer, state, wrapped=None):
    stored, loaded = torch.load(FOLDER / f"{state}.pt"), optimizer.full_state_dict()
    torch.testing.assert_close(loaded["state"], stored["o"]["state"], rtol=0, atol=0)
    assert loaded["param_groups"] == stored["o"]["param_groups"]
    model.load_state_dict(stored["m"])
    iterate(wrapped or model, optimizer, range(3, 6))
    assert_moved_alike(model.parameters(), stored["step 6"], stored["m"].values())


@pytest.mark.parametrize("cls", [Mars, ShardedMars, _FunctionalMars])
def test_a_pickle_trains_on(cls):
    ours = pickle.loads((FOLDER / f"{cls.__name__}.pkl").read_bytes())
    start = [p.detach().clone() for p in params_of(ours)]
    assert type(ours) is cls
    assert_moved_alike(params_of(train(ours, 3, 3)), params_of(train(build(cls)[1], 6)), start)


def open_checkpoint_and_file(cls):
    model, optimizer = build(cls, lr=0.5)
    stored = dict(zip("mo", get_state_dict(model, optimizer)))
    dcp.load(stored, checkpoint_id=FOLDER / "dcp")
    set_state_dict(model, optimizer, model_state_dict=stored["m"], optim_state_dict=stored["o"])
    assert_opened(model, optimizer, "fp32")
    for state in STATE_DTYPES:
        model, optimizer = build(cls, state, lr=0.5)
        optimizer.load_state_dict(torch.load(FOLDER / f"{state}.pt")["o"])
        assert_opened(model, optimizer, state)


@pytest.mark.parametrize(("cls", "world"), [(Mars, 1), (ShardedMars, 3)])
def test_a_checkpoint_and_one_file_open_on_any_number_of_ranks(cls, world):
    ranks.run(world, open_checkpoint_and_file, cls)


@pytest.mark.ranks(4)
@needs_its_mesh
def test_each_ranks_file_opens_before_or_after_register_ddp():
    for state in STATE_DTYPES:
        for before in True, False:
            model, optimizer = build(ShardedMars, state, lr=0.5)
            ddp = None if before else on_two_nodes(model, optimizer)
            optimizer.load_state_dict(torch.load(FOLDER / f"{state}-rank-{dist.get_rank()}.pt"))
            assert_opened(model, optimizer, state, ddp or on_two_nodes(model, optimizer))


def write_on_each_rank():
    for state in STATE_DTYPES:
        model, optimizer = build(ShardedMars, state)
        iterate(ddp := on_two_nodes(model, optimizer), optimizer, range(3))
        torch.save(optimizer.shard_state_dict(), FOLDER / f"{state}-rank-{dist.get_rank()}.pt")
        if state == "fp32":
            dcp.save(dict(zip("mo", get_state_dict(ddp, optimizer))), checkpoint_id=FOLDER / "dcp")
        weights = {name: value.clone() for name, value in model.state_dict().items()}
        stored = {"m": weights, "o": optimizer.full_state_dict()}
        iterate(ddp, optimizer, range(3, 6))
        stored["step 6"] = [p.detach() for p in model.parameters()]
        if dist.get_rank() == 0:
            torch.save(stored, FOLDER / f"{state}.pt")


if __name__ == "__main__":
    FOLDER.mkdir()
    for cls in Mars, ShardedMars, _FunctionalMars:
        (FOLDER / f"{cls.__name__}.pkl").write_bytes(pickle.dumps(train(build(cls)[1], 3)))
    ranks.run(4, write_on_each_rank)
