"""The groups of stock models, built from their configs. Each list is from the model's diagram."""

from fnmatch import fnmatchcase

import pytest
import torch
from torch import nn

from dist_mars import param_groups

transformers = pytest.importorskip("transformers")

# The matrices that take AdamW. Every other one must be hidden.
OUTSIDE = {
    "LlamaForCausalLM": "*embed_tokens* lm_head*",
    "GPT2LMHeadModel": "*.wte.* *.wpe.*",
    "MixtralForCausalLM": "*embed_tokens* lm_head*",
    "MambaForCausalLM": "*.embeddings.* *A_log *conv1d*",
    "BertForMaskedLM": "*.embeddings.* cls.*",
    "T5ForSequenceClassification": "*.shared.* *relative_attention_bias* classification_head*",
    "BartForSequenceClassification": "*.shared.* *embed_positions* classification_head*",
    "ViTForImageClassification": "*.embeddings.* classifier*",
    "ResNetForImageClassification": "*.embedder.* classifier*",
    "ConvNextForImageClassification": "*.embeddings.* *dwconv* classifier*",
    "CLIPModel": "*.embeddings.* *_projection*",
    "WhisperForConditionalGeneration": "*encoder.conv?.* *embed_*",
    "Speech2TextForConditionalGeneration": "*embed_* *.conv.*",
}


def rules(model):
    groups = param_groups(model, "normuon")
    return {
        name: group["mars_type"]
        for group in groups
        for name, param in zip(group["param_names"], group["params"])
        if param.ndim > 1
    }


def assert_outside(model, patterns):
    found = rules(model)
    expected = {name for name in found if any(fnmatchcase(name, p) for p in patterns.split())}
    assert {name for name, rule in found.items() if rule == "adamw"} == expected != set(found)


@pytest.mark.parametrize("name", OUTSIDE)
def test_transformers(name):
    cls = getattr(transformers, name)
    with torch.device("meta"):
        assert_outside(cls(cls.config_class()), OUTSIDE[name])


def parts(**members):
    return nn.ModuleDict(members)


def test_a_unet():
    def stage():
        return parts(conv1=nn.Conv2d(8, 8, 3), conv2=nn.Conv2d(8, 8, 3))

    model = parts(
        conv_in=nn.Conv2d(3, 8, 3),
        time_embedding=parts(linear_1=nn.Linear(8, 32), linear_2=nn.Linear(32, 32)),
        down_blocks=nn.ModuleList([stage(), stage()]),
        up_blocks=nn.ModuleList([stage(), stage()]),
        conv_out=nn.Conv2d(8, 3, 3),
    )
    assert_outside(model, "conv_* time_*")


def test_a_diffusion_transformer():
    blocks = nn.ModuleList(parts(to_q=nn.Linear(8, 8), to_v=nn.Linear(8, 8)) for _ in range(2))
    for block in blocks:
        block.scale_shift_table = nn.Parameter(torch.empty(6, 8))
    patches = parts(proj=nn.Conv2d(4, 8, 2))
    model = parts(pos_embed=patches, blocks=blocks, proj_out=nn.Linear(8, 16))
    assert_outside(model, "pos_* *_table proj_out*")


def test_loras_table_is_a_table():
    table = parts(base_layer=nn.Embedding(100, 8).requires_grad_(False))
    table.lora_embedding_A = nn.ParameterDict({"default": torch.empty(4, 100)})
    query = parts(lora_A=nn.Linear(8, 4), lora_B=nn.Linear(4, 8))
    model = parts(embed_tokens=table, q_proj=query, lm_head=nn.Linear(8, 100))
    assert_outside(model, "embed_* lm_head*")
