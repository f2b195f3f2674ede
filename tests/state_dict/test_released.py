"""What earlier releases stored opens whole, and trains on as if it had never stopped.

The `v1` fixtures are release 6634c28's. Running this file wrote `b243890/` with that
release installed. Never write them again: a new release adds its own.
"""

import pickle
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracles import assert_near, assert_same_state, assert_same_training, params_of, whole
from tensors import train, weights
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from dist_mars import Mars, ShardedMars, _FunctionalMars
from dist_mars.algorithm.precision import master_weight

FIXTURES = Path(__file__).parents[1] / "fixtures"
needs_its_mesh = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="the fixture holds torch 2.13's DeviceMesh"
)

# Never change these two: the fixtures were written from them.
SHAPES = [(5, 3), (3,)]
CASES = {
    **{
        f"{mars_type}, {dtype}": (dtype, dict(mars_type=mars_type))
        for mars_type in ("adamw", "lion", "adamax", "shampoo", "muon")
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    },
    "bf16 state": (torch.bfloat16, dict(state_dtype=torch.bfloat16, amsgrad=True)),
    "clipped": (torch.float32, dict(max_grad_norm=1.0, skip_nonfinite=True, caution=True)),
}


def build(cls, case, steps):
    dtype, options = CASES[case]
    return train(cls(weights(SHAPES, dtype), lr=0.01, weight_decay=0.1, **options), steps)


def assert_goes_on(optimizer, case, steps):
    ours, theirs = train(optimizer, 6 - steps, steps), build(Mars, case, 6)
    if case.split(",")[0] not in ("muon", "shampoo"):
        return assert_same_training(ours, theirs)
    # Newton-Schulz rounded otherwise in that release, which shows in the weights alone.
    masters = [
        [master_weight(p.detach(), o.state[p].get("remainder")) for p in params_of(o)]
        for o in (ours, theirs)
    ]
    for p, q, origin in zip(*masters, weights(SHAPES, CASES[case][0])):
        assert (p - q).norm() <= 0.02 * (q - origin).norm()
    for p, q in zip(params_of(ours), params_of(theirs)):
        assert_same_state(ours.state[p], theirs.state[q])


