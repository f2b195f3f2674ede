"""for_model: what each tensor gets, what the user can change, and where it can be called from."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hydra.utils import instantiate
from oracles import assert_same_movement
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_mars import Mars, recipe

TABLE, MATRIX, BIAS, HEAD = "0.weight", "1.weight", "1.bias", "3.weight"


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 9))


def train(model, opt, steps=2):
    for _ in range(steps):
        model(torch.arange(9)).square().mean().backward()
        opt.step()
        opt.zero_grad()


def settings(opt, key):
    """Of the table, the hidden matrix, its bias and the head."""
    found = {name: group[key] for group in opt.param_groups for name in group["param_names"]}
    return [found[name] for name in (TABLE, MATRIX, BIAS, HEAD)]


def test_all_but_the_hidden_matrices_step_as_torchs_adamw():
    ours, theirs = net(), net()
    opt = Mars.for_model(ours, 0.01)
    assert settings(opt, "mars_type") == ["adamw", "normuon", "adamw", "adamw"]
    assert settings(opt, "gamma") == [0, recipe.MATRIX["gamma"], 0, 0]
    assert settings(opt, "skip_nonfinite") == [True] * 4
    rest = {n: p for n, p in theirs.named_parameters() if n != MATRIX}
    decay = recipe.COMMON["weight_decay"]
    groups = [{"params": [p], "weight_decay": decay * (n == HEAD)} for n, p in rest.items()]
    adamw = torch.optim.AdamW(groups, 0.01, recipe.PLAIN_ADAMW["betas"])
    for step in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters()):
            mine.grad = torch.randn_like(mine) * (step + 1)
            other.grad = mine.grad.clone()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        opt.step()
        adamw.step()
    for name, other in rest.items():
        mine = ours.get_parameter(name)
        torch.testing.assert_close(mine, other)
        torch.testing.assert_close(opt.state[mine]["exp_avg_sq"], adamw.state[other]["exp_avg_sq"])


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("betas", [0.5, 0.6], [(0.5, 0.6)] * 4),
        ("betas_1d", (0.5, 0.6), [(0.5, 0.6)] * 4),
        ("gamma", 0.5, [0, 0.5, 0, 0]),
        ("weight_decay", 0.5, [0, 0.5, 0, 0.5]),
        ("weight_decay_1d", 0.5, [0.5] * 4),
        ("max_grad_norm", None, [None] * 4),
        ("clip_threshold", 2.0, [2.0] * 4),
        ("skip_nonfinite", False, [False] * 4),
    ],
)
def test_an_option_wins_over_the_recipe(key, value, expected):
    model = net()
    opt = Mars.for_model(model, 0.01, **{key: value})
    assert settings(opt, key) == expected
    train(model, opt)


def test_an_override_wins_over_an_option_and_brings_its_rules_settings():
    overrides = {TABLE: {"gamma": 0.1}, MATRIX: {"mars_type": "adamw"}, HEAD: {"mars_type": "muon"}}
    overrides[BIAS] = {"betas": (0.5, 0.6), "weight_decay": 0.3}
    opt = Mars.for_model(net(), 0.01, overrides=overrides, gamma=0.4, weight_decay=0.2)
    assert settings(opt, "gamma") == [0.1, 0, 0, 0.4]
    assert settings(opt, "weight_decay") == [0, 0.2, 0.3, 0.2]
    plain = recipe.PLAIN_ADAMW["betas"]
    assert settings(opt, "betas") == [plain, plain, (0.5, 0.6), recipe.MATRIX["betas"]]
    assert settings(opt, "betas_1d") == [None] * 4


@pytest.mark.parametrize("mars_type", ["mars-adamw", "lion", "adamax"])
def test_an_elementwise_type_gets_the_constructors_correction(mars_type):
    opt, usual = Mars.for_model(net(), 0.01, mars_type=mars_type), Mars(net().parameters()).defaults
    assert settings(opt, "gamma") == [0, usual["gamma"], 0, 0]
    assert settings(opt, "betas")[1] == usual["betas"]


def test_mistakes_are_refused():
    with pytest.raises(TypeError, match="the model itself"):
        Mars.for_model(net().parameters(), 0.01)
    with pytest.raises(TypeError, match="weight_dekay"):
        Mars.for_model(net(), 0.01, weight_dekay=0.1)
    with pytest.raises(ValueError, match="Invalid gamma"):
        Mars.for_model(net(), 0.01, gamma=-1)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["state_dict", "dcp", "flat"])
def test_an_unnamed_group_can_be_added_and_resumed(way, tmp_path):
    def build(model):
        model[0].requires_grad_(False)
        opt = Mars.for_model(model, 0.01)
        opt.add_param_group({"params": model[0].requires_grad_(True).parameters(), "lr": 0.1})
        return opt

    model = net()
    train(model, opt := build(model))
    assert opt.param_groups[-1]["mars_type"] == "adamw"
    assert not model[0].weight.equal(net()[0].weight)
    resumed = build(twin := copy.deepcopy(model))
    if way == "state_dict":
        resumed.load_state_dict(copy.deepcopy(opt.state_dict()))
    else:
        options = StateDictOptions(flatten_optimizer_state_dict=way == "flat")
        dcp.save(get_optimizer_state_dict(model, opt, options=options), checkpoint_id=tmp_path)
        stored = get_optimizer_state_dict(twin, resumed, options=options)
        dcp.load(stored, checkpoint_id=tmp_path)
        set_optimizer_state_dict(twin, resumed, stored, options=options)
    train(model, opt)
    train(twin, resumed)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "hidden", "table"), [(None, 4.05, 8.05), ("int8", 1.1, 2.1)])
def test_bytes_of_state_for_a_weight(dtype, hidden, table):
    model = nn.Sequential(nn.Embedding(32, 256), nn.Linear(256, 256), nn.Linear(256, 9))
    train(model, opt := Mars.for_model(model, 0.01, state_dtype=dtype), 1)
    for layer, most in (model[1], hidden), (model[0], table):
        assert sum(x.nbytes for x in opt.state[layer.weight].values()) < most * layer.weight.numel()


def test_last_grad_is_kept_where_an_option_reads_it():
    assert settings(Mars.for_model(net(), 0.01), "keep_last_grad") == [False] * 4
    for options in dict(clip_threshold=1.0), dict(keep_last_grad=True):
        assert settings(Mars.for_model(net(), 0.01, **options), "keep_last_grad") == [True] * 4
    with pytest.raises(ValueError, match=r"keep_last_grad=False.*clip_threshold"):
        Mars.for_model(net(), 0.01, keep_last_grad=False, clip_threshold=1.0)


@pytest.mark.parametrize("mars_type", ["normuon", "shampoo"])
def test_a_transposed_layer_steps_as_a_linear_one(mars_type):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    moved = []
    for layer, turn in (nn.Linear(16, 64), torch.clone), (conv1d(64, 16), torch.t):
        opt = Mars.for_model(nn.ModuleDict({"c_fc": layer}), 0.01, mars_type=mars_type)
        nn.init.zeros_(layer.weight)
        torch.manual_seed(0)
        for _ in range(3):
            layer.weight.grad = turn(torch.randn(64, 16) * torch.logspace(-1, 1, 64)[:, None])
            opt.step()
        moved.append(turn(layer.weight.detach()))
    assert (moved[0] - moved[1]).norm() < 0.03 * moved[0].norm()


def test_from_hydra():
    config = dict(_target_="dist_mars.Mars.for_model", lr=0.01, betas=[0.8, 0.9], _partial_=True)
    config |= dict(state_dtype="torch.int8", overrides={HEAD: {"betas": [0.5, 0.6]}})
    train(model := net(), opt := instantiate(config)(model))
    assert settings(opt, "betas") == [(0.8, 0.9)] * 3 + [(0.5, 0.6)]


@pytest.mark.ranks(2)
def test_under_fsdp2():
    model, alone = fully_shard(net(), mesh=init_device_mesh("cpu", (2,))), net()
    ours, theirs = Mars.for_model(model, 0.01), Mars.for_model(alone, 0.01)
    start = [p.detach().clone() for group in theirs.param_groups for p in group["params"]]
    train(model, ours)
    train(alone, theirs)
    assert settings(ours, "mars_type") == settings(theirs, "mars_type")
    assert_same_movement(ours, theirs, start)


def test_flat_buffers_that_a_wrapper_puts_in_are_refused():
    opt = Mars.for_model(net(), 0.01)
    for group in opt.param_groups:  # as DeepSpeed's ZeRO does
        flat = nn.utils.parameters_to_vector(group["params"]).detach().requires_grad_()
        group["params"], flat.grad = [flat], torch.ones_like(flat)
    with pytest.raises(ValueError, match=r"DeepSpeed.*flattened"):
        opt.step()
