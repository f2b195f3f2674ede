"""param_groups on other people's models. A split is confirmed by what the model computes."""

import copy
import importlib.util
import sys
from fnmatch import fnmatchcase
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars, param_groups

HIDDEN = {"mars_type": "muon"}
ADAMW = {"mars_type": "adamw"}
NO_DECAY = ADAMW | {"weight_decay": 0.0, "weight_decay_1d": None}
STACK = HIDDEN | {"stacked": True}


def cut(*sizes, dim=0, base=HIDDEN):
    return base | {"split_sizes": sizes, "split_dim": dim}


def choices(model, mars_type="muon", **keywords):
    """Each name's options."""
    return {
        name: {key: value for key, value in group.items() if not key.startswith("param")}
        for group in param_groups(model, mars_type, **keywords)
        for name in group["param_names"]
    }


def holder(**members):
    module = nn.Module()
    for name, member in members.items():
        is_shape = isinstance(member, tuple)
        setattr(module, name, nn.Parameter(torch.ones(member)) if is_shape else member)
    return module


def only(names, pattern):
    (name,) = (name for name in names if fnmatchcase(name, pattern))
    return name


@torch.no_grad()
def parts_are_real(model, run, fused, after, options):
    """Scaling q against k, and v or up against the layer `after`, must not change the output."""
    model = copy.deepcopy(model)
    model.eval()
    params = dict(model.named_parameters())
    for name, param in params.items():
        if "bias" in name:
            param.zero_()
        elif param.ndim > 1:
            param.normal_(std=0.3)
    before = run(model)
    parts = params[fused].split(options["split_sizes"], options["split_dim"] - 2)
    for part, factor in zip(parts, (2, 0.5, 4) if len(parts) == 3 else (1, 4)):
        part.mul_(factor)
    params[after].div_(4)
    return torch.allclose(run(model), before, atol=1e-5)