@pytest.mark.parametrize("case", CASES)
def test_a_state_dict_opens_whole(case):
    values, stored = torch.load(FIXTURES / "v1-state-dicts.pt", weights_only=True)[case]
    optimizer = Mars(values, state_dtype=CASES[case][1].get("state_dtype"))
    optimizer.load_state_dict(stored)
    torch.testing.assert_close(optimizer.state_dict()["state"], stored["state"], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == stored["param_groups"]
    assert_goes_on(optimizer, case, 3)


def test_pickles_train_on():
    for cls, case, steps, optimizer in pickle.loads((FIXTURES / "v1-pickles.pkl").read_bytes()):
        assert type(optimizer) is cls
        assert_goes_on(optimizer, case, steps)
        assert optimizer.skipped_steps == 0


def shard_file():
    return FIXTURES / f"v1-pickle-rank-{dist.get_rank()}.pkl"


@pytest.mark.ranks(2)
@needs_its_mesh
def test_each_ranks_pickle_trains_on():
    assert_goes_on(pickle.loads(shard_file().read_bytes()), "clipped", 3)


V2 = FIXTURES / "b243890"
# Never change this either. That release cut the tensors of one or two rows by their rows.
GROUPS = [
    ([(32, 130), (3,)], dict(mars_type="normuon", state_dtype=torch.int8, split_sizes=16)),
    ([(2, 2048)], dict(state_dtype=torch.int8)),
    ([(1, 600), ()], dict(cautious_decay=True)),
    ([(1, 300), (2, 4, 6)], dict(mars_type="normuon", stacked=True, ns_steps=4)),
    ([(5, 3)], dict(state_dtype=torch.bfloat16)),
]


def build_v2(cls, lr=0.01):
    groups = [{"params": torch.nn.ParameterList(weights(shapes)), **o} for shapes, o in GROUPS]
    model = torch.nn.ModuleList(group["params"] for group in groups)
    if cls is _FunctionalMars:  # it has one group
        return model, cls(list(model[0]), lr=lr, weight_decay=0.1, **GROUPS[0][1])
    return model, cls(groups, lr=lr, weight_decay=0.1)


def assert_v2_goes_on(ours):
    """Rounding noise was never promised, and Newton-Schulz runs in bf16: those agree to 2%."""
    _, theirs = build_v2(_FunctionalMars if type(ours) is _FunctionalMars else Mars)
    start = [p.detach().clone() for p in params_of(theirs)]
    train(ours, 3, 3), train(theirs, 6)
    options = [o for shapes, o in GROUPS for _ in shapes]
    for p, q, origin, o in zip(params_of(ours), params_of(theirs), start, options):
        assert ours.state[p].keys() == theirs.state[q].keys()
        assert (whole(p) - q).norm() <= 0.02 * (q - origin).norm()
        if "exp_avg" in theirs.state[q]:  # and not its codes
            assert_same_state(ours.state[p], theirs.state[q], 0.02 if "state_dtype" in o else 2e-5)
        if not o.keys() & {"state_dtype", "mars_type"}:
            assert_near(p, q)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The checkpoint as torch alone reads it. Every fixture of two ranks holds the same run."""
    file = tmp_path_factory.mktemp("released") / "whole.pt"
    dcp_to_torch_save(V2 / "dcp", file)
    return file


def assert_v2_opened(optimizer, written):
    stored, loaded = torch.load(written, weights_only=True), optimizer.full_state_dict()
    names = [name for group in stored["o"]["param_groups"] for name in group.pop("params")]
    expected = [stored["m"][name] for name in names], [stored["o"]["state"][n] for n in names]
    found = params_of(optimizer), [loaded["state"][i] for i in range(len(names))]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    for ours, theirs in zip(loaded["param_groups"], stored["o"]["param_groups"], strict=True):
        del theirs["state_dtype"]  # it is never loaded
        assert ours.items() >= (theirs | {"format_version": ours["format_version"]}).items()
    assert_v2_goes_on(optimizer)


@pytest.mark.parametrize("cls", [Mars, ShardedMars, _FunctionalMars])
def test_a_v2_pickle_trains_on(cls):
    optimizer = pickle.loads((V2 / f"{cls.__name__}.pkl").read_bytes())
    assert type(optimizer) is cls
    assert_v2_goes_on(optimizer)


def open_checkpoint(cls, written):
    model, optimizer = build_v2(cls, lr=0.5)
    stored = dict(zip("mo", get_state_dict(model, optimizer)))
    dcp.load(stored, checkpoint_id=V2 / "dcp")
    set_state_dict(model, optimizer, model_state_dict=stored["m"], optim_state_dict=stored["o"])
    assert_v2_opened(optimizer, written)


@pytest.mark.parametrize(("cls", "world"), [(Mars, 1), (ShardedMars, 2), (ShardedMars, 3)])
def test_a_v2_checkpoint_opens_on_any_number_of_ranks(cls, world, written):
    ranks.run(world, open_checkpoint, cls, written)


@pytest.mark.ranks(2)
@needs_its_mesh
def test_each_ranks_v2_file_opens_whole(written):
    model, optimizer = build_v2(ShardedMars, lr=0.5)
    model.load_state_dict(torch.load(written, weights_only=True)["m"])
    optimizer.load_state_dict(torch.load(V2 / f"rank-{dist.get_rank()}.pt", weights_only=True))
    assert_v2_opened(optimizer, written)


@pytest.mark.ranks(2)
@needs_its_mesh
def test_each_ranks_v2_pickle_opens_whole(written):
    assert_v2_opened(pickle.loads((V2 / f"rank-{dist.get_rank()}.pkl").read_bytes()), written)


def write_on_each_rank():
    model, optimizer = build_v2(ShardedMars)
    train(optimizer, 3)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=V2 / "dcp")
    torch.save(optimizer.state_dict(), V2 / f"rank-{dist.get_rank()}.pt")
    (V2 / f"rank-{dist.get_rank()}.pkl").write_bytes(pickle.dumps(optimizer))


if __name__ == "__main__":
    V2.mkdir()
    for cls in Mars, ShardedMars, _FunctionalMars:
        (V2 / f"{cls.__name__}.pkl").write_bytes(pickle.dumps(train(build_v2(cls)[1], 3)))
    ranks.run(2, write_on_each_rank)
