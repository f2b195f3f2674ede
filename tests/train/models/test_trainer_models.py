"""How models are built, sharded, recomputed and compiled, and what they are trained on."""

import functools
import json
import sys

import own_models
import pytest
import ranks
import torch
import torch.distributed as dist
import transformers
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from trainer_runs import (
    BIGRAM,
    LLAMA,
    MIXTRAL,
    before_step,
    built,
    column,
    tiny,
    train_here,
    with_model,
)

from dist_mars.bench.soak import read_checkpoint
from dist_mars.train import loop, strategy
from dist_mars.train.errors import TrainError
from dist_mars.train.models import costs, weights
from dist_mars.train.models.build import blocks, build_model, untied_blocks
from dist_mars.train.models.gpt import Block
from dist_mars.train.models.huggingface import empty_lm
from dist_mars.train.settings.config import load_config

CPU = torch.device("cpu")
# Tied, and with a parent that overwrites its child's weights.
GPT2 = (
    "model=hf model.name=null model.pretrained=false model.tokenizer=bytes "
    "+model.config={model_type:gpt2,vocab_size:256,n_embd:8,n_head:2,n_layer:1}"
)


def assert_equal(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, **options)


def test_the_gpts_weights_depend_on_the_seed_and_the_name_alone():
    assert all(p.is_meta for p in build_model(load_config([])).model.parameters())
    model, other, longer = (built(words) for words in ([], ["seed=1"], ["model.seq_len=99"]))
    assert model.head.weight is model.tokens.weight
    assert_equal(longer.blocks.state_dict(), model.blocks.state_dict())
    assert not torch.equal(other.tokens.weight, model.tokens.weight)
    assert not torch.equal(model.blocks[0].qkv.weight, model.blocks[1].qkv.weight)
    for name, weight in model.named_parameters():
        expected = (1, 0) if "norm" in name else (0, 0.01 if "_out" in name else 0.02)
        assert (weight.mean().item(), weight.std().item()) == pytest.approx(expected, abs=1e-3), (
            name
        )


def test_random_weights_depend_on_the_seed_and_the_name_alone(tmp_path):
    lm = built(["model=tiny_llama", "seed=1"]).lm
    theirs = transformers.LlamaForCausalLM(lm.config)
    assert_equal(dict(lm.named_buffers()), dict(theirs.named_buffers()))
    for own, other in zip(lm.parameters(), theirs.parameters()):
        assert own.norm().item() == pytest.approx(other.norm().item(), rel=0.05)

    lm.config.save_pretrained(tmp_path)
    named = ["model=hf", f"model.name={tmp_path}", "model.pretrained=false"]
    named += ["+model.config.num_hidden_layers=1"]
    same, other = (built([*named, f"seed={seed}"]).lm for seed in (1, 2))
    assert len(same.model.layers) == 1
    assert torch.equal(same.lm_head.weight, lm.lm_head.weight)
    assert not torch.equal(other.lm_head.weight, lm.lm_head.weight)


def test_a_published_config_takes_another_depth_and_rope_theta(tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 8, "intermediate_size": 8, "head_dim": 2}
    kinds = ["full_attention", "sliding_attention"]
    overrides = ["model=hf", f"model.name={tmp_path}", "model.pretrained=false"]
    cfg = load_config([*overrides, "+model.config={num_hidden_layers:3,rope_theta:500}"]).model
    transformers.Qwen3Config(num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    config = empty_lm(cfg).config
    assert (config.layer_types, config.rope_parameters["rope_theta"]) == (kinds[:1] * 3, 500)
    mixed = {"layer_types": kinds, "use_sliding_window": True, **sizes}
    transformers.Qwen3Config(num_hidden_layers=2, **mixed).save_pretrained(tmp_path)
    with pytest.raises(TrainError, match=r"^[^\n]*must be equal to the number of[^\n]*$"):
        empty_lm(cfg)
    cfg.config["num_hidden_layers"] = 1
    assert empty_lm(cfg).config.layer_types == kinds[:1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("model=hf model.name=null", "add model.tokenizer=bytes"),
        (f"{LLAMA} model.config.hidden_size=abc", "expected int"),
        (f"{LLAMA} +model.config.attention_dropout=10.0", "between 0 and 1"),
    ],
)
def test_a_config_that_will_not_do_is_one_line(tmp_path, one_rank, model, message):
    with pytest.raises(TrainError, match=f"^[^\n]*{message}[^\n]*$"):
        train_here(with_model(tmp_path, "run", model))


def test_a_tied_head_keeps_the_embeddings_values():
    tied = ["model.config.tie_word_embeddings=true", "+model.config.pad_token_id=3"]
    head = built([*LLAMA.split(), *tied]).lm.lm_head.weight
    assert head[2].all() and not head[3].any()


def test_a_matrix_that_gets_no_value_is_refused(monkeypatch):
    monkeypatch.setattr(transformers.LlamaPreTrainedModel, "_init_weights", lambda *_: None)
    with pytest.raises(TrainError, match=r"gives no value to model\.embed_tokens"):
        built(LLAMA.split())