def hugging_face(kind, **options):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=40, hidden_size=32, num_attention_heads=4, num_hidden_layers=1)
    tokens = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    config = transformers.AutoConfig.for_model(kind, **sizes, **tokens, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def logits(model):
    return model(torch.arange(3, 23).view(2, 10), use_cache=False).logits


DENSE = dict(intermediate_size=24, num_key_value_heads=2)
# With a size of 16, an expert's gate_up_proj is square, and does not show which way it is stored.
MOE = dict(intermediate_size=16, num_key_value_heads=2, head_dim=8, num_local_experts=3)
MOE |= dict(num_experts_per_tok=2)


@pytest.mark.parametrize(
    ("kind", "config", "fused", "after", "expected"),
    [
        ("gpt2", {}, "*c_attn.weight", "*attn.c_proj.weight", cut(32, 32, 32, dim=1)),
        ("phi3", DENSE, "*qkv_proj.weight", "*o_proj.weight", cut(32, 16, 16)),
        # Three widths in all, but not thirds.
        ("phi3", DENSE | {"head_dim": 12}, "*qkv_proj.weight", "*o_proj.weight", cut(48, 24, 24)),
        ("phi3", DENSE, "*gate_up_proj.weight", "*down_proj.weight", cut(24, 24)),
        ("gpt_bigcode", {}, "*c_attn.weight", "*attn.c_proj.weight", cut(32, 8, 8)),
        ("mixtral", MOE, "*gate_up_proj", "*down_proj", cut(16, 16, base=STACK)),
        ("llama4_text", MOE, "*gate_up_proj", "*experts.down_proj", cut(16, 16, dim=1, base=STACK)),
    ],
)
def test_hugging_face_splits_are_the_real_parts(kind, config, fused, after, expected):
    model = hugging_face(kind, **config)
    chosen = choices(model)
    fused, after = only(chosen, fused), only(chosen, after)
    assert parts_are_real(model, logits, fused, after, chosen[fused])
    assert chosen[fused] == expected
    assert chosen[after] == (STACK if "stacked" in expected else HIDDEN)


@pytest.mark.parametrize(
    ("kind", "config", "fused", "after"),
    [
        ("gpt_neox", {"intermediate_size": 24}, "*key_value.weight", "*attention.dense.weight"),
        ("bloom", {}, "*key_value.weight", "*attention.dense.weight"),
        ("falcon", {"multi_query": False}, "*key_value.weight", "*attention.dense.weight"),
        ("codegen", {"rotary_dim": 4}, "*qkv_proj.weight", "*out_proj.weight"),
        ("gpt_bigcode", {"multi_query": False}, "*c_attn.weight", "*attn.c_proj.weight"),
        ("gpt_oss", MOE, "*gate_up_proj", "*down_proj"),
    ],
)
def test_interleaved_weights_stay_whole(kind, config, fused, after):
    model = hugging_face(kind, **config)
    chosen = choices(model)
    fused, after = only(chosen, fused), only(chosen, after)
    tempting, whole = (cut(16, 16, dim=1), STACK) if config is MOE else (cut(32, 32, 32), HIDDEN)
    assert not parts_are_real(model, logits, fused, after, tempting)
    assert chosen[fused] == whole
    assert all(options == NO_DECAY for name, options in chosen.items() if name.endswith("bias"))


def test_cross_attention_fuses_only_keys_and_values():
    chosen = choices(hugging_face("gpt2", add_cross_attention=True))
    assert chosen["transformer.h.0.crossattention.c_attn.weight"] == cut(32, 32, dim=1)


@pytest.mark.parametrize("tied", [False, True])
def test_llama(tied):
    model = hugging_face("llama", **DENSE, tie_word_embeddings=tied, mlp_bias=True)
    roles = {model.get_output_embeddings().weight: ADAMW}
    roles[model.get_input_embeddings().weight] = NO_DECAY
    expected = {
        name: roles.get(param, HIDDEN if param.ndim == 2 else NO_DECAY)
        for name, param in model.named_parameters()
    }
    assert choices(model) == expected
    assert sum(len(group["params"]) for group in param_groups(model, "muon")) == len(expected)
    assert ADAMW not in choices(model.model).values()  # it has no head


def test_multihead_attention():
    model = nn.TransformerEncoderLayer(8, 2, 12)
    chosen, batch = choices(model), torch.randn(5, 2, 8)
    fused, after = "self_attn.in_proj_weight", "self_attn.out_proj.weight"
    assert parts_are_real(model, lambda m: m(batch), fused, after, chosen[fused])
    assert chosen[fused] == cut(8, 8, 8)
    assert chosen["linear2.weight"] == HIDDEN


def check_timm(rank, folder):
    if not importlib.util.find_spec("torchvision"):  # timm's models import it, and do not use it
        for part in "", ".ops.misc", ".transforms", ".transforms.functional", ".datasets":
            sys.modules[f"torchvision{part}"] = mock.MagicMock(FrozenBatchNorm2d=nn.BatchNorm2d)
    from timm.models import VisionTransformer, maxxvit, tiny_vit

    model = VisionTransformer(8, 4, num_classes=5, embed_dim=16, depth=1, num_heads=2)
    chosen, images = choices(model), torch.randn(2, 3, 8, 8)
    fused, after = "blocks.0.attn.qkv.weight", "blocks.0.attn.proj.weight"
    assert parts_are_real(model, lambda m: m(images), fused, after, chosen[fused])
    assert chosen[fused] == cut(16, 16, 16)
    assert chosen["pos_embed"] == chosen["cls_token"] == NO_DECAY
    assert chosen["head.weight"] == chosen["patch_embed.proj.weight"] == ADAMW

    batch = torch.randn(2, 4, 16)
    for block in (
        maxxvit.AttentionCl(16, dim_head=8, head_first=True),
        maxxvit.AttentionCl(16, dim_head=8, head_first=False),
        tiny_vit.Attention(16, 8, num_heads=2, attn_ratio=1, resolution=(2, 2)),
    ):
        thirds = cut(16, 16, 16)
        real = parts_are_real(block, lambda m: m(batch), "qkv.weight", "proj.weight", thirds)
        assert choices(block)["qkv.weight"] == (thirds if real else HIDDEN)


@pytest.mark.slow
def test_timm():
    if not importlib.util.find_spec("timm"):
        pytest.skip("timm is not installed")
    ranks.run(1, check_timm, backend=None)  # so that no other test meets the false torchvision


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (dict(qkv=nn.Linear(4, 12)), cut(4, 4, 4)),
        (dict(qkv_proj=nn.Linear(4, 12), o_proj=nn.Linear(4, 4)), cut(4, 4, 4)),
        (dict(c_attn=nn.Linear(4, 12)), cut(4, 4, 4)),
        (dict(c_attn=(4, 12)), cut(4, 4, 4, dim=1)),
        (dict(c_attn=nn.Linear(12, 4)), HIDDEN),
        (dict(qkv_proj=nn.Linear(4, 6)), HIDDEN),
        (dict(qkv_proj=nn.Linear(4, 12), o_proj=nn.Linear(8, 4)), HIDDEN),  # 8, 2 and 2
        (dict(qkv_proj=nn.Linear(4, 12), dense=nn.Linear(8, 4)), HIDDEN),
        (dict(c_attn=(4, 12), c_proj=(8, 4)), HIDDEN),
        (dict(qkv=nn.Linear(4, 12), proj=nn.Linear(4, 9)), cut(4, 4, 4)),  # not attention's output
        (dict(query_key_value=nn.Linear(4, 12)), HIDDEN),
        (dict(gate_up_proj=nn.Linear(4, 6)), cut(3, 3)),
        (dict(gate_up_proj=nn.Linear(4, 7)), HIDDEN),
        (dict(gate_up_proj=(2, 4, 6)), STACK),
        (dict(experts=(2, 4, 6)), STACK),
        (dict(w1=(2, 4, 6), num_experts=2), STACK),
        (dict(w1=(2, 4, 6)), ADAMW),
        (dict(w1=(4, 6)), HIDDEN),
        (dict(router=nn.Linear(4, 3)), HIDDEN),
        (dict(experts=nn.Conv1d(4, 4, 3)), HIDDEN),
        (dict(conv=nn.Conv2d(1, 4, 3)), HIDDEN),
        (dict(conv=nn.Conv2d(4, 4, 3, groups=4)), ADAMW),
        (dict(value=nn.Linear(4, 1)), ADAMW),
        (dict(value=nn.Conv2d(4, 1, 3)), ADAMW),
        (dict(unembed=nn.Linear(4, 9)), ADAMW),
        (dict(lm_head=nn.Linear(4, 9), mlp=nn.Linear(4, 4)), ADAMW),
        (dict(fc=nn.Linear(4, 9)), ADAMW),
        (dict(decode=nn.Linear(4, 9), tokens=nn.Embedding(9, 4)), ADAMW),
        (dict(gamma=(1, 4, 1, 1)), NO_DECAY),
        (dict(relative_position_bias_table=(9, 2)), NO_DECAY),
        (dict(ln=nn.LayerNorm((4, 4))), NO_DECAY),
    ],
)
def test_plain_modules_go_by_name_and_shape(members, expected):
    chosen, first = choices(holder(**members)), next(iter(members))
    assert chosen.get(first, chosen.get(f"{first}.weight")) == expected


