"""A run trains on the data and the weights that its user meant, or is refused."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from trainer_runs import TEXT, before_step, built, column, tiny, train_here, with_model

from dist_mars import Mars, cli
from dist_mars.train.checkpoints.export import export
from dist_mars.train.checkpoints.manifest import Manifest
from dist_mars.train.data import formats, rows
from dist_mars.train.data.corpus import load_corpus
from dist_mars.train.errors import TrainError
from dist_mars.train.settings.config import load_config
from dist_mars.train.settings.optimizers import choose_groups, plan_optimizers

pytestmark = pytest.mark.usefixtures("one_rank")


def corpus(tmp_path, *overrides):
    cfg = load_config(tiny(tmp_path, "run", *overrides))
    return load_corpus(cfg.data, cfg.model, 256, progress=False)


def folder_of(tmp_path, names):
    for name in names.split(","):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(TEXT, encoding="utf-8")
    return f"data.path={tmp_path}/data"


@pytest.mark.parametrize(
    "names",
    ["train.txt,test.txt", "wiki.train.raw,wiki.valid.raw", "a.txt,val.txt", "train/a,dev/b"],
)
@pytest.mark.parametrize("field", ["text", "null"])
def test_held_out_text_is_refused(tmp_path, names, field):
    with pytest.raises(TrainError, match="named as held-out"):
        corpus(tmp_path, folder_of(tmp_path, names), f"data.text_field={field}")


@pytest.mark.parametrize("names", ["train.py,test.py,README", "a.txt,The Valid Choice.txt"])
def test_code_and_titles_are_no_splits(tmp_path, names):
    assert len(corpus(tmp_path, folder_of(tmp_path, names)).train) > len(TEXT)


def test_a_run_that_began_on_such_files_goes_on(tmp_path, monkeypatch):
    run = tiny(tmp_path, "run", folder_of(tmp_path, "train.txt,test.txt"))
    with monkeypatch.context() as patch:
        patch.setattr(formats, "CODE", {".txt"})
        train_here([*run, "steps=1"])
    assert train_here([*run, "steps=2"]).step == 2


def test_a_run_that_began_on_json_lines_as_text_goes_on(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text('{"body": "A line."}\n' * 50)
    run = tiny(tmp_path, "run", f"data.path={tmp_path}/a.txt")
    with monkeypatch.context() as patch:
        patch.setattr("dist_mars.train.data.corpus.check_not_json_lines", lambda *_: None)
        train_here([*run, "steps=1"])
    assert train_here([*run, "steps=2"]).step == 2
    with pytest.raises(TrainError, match="holds JSON lines"):  # although the cache has its tokens
        corpus(tmp_path, *run)
    assert corpus(tmp_path, *run, "data.text_field=null").train.read(0, 1) == ord("{")


def test_a_branch_never_trains_on_its_sources_held_out_files(tmp_path, monkeypatch):
    path = folder_of(tmp_path, "a.txt,b.txt,c.txt")
    train_here(tiny(tmp_path, "old", path, f"data.val_path={tmp_path}/data/b.txt", "steps=1"))
    branch = tiny(tmp_path, "new", path, f"branch_from={tmp_path}/old", "steps=2")
    for change in f"{path}/*.txt", "data.val_path=null", f"data.val_path={tmp_path}/data/c.txt":
        with pytest.raises(TrainError, match=r"b\.txt: the run in branch_from held it out"):
            train_here([*branch, change])
    train_here(branch)
    assert len(column(tmp_path / "new", "val_loss")) == 2
    with monkeypatch.context() as patch:  # a path that was relative to another folder
        patch.chdir(tmp_path)
        train_here(tiny(tmp_path, "near", "data.path=data", "data.val_path=data/b.txt", "steps=1"))
    with pytest.raises(TrainError, match=r"b\.txt: the run in branch_from held it out"):
        train_here(tiny(tmp_path, "far", path, f"branch_from={tmp_path}/near", "steps=2"))


@pytest.mark.parametrize("stored_fingerprint", [True, False])
def test_another_validation_set_starts_another_curve(tmp_path, stored_fingerprint):
    def run(steps, text):
        (path := tmp_path / f"{len(text)}.txt").write_text(text, "utf-8")
        train_here(tiny(tmp_path, "run", f"data.val_path={path}", f"steps={steps}"))
        manifest = Manifest.read(folder := tmp_path / f"run/checkpoints/step-{steps:08d}")
        manifest.held_out = manifest.held_out if stored_fingerprint else None
        manifest.write(folder)
        return column(tmp_path / "run", "val_loss")

    run(1, TEXT[:99])
    old, new = run(2, TEXT[:99]), run(3, TEXT[:200])
    assert (len(old), len(new), column(tmp_path / "run", "old_val_loss")) == (2, 1, old)


def test_a_resume_ignores_no_key_and_help_shows_its_values(tmp_path, capsys):
    train_here(tiny(tmp_path, "run", "steps=1", "seed=77"))
    with pytest.raises(TrainError, match="init_from=other contradicts"):
        train_here(tiny(tmp_path, "run", "init_from=other"))
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["train", "--help", f"run_dir={tmp_path}/run"])
    assert "seed: 77" in capsys.readouterr().out


def test_a_line_of_too_many_values(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LINE_VALUES", 20)
    lines = {"text": '\\"[{,' * 50}, {"text": "", "more": [{}] * 20}
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(TrainError, match=r"a\.jsonl: line 2: holds over 20 values"):
        corpus(tmp_path, f"data.path={tmp_path}/a.jsonl")


def test_a_long_zstd_window_is_named(tmp_path):
    pytest.importorskip("pyarrow")
    (tmp_path / "a.txt.zst").write_bytes(b"\x28\xb5\x2f\xfd\x00\xa8\x09\0\0a")
    with pytest.raises(TrainError, match="zstd -d --long=31"):
        corpus(tmp_path, f"data.path={tmp_path}/a.txt.zst")


@pytest.fixture
def base(tmp_path):
    """A saved Llama whose tokenizer starts a prompt with token 1."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    backend = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "times": 3}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = dict(unk_token="?", bos_token="<s>", eos_token="</s>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    for part in tokenizer, model:
        part.save_pretrained(tmp_path / "base")
    return model