def test_only_files_of_one_dtype_are_mapped(tmp_path):
    lm = built(LLAMA.split()).lm.bfloat16()
    lm.save_pretrained(tmp_path)
    overrides = ["model=hf", f"model.name={tmp_path}", "strategy=fsdp2"]
    assert build_model(load_config(overrides)).model.lm.lm_head.weight.is_meta
    lm.lm_head.float().weight.data.normal_()  # which bf16 would round
    lm.save_pretrained(tmp_path)
    assert_equal(built(overrides).lm.state_dict(), lm.float().state_dict())


def test_a_mixture_of_experts_trains_on_the_loss_that_transformers_gives(
    tmp_path, monkeypatch, one_rank
):
    overrides = with_model(tmp_path, "run", MIXTRAL, "steps=1", "optimizer=adamw")
    batches = []
    before_step(monkeypatch, lambda _, batch: batches.extend(batch))
    train_here(overrides)
    lm, tokens = built(overrides).lm.train(), batches[0].tokens
    labels = tokens[:, 1:].contiguous()
    output = lm(tokens[:, :-1], labels=labels, shift_labels=labels, output_router_logits=True)
    output.loss.backward()
    (loss,), (aux,), (norm,) = (
        column(tmp_path / "run", key) for key in ("loss", "aux_loss", "grad_norm")
    )
    assert (aux, loss + 0.5 * aux) == pytest.approx((output.aux_loss.item(), output.loss.item()))
    grads = {f"lm.{name}": p.grad for name, p in lm.named_parameters()}
    assert norm == pytest.approx(torch.nn.utils.get_total_norm(grads.values()).item())
    state = read_checkpoint(tmp_path / "run")["optimizer"]
    moments = {name: state[name]["exp_avg"] * 10 * max(norm, 1) for name in grads}
    torch.testing.assert_close(moments, grads, rtol=1e-4, atol=1e-7)


def test_a_class_from_the_working_folder_and_its_file_in_a_config_dir(
    tmp_path, monkeypatch, one_rank
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "only_here.py").write_text("from own_models import Bigram")
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text(
        "_target_: only_here.Bigram\nseq_len: 8\nwidths: [8, 6]\npenalty: 0.1\n"
    )
    overrides = with_model(tmp_path, "run", "--config-dir=conf model=mine", "model.penalty=0.5")
    batches = []
    before_step(monkeypatch, lambda _, batch: batches.extend(batch))
    train_here(overrides)
    torch.manual_seed(0)
    logits, penalty = own_models.Bigram(256, [8, 6], 0.5)(batches[0].tokens[:, :-1].contiguous())
    loss = F.cross_entropy(logits.transpose(1, 2), batches[0].tokens[:, 1:])
    assert column(tmp_path / "run")[0] == pytest.approx(loss.item())
    assert column(tmp_path / "run", "aux_loss")[0] == pytest.approx(penalty.item())
    with pytest.raises(TrainError, match=r"model\.penalty=0\.2 contradicts"):
        train_here([*overrides, "model.penalty=0.2"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("no_such.Net", "ModuleNotFoundError: No module named 'no_such'"),
        ("own_models.Bigram", "missing 1 required .* 'widths'"),
        ("torch.nn.Tanh", "an nn.Module with parameters"),
        ("torch.nn.LazyLinear +model.out_features=256", "has lazy layers"),
        ("own_models.Flat +model.flatten=true", r"but it returned \(48, 256\)"),
        ("own_models.Flat +model.columns=100", "100 logits a token"),
        ("own_models.Flat model.activation_checkpointing=true", r"nn\.ModuleList"),
        ("own_models.Flat strategy.replicas=2", "must divide the 1 ranks"),
    ],
)
def test_a_class_that_will_not_do_is_one_line(tmp_path, one_rank, model, message):
    with pytest.raises(TrainError, match=f"^[^\n]*{message}[^\n]*$"):
        train_here(with_model(tmp_path, "run", f"model=custom model._target_={model}"))


def test_a_block_with_a_tied_weight_is_left_to_the_root():
    model = own_models.Bigram(8, [8, 8])
    model.layers[0][0].weight = model.table.weight
    assert (blocks(model), untied_blocks(model)) == (list(model.layers), [model.layers[1]])