def test_a_sequence_ends_in_its_output_layer():
    chosen = choices(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3)))
    assert (chosen["0.weight"], chosen["2.weight"]) == (HIDDEN, ADAMW)


def test_a_head_in_a_block_does_not_hide_the_output_layer():
    blocks = nn.ModuleList([holder(score=nn.Linear(4, 4))])
    assert choices(holder(blocks=blocks, output=nn.Linear(4, 9)))["output.weight"] == ADAMW


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm_head = nn.Linear(4, 9, bias=False)
        self.tokens = nn.Embedding(9, 4)
        self.tokens.weight = self.lm_head.weight
        self.qkv = nn.Linear(4, 12)
        self.module = nn.Linear(12, 4)  # DDP's name for what it wraps

    def forward(self, tokens):
        return self.lm_head(self.module(self.qkv(self.tokens(tokens)).tanh()))


def test_order_ties_frozen_parameters_and_the_meta_device():
    with torch.device("meta"):
        model = Model()
    model.module.weight.requires_grad_(False)
    groups = param_groups(model, "mars-m")
    names = [["lm_head.weight", "qkv.bias", "module.bias"], ["qkv.weight"]]
    assert [group["param_names"] for group in groups] == names
    assert [group["mars_type"] for group in groups] == ["adamw", "muon"]
    for group in groups:
        for name, param in zip(group["param_names"], group["params"], strict=True):
            assert param is model.get_parameter(name)


def test_elementwise_types_get_no_layout():
    model = holder(qkv=nn.Linear(4, 12, bias=False), experts=(2, 4, 6))
    assert list(choices(model, "lion").values()) == [{"mars_type": "lion"}] * 2


@pytest.mark.parametrize("optimize_1d", [False, True])
def test_only_matrices_decay_whatever_the_constructor_says(optimize_1d):
    model = Model()
    before = copy.deepcopy(model)
    options = dict(weight_decay=0.5, weight_decay_1d=0.5, optimize_1d=optimize_1d)
    opt = Mars(param_groups(model, "muon"), **options)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    opt.step()
    moved = [n for n, p in model.named_parameters() if not p.equal(before.get_parameter(n))]
    assert moved == ["qkv.weight", "module.weight"]


