"""for_model on tensors outside any layer, and the groups that other libraries build."""

import pytest
import torch
from oracles import timm_optim
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from dist_mars import Mars


def model_with(**shapes):
    model = nn.ModuleDict(dict(embed=nn.Embedding(50, 32), lm_head=nn.Linear(32, 50)))
    for name, shape in shapes.items():
        setattr(model, name, nn.Parameter(torch.randn(shape)))
    return model


def rules(optimizer):
    groups = optimizer.param_groups
    return {n: (g["mars_type"], g["stacked"]) for g in groups for n in g["param_names"]}


def test_banks_of_matrices_are_hidden_and_tables_and_filters_are_not():
    banks = dict(attn_bank=(6, 128, 32), mlp_up=(6, 128, 32), qkv_w=(3, 32, 32))
    others = dict(pos_embed=(4, 16, 32), conv_weight=(8, 32, 16), fc_weight=(32, 32, 3))
    others |= dict(head_weights=(2, 50, 32), codebook_weight=(2, 64, 16))
    model = model_with(**banks, **others)
    model["conv"] = nn.Conv1d(32, 16, 16)
    found = rules(Mars.for_model(model, 0.01))
    assert {name for name, rule in found.items() if rule == ("normuon", True)} == set(banks)
    assert {found[name] for name in (*others, "embed.weight", "lm_head.weight")} == {
        ("adamw", False)
    }


def test_a_run_whose_banks_took_adamw_keeps_that_rule():
    model, earlier = model_with(attn_bank=(6, 32, 32)), {"*bank": {"mars_type": "adamw"}}
    optimizer = Mars.for_model(model, 0.01)
    optimizer.load_state_dict(Mars.for_model(model, 0.01, overrides=earlier).state_dict())
    assert rules(optimizer)["attn_bank"][0] == "adamw"


def test_unknown_tensors_that_hold_most_of_the_weights_are_refused():
    model = model_with(stuff=(4, 4, 32, 32))
    with pytest.raises(ValueError, match=r"stuff \(4, 4, 32, 32\).*overrides"):
        Mars.for_model(model, 0.01)
    chosen = {"stuff": {"mars_type": "normuon", "stacked": True}}
    assert rules(Mars.for_model(model, 0.01, overrides=chosen))["stuff"] == ("normuon", True)
    assert rules(Mars.for_model(model, 0.01, mars_type="adamw"))["stuff"] == ("adamw", False)
    prompt = model_with(prompt=(8, 32))
    prompt["embed"].requires_grad_(False), prompt["lm_head"].requires_grad_(False)
    for small in prompt, model_with():
        assert set(rules(Mars.for_model(small, 0.01)).values()) == {("adamw", False)}


def test_overrides_take_a_schedulers_keys_but_no_typo():
    optimizer = Mars.for_model(model_with(), 0.01, overrides={"embed.*": {"lr_scale": 0.5}})
    assert [group.get("lr_scale") for group in optimizer.param_groups][:2] == [0.5, None]
    with pytest.raises(ValueError, match="weight_decy"):
        Mars.for_model(model_with(), 0.01, overrides={"embed.*": {"weight_decy": 0.5}})


def test_timms_factory_may_not_give_a_matrix_type_the_embeddings():
    factory = timm_optim()._optim_factory
    factory.default_registry.register(factory.OptimInfo("plainmars", Mars, has_betas=True))
    with pytest.raises(ValueError, match=r"embed\.weight.*for_model"):
        factory.create_optimizer_v2(model_with(), "plainmars", lr=0.01, mars_type="muon")
    assert Mars(model_with().parameters(), mars_type="muon").defaults["mars_type"] == "muon"


def test_get_state_dict_leaves_the_live_groups_alone():
    optimizer = Mars.for_model(model := model_with(), 0.01)
    before = [dict(group) for group in optimizer.param_groups]
    get_state_dict(model, optimizer)
    assert optimizer.param_groups == before