def test_mfu_counts_what_the_palm_paper_counts(tmp_path, monkeypatch, one_rank):
    monkeypatch.setattr(strategy, "peak_flops", lambda device: 1e9)
    with sdpa_kernel(SDPBackend.MATH):  # the products of the CPU's own kernel are not counted
        train_here(tiny(tmp_path, "run", "steps=1"))
        moe = load_config([*MIXTRAL.split(), "model.seq_len=16"])
        sparse = costs.flops_per_token(built(MIXTRAL.split()), moe, CPU)
    row = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    flops = 6 * (12 * 16**2 + 16 * 256) + 12 * 16 * 16
    assert row["mfu"] == pytest.approx(flops * row["tokens_per_second"] / 1e9, rel=0.01)
    attention, router, two_experts = 3 * 16**2, 4 * 16, 2 * 3 * 16 * 24
    active = 2 * (attention + router + two_experts) + 16 * 256
    assert sparse == pytest.approx(6 * active + 2 * 12 * 16 * 16, rel=0.01)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA L40", None),
    ],
)
def test_known_gpus(monkeypatch, name, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert costs.peak_flops(torch.device("cuda")) == (tflops and tflops * 1e12)


def train_and_watch(runs):
    """Notes, beside each run, what no result would show."""
    seen = {}

    def backend(graph, inputs):  # inductor would take a minute
        seen["compiled"] = True
        return graph.forward

    def count(module, args):
        seen["passes"] += module.training
        seen["dtype"] = str(args[0].dtype)

    def allocate(model, device):
        seen["real"] = sum(p.ndim > 1 and not p.is_meta for p in model.parameters())
        weights.allocate(model, device)
        matrix = next(model.parameters())
        seen["mesh"] = getattr(getattr(matrix, "device_mesh", None), "shape", None)
        if not seen["compile"] and isinstance(block := blocks(model)[0], Block):
            block.mlp_in.register_forward_pre_hook(count)

    loop.plot_loss = lambda run_dir: None
    strategy.allocate = allocate
    torch.compile = functools.partial(torch.compile, backend=backend)
    world = loop.World(dist.get_rank(), 2, CPU, dist.new_group(backend="gloo"))
    for folder, cfg in runs.items():
        seen.clear()
        seen.update(passes=0, compile=cfg.compile)
        loop.train(cfg, world)
        if dist.get_rank() == 0:
            (folder / "seen.json").write_text(json.dumps(seen))


AGAIN = "model.activation_checkpointing=true"
HYBRID = "gpt", "strategy.replicas=2 strategy.cpu_offload=true"
ROUNDED = "gpt", "strategy.param_dtype=bfloat16"
WAYS = [
    *((model, f"strategy=fsdp2 {AGAIN}") for model in ("gpt", "gpt2", "moe", "own", "stored")),
    ("gpt", f"strategy=sharded_backward {AGAIN}"),
    ("gpt", "strategy=fsdp2 compile=true"),
    ("own", f"strategy=sharded_backward compile=true {AGAIN}"),
    ("gpt2", "strategy.cpu_offload=true"),
    HYBRID,
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of a run of each model in each way, all in one job."""
    tmp_path = tmp_path_factory.mktemp("ways")
    built(LLAMA.split()).lm.bfloat16().save_pretrained(tmp_path / "stored")
    models = {
        "gpt": "model.width=16 model.heads=2 model.layers=1 model.dropout=0.1",
        "gpt2": f"{GPT2} optimizer=adamw optimizer.max_grad_norm=0.1",
        "moe": MIXTRAL,
        "own": f"{BIGRAM} +model.penalty=0.5",
        "stored": f"model=hf model.name={tmp_path}/stored model.tokenizer=bytes",
    }
    everything = [*((model, "strategy=ddp") for model in models), *WAYS, ROUNDED]
    folders = {case: tmp_path / str(index) for index, case in enumerate(everything)}
    runs = {
        folder: load_config(with_model(tmp_path, folder.name, f"{models[model]} {way}", "steps=2"))
        for (model, way), folder in folders.items()
    }
    ranks.run(2, train_and_watch, runs)
    return folders


@pytest.mark.parametrize(("model", "way"), WAYS)
@pytest.mark.slow
def test_every_way_of_running_a_model_gives_the_same_run(folders, model, way):
    expected, actual = folders[model, "strategy=ddp"], folders[model, way]
    assert column(actual)[0] == column(expected)[0]  # the same first weights
    for key in ("loss", "val_loss", "aux_loss", "grad_norm"):
        assert column(actual, key) == pytest.approx(column(expected, key), rel=2e-5), key
    torch.testing.assert_close(
        read_checkpoint(actual), read_checkpoint(expected), rtol=0, atol=2e-5
    )
    seen = json.loads((actual / "seen.json").read_text())
    assert seen.get("compiled", False) == ("compile" in way)
    assert model == "own" or seen["real"] == 0
    if model == "gpt" and "compile" not in way:
        assert seen["passes"] == (4 if AGAIN in way else 2)
    if (model, way) == HYBRID:
        assert seen["mesh"] == [2, 1]


@pytest.mark.slow
def test_a_run_in_bf16_keeps_its_shards_in_fp32(folders):
    run = folders[ROUNDED]
    assert json.loads((run / "seen.json").read_text())["dtype"] == "torch.bfloat16"
    assert column(run) == pytest.approx(column(folders["gpt", "strategy=ddp"]), 1e-3)
    assert read_checkpoint(run)["model"]["norm.weight"].dtype == torch.float32