def tuning(tmp_path, *overrides):
    return with_model(
        tmp_path, "run", f"model=hf model.name={tmp_path}/base", "steps=1", *overrides
    )


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_each_document_and_each_window_has_the_start_of_a_prompt(tmp_path, base, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"text": "times"}\n{"text": "<s> times"}\n' * 50)
    own = f"data.path={tmp_path}/a.jsonl", f"model.tokenizer={tmp_path}/base"
    assert corpus(tmp_path, *own).train.read(0, 6).tolist() == [1, 3, 2, 1, 3, 2]
    assert corpus(tmp_path, *own, "data.bos=false").train.read(0, 5).tolist() == [3, 2, 1, 3, 2]
    firsts = []
    before_step(monkeypatch, lambda _, batch: firsts.extend(batch[0].tokens[:, 0].tolist()))
    train_here(tuning(tmp_path))
    assert firsts == [1] * 5


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize("asked", [[], ["+model.config.num_hidden_layers=1"]])
def test_weights_under_other_names_are_refused(tmp_path, base, strategy, asked):
    weights = {f"_orig_mod.{name}": x for name, x in base.state_dict().items()}
    save_file(weights, tmp_path / "base/model.safetensors", {"format": "pt"})
    with pytest.raises(TrainError, match=r"do not fit its config: .* would be dropped"):
        train_here(tuning(tmp_path, f"strategy={strategy}", *asked))


@pytest.mark.parametrize("layers", [1, 3])
def test_only_the_user_may_add_or_drop_layers(tmp_path, base, layers):
    model = built(tuning(tmp_path, f"+model.config.num_hidden_layers={layers}"))
    assert model.lm.lm_head.weight.equal(base.lm_head.weight)
    edit(tmp_path / "base/config.json", num_hidden_layers=layers)
    with pytest.raises(TrainError, match="is missing" if layers == 3 else "would be dropped"):
        built(tuning(tmp_path))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_an_export_has_the_runs_logits_whatever_its_configs_say(tmp_path, base, strategy):
    edit(tmp_path / "base/config.json", tie_word_embeddings=True, output_attentions=True)
    edit(tmp_path / "base/generation_config.json", temperature=0.6, do_sample=False)
    train_here(tuning(tmp_path, "optimizer.lr=0", f"strategy={strategy}"))
    export(str(tmp_path / "run"), tmp_path / "out")
    out, tokens = type(base).from_pretrained(tmp_path / "out"), torch.arange(8)[None]
    torch.testing.assert_close(out(tokens).logits, base(tokens).logits, rtol=0, atol=0)
    assert out.generation_config.temperature == 0.6 and not out.config.tie_word_embeddings


def test_a_run_on_tokens_exports_without_a_tokenizer(tmp_path, base, capsys):
    for path in Path(tmp_path, "base").glob("tokenizer*"):
        path.unlink()
    (tmp_path / "a.bin").write_bytes(torch.arange(999).remainder(8).short().numpy().tobytes())
    train_here(tuning(tmp_path, f"data.path={tmp_path}/a.bin"))
    assert export(str(tmp_path / "run"), tmp_path / "out") == 1
    assert "the export has none" in capsys.readouterr().err


def test_mars_normuon_is_for_model(tmp_path):
    overrides = tiny(tmp_path, "run", "optimizer=mars_normuon")
    cfg, ours, theirs = load_config(overrides).optimizer, built(overrides), built(overrides)
    (plan,) = plan_optimizers(cfg, ours, choose_groups(cfg, ours))
    optimizers = Mars(plan.groups, **plan.options), Mars.for_model(theirs, cfg.lr)
    for model, optimizer in zip((ours, theirs), optimizers):
        torch.manual_seed(0)
        for scale in 1e-4, 1.0, 1e-3:
            for param in model.parameters():
                param.grad = torch.randn_like(param) * scale
            optimizer.step()
    for p, q in zip(ours.parameters(), theirs.parameters()):
        torch.testing.assert_close((p, optimizers[0].state[p]), (q, optimizers[1].state[q]))
