"""Runs that go on from other runs, and the models that come out of them."""

import json
import shutil
import signal

import own_models
import pytest
import tokenizers
import torch
import transformers
import yaml
from safetensors.torch import load_file
from torch.nn import functional as F
from trainer_runs import (
    BIGRAM,
    LLAMA,
    MIXTRAL,
    TEXT,
    before_step,
    column,
    saved,
    tiny,
    train_here,
    with_model,
)

from dist_mars import cli
from dist_mars.bench.soak import first_difference, read_checkpoint
from dist_mars.train import loop, step
from dist_mars.train.checkpoints.manifest import Manifest
from dist_mars.train.errors import TrainError
from dist_mars.train.models.gpt import GPT
from dist_mars.train.settings.config import load_config
from dist_mars.train.settings.schedule import learning_rate

pytestmark = pytest.mark.usefixtures("one_rank")
WSD = "schedule.decay=wsd schedule.decay_fraction=0.4 schedule.warmup_steps=1 checkpoint.keep=1"


@pytest.mark.parametrize(("steps", "warm", "decay"), [(35, 5, 7), (11, 0, 3), (10, 9, 1)])
def test_wsd_has_the_rates_of_transformers(steps, warm, decay):
    cfg = load_config(["schedule.decay=wsd", f"steps={steps}", f"schedule.warmup_steps={warm}"])
    optimizer = torch.optim.SGD([torch.ones(1)])
    theirs = transformers.get_wsd_schedule(
        optimizer, warm, decay, steps, decay_type="linear", min_lr_ratio=0.1
    ).lr_lambdas[0]
    for number in range(max(warm, 1), steps + 1):  # theirs warms up from min_lr_ratio
        assert learning_rate(cfg, number) == pytest.approx(cfg.optimizer.lr * theirs(number))


@pytest.mark.slow
def test_a_run_is_lengthened_or_branched_before_its_decay(tmp_path, monkeypatch, capsys):
    def run(name, *overrides):
        return train_here(tiny(tmp_path, name, *WSD.split(), "eval.every=1", *overrides))

    run("long", "steps=8")
    run("short", "steps=5", "checkpoint.every=0")
    assert saved(tmp_path / "short") == ["step-00000003", "step-00000005"]
    with pytest.raises(TrainError, match=r"steps=8 contradicts .* after step 3; .* branch_from="):
        run("short", "steps=8")
    run("branch", "steps=8", f"branch_from={tmp_path}/short")
    assert first_difference(tmp_path / "long", tmp_path / "branch") is None

    with monkeypatch.context() as patch:
        before_step(patch, lambda number, _: number == 2 and signal.raise_signal(signal.SIGINT))
        run("grown", "steps=5", "schedule.final_lr_factor=0.5")
    run("grown", "steps=8", "schedule.final_lr_factor=0.1")
    long, grown = tmp_path / "long", tmp_path / "grown"
    assert column(grown) == column(long)
    torch.testing.assert_close(read_checkpoint(grown), read_checkpoint(long), rtol=0, atol=0)

    run("trunk", "steps=3", "schedule.decay=constant")
    run("early", "steps=5", f"branch_from={tmp_path}/trunk/checkpoints/step-00000003")
    assert first_difference(tmp_path / "short", tmp_path / "early") is None
    assert capsys.readouterr().err == ""

    with pytest.raises(TrainError, match=r"no checkpoint to go on from: .* after step 3"):
        run("late", "steps=5", f"branch_from={tmp_path}/long")
    with pytest.raises(TrainError, match=r"optimizer\.lr=0\.1 contradicts .* init_from"):
        run("late", "steps=9", f"branch_from={tmp_path}/long", "optimizer.lr=0.1")
    (tmp_path / "better.txt").write_text(TEXT.upper(), "utf-8")
    run("late", "steps=7", f"branch_from={tmp_path}/long", f"data.path={tmp_path}/better.txt")
    assert "other data" in capsys.readouterr().err


@pytest.mark.parametrize("strategy", ["sharded_backward", "fsdp2"])
def test_init_from_takes_the_weights_and_nothing_else(tmp_path, monkeypatch, capsys, strategy):
    train_here(tiny(tmp_path, "old", "steps=2", "optimizer=adamw"))
    new = tiny(tmp_path, "new", f"init_from={tmp_path}/old", f"strategy={strategy}", "seed=1")
    batches = []
    before_step(monkeypatch, lambda _, batch: batches.extend(batch))
    train_here([*new, "steps=1"])
    model = GPT(load_config(new).model)
    old, after = (read_checkpoint(tmp_path / name) for name in ("old", "new"))
    model.load_state_dict(old["model"])
    tokens = batches[0].tokens
    loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    assert column(tmp_path / "new") == pytest.approx([loss.item()])
    assert after["optimizer"]["tokens.weight"]["step"] == 1
    torch.testing.assert_close(after["model"], old["model"], rtol=0, atol=1e-3)  # the step's rate
    if strategy == "fsdp2":
        return  # the rest is the same under every strategy

    with pytest.raises(TrainError, match=r"\(256, 16\) there .* it had model\.width=16"):
        train_here([*new, f"run_dir={tmp_path}/wide", "model.width=32"])
    best = shutil.copytree(tmp_path / "old/checkpoints/step-00000002", tmp_path / "best")
    train_here([*new, f"run_dir={tmp_path}/heads", f"init_from={best}", "model.heads=4", "steps=1"])
    assert "had model.heads=2" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "old")
    assert train_here([*new, "steps=2"]).step == 2  # the same command resumes
    with pytest.raises(TrainError, match=r"init_from=.* does not exist"):
        train_here([*new, f"run_dir={tmp_path}/orphan"])
    assert not (tmp_path / "orphan").exists()