def test_overrides():
    overrides = {"*.bias": {"lr": 0.1}, "qkv.b*": {"lr": 0.2}, "tokens.*": {"betas": [0.5, 0.6]}}
    chosen = choices(Model(), overrides=overrides | {"qkv.weight": {"split_sizes": [8, 4]}})
    assert chosen == {
        "lm_head.weight": NO_DECAY | {"betas": (0.5, 0.6)},
        "qkv.weight": cut(8, 4),
        "qkv.bias": NO_DECAY | {"lr": 0.2},
        "module.weight": HIDDEN,
        "module.bias": NO_DECAY | {"lr": 0.1},
    }
    assert choices(Model(), overrides={"qkv.weight": ADAMW})["qkv.weight"] == ADAMW
    assert choices(Model(), "adamw", overrides={"qkv.w*": HIDDEN})["qkv.weight"] == cut(4, 4, 4)


def test_an_override_says_what_is_a_stack():
    model = holder(w1=(2, 4, 6), gate_up_proj=(3, 16, 4), down_proj=(3, 4, 8))
    chosen = choices(model, overrides={"w1": {"stacked": True}, "gate*": {"stacked": False}})
    assert (chosen["w1"], chosen["gate_up_proj"]) == (STACK, ADAMW | {"stacked": False})


@pytest.mark.parametrize(
    ("mars_type", "overrides", "message"),
    [
        ("moon", None, "Invalid mars_type"),
        ("muon", {"qkv": ADAMW}, "'qkv' matches no parameter"),
        ("muon", {"qkv.*": {"weight_dekay": 0}}, "'weight_dekay', which is no option"),
        ("muon", {"qkv.*": {"weight_decay": -1}}, "Invalid weight_decay"),
    ],
)
def test_mistakes_are_refused(mars_type, overrides, message):
    with pytest.raises(ValueError, match=message):
        param_groups(Model(), mars_type, overrides=overrides)


def test_parameters_are_not_a_model():
    with pytest.raises(TypeError, match="the model itself"):
        param_groups(Model().parameters(), "muon")
    with pytest.raises(TypeError, match="a dict of patterns"):
        param_groups(Model(), "muon", overrides=[("qkv.*", ADAMW)])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_is_refused():
    with pytest.raises(TypeError, match="before scripting"):
        param_groups(torch.jit.script(Model()), "muon")


def train(model, opt):
    model(torch.arange(9)).square().mean().backward()
    opt.step()
    opt.zero_grad()


@pytest.mark.ranks(2)
def test_wrapped_models_train_and_resume_as_the_plain_one(tmp_path):
    plain = Model()
    start, expected = copy.deepcopy(plain), choices(plain)
    opt = Mars(param_groups(plain, "normuon"))
    train(plain, opt)
    train(plain, opt)

    def build(way):
        model = copy.deepcopy(start)
        model.qkv = checkpoint_wrapper(model.qkv)
        if way == "fsdp2":
            mesh = init_device_mesh("cpu", (2,))
            fully_shard(model.qkv, mesh=mesh)
            fully_shard(model, mesh=mesh)
        else:
            model = DistributedDataParallel(model)
        assert choices(model) == expected
        groups = param_groups(model, "normuon")
        if way == "zero":
            return model, ZeroRedundancyOptimizer(groups, Mars, lr=3e-3)
        return model, (Mars if way == "fsdp2" else ShardedMars)(groups)

    for way in "sharded", "fsdp2", "zero":
        model, opt = build(way)
        train(model, opt)
        if way != "zero":  # DCP does not take ZeRO
            dcp.save(dict(zip("mo", get_state_dict(model, opt))), checkpoint_id=tmp_path / way)
            model, opt = build(way)
            state = dict(zip("mo", get_state_dict(model, opt)))
            dcp.load(state, checkpoint_id=tmp_path / way)
            set_state_dict(model, opt, model_state_dict=state["m"], optim_state_dict=state["o"])
            assert opt.param_groups[1]["param_names"] == ["qkv.weight"]
        train(model, opt)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            whole = ours.full_tensor() if way == "fsdp2" else ours
            torch.testing.assert_close(whole, theirs, atol=1e-4, rtol=0)

    start.qkv = torch.compile(start.qkv, backend="eager")
    assert choices(torch.compile(DistributedDataParallel(start), backend="eager")) == expected
