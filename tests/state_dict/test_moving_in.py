"""State whose groups are not the optimizer's own loads by name."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from oracles import assert_near
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars, param_groups


def net():
    torch.manual_seed(0)
    layers = nn.Embedding(9, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 9)
    return nn.Sequential(*layers)


def train(model, opt, steps=3):
    for _ in range(steps):
        model(torch.arange(9)).square().mean().backward()
        opt.step()
        opt.zero_grad()
    return opt


def rules(opt):
    return {name: g["mars_type"] for g in opt.param_groups for name in g["param_names"]}


@pytest.mark.ranks(2)
def test_an_adamw_run_moves_into_the_recipe():
    for names in "param_names", "dcp":
        ddp = DistributedDataParallel(net())
        named = list(ddp.named_parameters())[::-1]
        params = named if names == "param_names" else [p for _, p in named]
        adamw = train(ddp, torch.optim.AdamW(params, 0.02, weight_decay=0.3))
        opt = ShardedMars.for_model(ddp, 0.5)
        before = rules(opt)
        stored = get_optimizer_state_dict(ddp, adamw) if names == "dcp" else adamw.state_dict()
        opt.load_state_dict(copy.deepcopy(stored))
        assert rules(opt) == before and {g["lr"] for g in opt.param_groups} == {0.02}
        table, hidden = ddp.module[0].weight, ddp.module[3].weight
        assert_near(opt.state[table]["exp_avg_sq"], adamw.state[table]["exp_avg_sq"])
        # With no gradient known, the mean stands in for it: m - gamma * m.
        assert_near(opt.state[hidden]["momentum"], 0.6 * adamw.state[hidden]["exp_avg"])
        old = hidden.detach().clone()
        train(ddp, opt, 1)
        assert 0.002 < (hidden - old).square().mean().sqrt() < 0.02


def test_an_option_on_which_the_stored_groups_differ_stays_and_is_named():
    model = net()
    model[1].bias.requires_grad_(False)  # AdamW lists it all the same
    named = list(model.named_parameters())
    groups = [{"params": [x for x in named if x[1].ndim == n], "weight_decay": n} for n in (1, 2)]
    adamw, opt = train(model, torch.optim.AdamW(groups)), Mars.for_model(model, 0.5)
    with pytest.warns(UserWarning, match="different weight_decay"):
        opt.load_state_dict(adamw.state_dict())
    assert [g["weight_decay"] for g in opt.param_groups] == [0, 2, 2]


def test_without_names_the_refusal_says_how_to_get_them():
    model = net()
    with pytest.raises(ValueError, match=r"named_parameters.*get_optimizer_state_dict"):
        Mars.for_model(model, 0.5).load_state_dict(
            torch.optim.AdamW(model.parameters()).state_dict()
        )


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:group . was stored with")
@pytest.mark.parametrize("way", ["file", "dcp", "dcp by number"])
@pytest.mark.parametrize("recipe", [False, True])
def test_our_own_state_keeps_its_groups_and_rules(way, recipe, tmp_path):
    model = net()
    earlier = {"4.weight": {"mars_type": "normuon"}}  # as if the head had been missed
    old = train(model, Mars(param_groups(model, "normuon", overrides=earlier), lr=0.01))
    stored = get_optimizer_state_dict(model, old) if way == "dcp" else old.state_dict()
    if way != "file":
        dcp.save({"optimizer": stored}, checkpoint_id=tmp_path / "dcp")
        dcp_to_torch_save(tmp_path / "dcp", tmp_path / "whole.pt")
        stored = torch.load(tmp_path / "whole.pt")["optimizer"]
    twin = copy.deepcopy(model)
    new = Mars.for_model(twin, 0.5) if recipe else Mars(param_groups(twin, "normuon"))
    with pytest.warns(UserWarning, match="the 2 groups that were saved, not 3"):
        new.load_state_dict(copy.deepcopy(stored))
    assert rules(new) == rules(old)
    train(model, old)
    train(twin, new)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