def test_init_from_does_not_tie_weights_that_differ(tmp_path):
    train_here(with_model(tmp_path, "apart", LLAMA, "steps=1"))
    tied = ["model.config.tie_word_embeddings=true", f"init_from={tmp_path}/apart"]
    with pytest.raises(TrainError, match=r"lm_head\.weight and .* are tied here, but differ"):
        train_here(with_model(tmp_path, "tied", LLAMA, *tied))


def test_a_released_run_on_raw_json_lines_resumes_on_them(tmp_path):
    rows = "".join(json.dumps({"text": line}) + "\n" for line in TEXT.splitlines())
    (tmp_path / "rows.jsonl").write_text(rows)
    overrides = tiny(tmp_path, "run", f"data.path={tmp_path}/rows.jsonl")
    train_here([*overrides, "steps=1", "data.text_field=null"])
    folder = tmp_path / "run/checkpoints/step-00000001"
    manifest = Manifest.read(folder)
    del manifest.config["data.text_field"]  # as the release wrote it
    manifest.write(folder)
    assert train_here([*overrides, "steps=2"]).step == 2


def export(*words):
    with pytest.raises(SystemExit) as stop:
        cli.main(["export", *map(str, words)])
    return stop.value.code


def trained_logits(monkeypatch, overrides, tokens):
    """Those of the model in the trainer's own memory, after its last step."""
    found = []

    def validate(model, *args):
        with torch.no_grad():
            output = model.eval()(tokens)
        found.append(output[0] if isinstance(output, tuple) else output)
        return step.validate(model, *args)

    monkeypatch.setattr(loop, "validate", validate)
    train_here([*overrides, "steps=2"])
    return found[-1]


@pytest.mark.parametrize(
    "model",
    [
        f"{LLAMA} model.config.tie_word_embeddings=true model.config.model_type=qwen2",
        f"{MIXTRAL} strategy=fsdp2",
    ],
)
def test_from_pretrained_opens_an_export_with_bytes_as_tokens(tmp_path, monkeypatch, capsys, model):
    text = " Ā <0x80> é\0\t😀 ."
    tokens = torch.tensor([list(text.encode())])
    expected = trained_logits(monkeypatch, with_model(tmp_path, "run", model), tokens)
    assert export(tmp_path / "run", tmp_path / "out") == 0
    lm = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert torch.equal(lm(**tokenizer(text, return_tensors="pt")).logits, expected)
    assert tokenizer.decode(tokens[0]) == text
    assert tokenizer.eos_token_id == lm.generation_config.eos_token_id == 0
    # Qwen2's own class composes accents.
    assert ("AutoTokenizer changes" in capsys.readouterr().err) == ("qwen2" in model)


def test_an_export_needs_neither_the_first_model_nor_the_working_folder(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], vocab_size=300, special_tokens=["<end>"], show_progress=False)
    bpe.save("bpe.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="bpe.json", eos_token="<end>")
    tokenizer.save_pretrained("words")
    sizes = {"vocab_size": 300, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    first = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    first.generation_config.eos_token_id = [0, 7]
    first.save_pretrained("first")
    tokens = tokenizer("3 times 2", return_tensors="pt")["input_ids"]
    model = "model=hf model.name=first model.tokenizer=words"
    expected = trained_logits(monkeypatch, with_model(tmp_path, "run", model), tokens)
    shutil.rmtree("first")
    monkeypatch.chdir("run")
    assert export(".", "../out") == 0
    lm = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert torch.equal(lm(again("3 times 2", return_tensors="pt")["input_ids"]).logits, expected)
    assert lm.generation_config.eos_token_id == [0, 7]
    (tmp_path / "words").rename(tmp_path / "moved")
    tokenizer.add_tokens([f"<{number}>" for number in range(50)])
    tokenizer.save_pretrained(tmp_path / "moved")
    assert (export(".", "../other"), export(".", "../other", "--tokenizer=../moved")) == (2, 0)
    assert "the model has 300 tokens" in capsys.readouterr().err


def test_other_models_come_out_as_safetensors_and_the_config(tmp_path, monkeypatch, capsys):
    tokens = torch.tensor([[1, 2, 3]])
    expected = trained_logits(monkeypatch, with_model(tmp_path, "run", BIGRAM), tokens)
    assert export(tmp_path / "run", tmp_path / "out") == 0
    config = yaml.safe_load((tmp_path / "out/config.yaml").read_text())["model"]
    torch.manual_seed(0)
    model = own_models.Bigram(config["vocab_size"], config["widths"])
    model.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    assert torch.equal(model(tokens), expected)

    (tmp_path / "run/checkpoints/step-00000002/__0_0.distcp").write_text("cut")
    capsys.readouterr()
    for source, out, message in [
        ("run", "out", "is not empty"),
        ("run", "text.txt", "Not a directory"),
        ("out", "new", "holds no checkpoint"),
        ("run", "new", "fails its checksum"),
    ]:
        assert export(tmp_path / source, tmp_path / out) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
    assert export("~no_such_user/run", "~no_such_user/out") == 2
