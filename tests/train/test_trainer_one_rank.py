"""The loop and its checkpoints, in this process."""

import errno
import fcntl
import json
import os
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from filelock import FileLock
from trainer_runs import TEXT, before_step, column, llmc, saved, tiny, train_here

from dist_mars.bench.soak import first_difference, read_checkpoint
from dist_mars.train import loop
from dist_mars.train.errors import Diverged, TrainError, exit_status

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer=mars",
        "optimizer=mars_lion",
        "optimizer=mars_muon",
        "optimizer=mars_normuon",
        "optimizer=adamw",
        "optimizer=muon",
        "optimizer.exact=true",
        "optimizer.state_dtype=bfloat16 strategy.reduce_dtype=bfloat16 autocast=true",
    ],
)
def test_a_run_stopped_in_warm_up_ends_bit_equal(tmp_path, monkeypatch, overrides):
    overrides = [*overrides.split(), "model.dropout=0.1"]
    train_here(tiny(tmp_path, "whole", *overrides))
    before_step(monkeypatch, lambda number, _: number == 2 and signal.raise_signal(signal.SIGINT))
    assert train_here(tiny(tmp_path, "cut", *overrides)).step == 2
    assert saved(tmp_path / "cut") == ["step-00000002"]
    assert first_difference(tmp_path / "whole", tmp_path / "cut") is not None
    assert train_here(tiny(tmp_path, "cut", *overrides)).step == 6
    assert first_difference(tmp_path / "whole", tmp_path / "cut") is None
    assert saved(tmp_path / "cut") == ["step-00000003", "step-00000006"]
    first, last = column(tmp_path / "cut", "val_loss")
    assert last < first


@pytest.mark.parametrize("name", ["bare.bin", "array.npy", "shard_*.bin"])
def test_the_same_tokens_give_the_same_loss_in_each_form(tmp_path, name):
    tokens = np.frombuffer(TEXT.encode(), np.uint8)
    tokens.astype("<u2").tofile(tmp_path / "bare.bin")
    np.save(tmp_path / "array.npy", tokens.astype(np.int32))
    (tmp_path / "shard_0.bin").write_bytes(llmc(tokens[:1001]))
    (tmp_path / "shard_1.bin").write_bytes(llmc(tokens[1001:]))
    train_here(tiny(tmp_path, "text"))
    train_here(tiny(tmp_path, "tokens", f"data.path={tmp_path / name}"))
    assert first_difference(tmp_path / "text", tmp_path / "tokens") is None


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def make_unreadable(path):
    path.unlink()
    path.mkdir()


def edit_manifest(folder, old, new):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(folder / "__0_0.distcp"),
        lambda folder: (folder / ".metadata").unlink(),
        lambda folder: os.truncate(folder / "manifest.json", 50),
        lambda folder: make_unreadable(folder / "__0_0.distcp"),
        lambda folder: edit_manifest(folder, '"skipped_steps": 0', '"skipped_steps": 1'),
        lambda folder: edit_manifest(folder, '"format_version": 1', '"format_version": 3'),
        lambda folder: edit_manifest(folder, '"checksum"', '"checksul"'),
    ],
    ids=["bit", "missing", "cut", "unreadable", "edited", "version", "no checksum"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, capsys, damage):
    train_here(tiny(tmp_path, "run"))
    shutil.copytree(tmp_path / "run", tmp_path / "whole")
    damage(tmp_path / "run/checkpoints/step-00000006")
    with open(tmp_path / "run/metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 7, "lo')
    train_here(tiny(tmp_path, "run", "log.progress=true"))
    out, err = capsys.readouterr()
    assert "step-00000006 is damaged" in err and "from step 3" in out
    assert first_difference(tmp_path / "whole", tmp_path / "run") is None


def test_what_contradicts_a_checkpoint_is_refused_and_changes_nothing(tmp_path):
    train_here(tiny(tmp_path, "run"))
    (tmp_path / "other.txt").write_text(TEXT.upper(), "utf-8")
    files = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    for override, message in [
        ("model.width=32", "model.width=32 contradicts .* model.width=16"),
        ("optimizer.lr=0.5", "optimizer.lr=0.5 contradicts"),
        ("steps=5", "steps=5 contradicts"),
        (f"data.path={tmp_path}/other.txt", "training data .* contradicts"),
    ]:
        with pytest.raises(TrainError, match=message):
            train_here(tiny(tmp_path, "run", override))
    with FileLock(tmp_path / "run/.lock"), pytest.raises(TrainError, match="a run is using"):
        train_here(tiny(tmp_path, "run"))
    assert all(path.read_bytes() == content for path, content in files.items())

    shutil.copy(tmp_path / "text.txt", tmp_path / "moved.txt")
    train_here(tiny(tmp_path, "run", "steps=7", f"data.path={tmp_path}/moved.txt"))
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6, 7]

    manifest = tmp_path / "run/checkpoints/step-00000007/manifest.json"
    manifest.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(TrainError, match="format version 2"):
        train_here(tiny(tmp_path, "run"))
    for manifest in tmp_path.glob("run/checkpoints/*/manifest.json"):
        manifest.unlink()
    with pytest.raises(TrainError, match=r"no checkpoint .* is whole"):
        train_here(tiny(tmp_path, "run"))


@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_a_file_system_without_locks_trains_and_starts_again(tmp_path, monkeypatch, code):
    def flock(*args):
        raise OSError(getattr(errno, code), "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    for steps in (1, 2):  # without a checkpoint, only the lock file marks the folder as a run's
        assert (
            train_here(tiny(tmp_path, "run", f"steps={steps}", "checkpoint.keep=0")).step == steps
        )


def test_a_full_disk_never_costs_the_last_good_checkpoint(tmp_path, monkeypatch, capsys):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train_here(tiny(tmp_path, "run", "steps=3", "checkpoint.keep=1"))
    with monkeypatch.context() as patch:
        before_step(patch, lambda *_: patch.setattr(os, "fsync", full))
        with pytest.raises(OSError, match=r"step 9 was not saved: .*No space left"):
            train_here(tiny(tmp_path, "run", "steps=9", "checkpoint.keep=1"))
    assert "step 6 was not saved" in capsys.readouterr().err
    assert saved(tmp_path / "run") == ["step-00000003"]
    train_here(tiny(tmp_path, "run", "steps=9", "checkpoint.keep=1"))
    assert column(tmp_path / "run", "step") == list(range(1, 10))
    assert saved(tmp_path / "run") == ["step-00000009"]


@pytest.mark.parametrize("optimizer", ["mars", "mars_paper", "adamw"])
def test_skips_are_logged_and_a_run_of_them_stops(tmp_path, monkeypatch, capsys, optimizer):
    def poison(number, batch):
        if number == 2 or number >= 5:
            batch[0].share = float("inf")

    before_step(monkeypatch, poison)
    with pytest.raises(Diverged, match=r"step 7, .* 3 steps in a row"):
        train_here(
            tiny(tmp_path, "run", f"optimizer={optimizer}", "steps=20", "max_skipped_in_a_row=3")
        )
    assert column(tmp_path / "run", "skipped_steps") == [0, 1, 1, 1, 2, 3, 4]
    assert "step 2: skipped" in capsys.readouterr().err
    assert saved(tmp_path / "run") == ["step-00000003"]
    assert all(w.isfinite().all() for w in read_checkpoint(tmp_path / "run")["model"].values())


@pytest.mark.parametrize(("steps", "first_bad"), [(5, 4), (5, 5), (20, 4)])
def test_ending_on_nan_fails_and_keeps_the_good_checkpoint(tmp_path, monkeypatch, steps, first_bad):
    def poison(number, batch):
        if number >= first_bad:
            batch[0].share = float("nan")
        if number == 5 < steps:
            signal.raise_signal(signal.SIGTERM)

    plotted = []
    monkeypatch.setattr(loop, "plot_loss", plotted.append)
    before_step(monkeypatch, poison)
    with pytest.raises(Diverged, match=r"step 5, which is not saved.* new run_dir"):
        train_here(tiny(tmp_path, "run", f"steps={steps}", "checkpoint.keep=1"))
    assert saved(tmp_path / "run") == ["step-00000003"]
    assert plotted == [tmp_path / "run"]


def test_a_stop_does_not_validate_and_says_when_it_saves_nothing(tmp_path, monkeypatch, capsys):
    before_step(monkeypatch, lambda number, _: number == 3 and signal.raise_signal(signal.SIGTERM))
    overrides = tiny(tmp_path, "run", "checkpoint.keep=0", "log.progress=true")
    assert train_here(overrides).step == 3
    assert column(tmp_path / "run", "val_loss") == []
    out, err = capsys.readouterr()
    assert "nothing was saved" in out and "to go on" not in out and "replacing" not in err
    train_here(overrides)
    assert "the old metrics are in" in capsys.readouterr().err


def test_only_a_fault_that_may_pass_is_a_crash():
    errors = [OSError(errno.ESTALE, ""), OSError(errno.EACCES, ""), TrainError()]
    assert [exit_status(error) for error in errors] == [1, 2, 2]


def test_a_run_folder_among_the_data_resumes(tmp_path):
    (tmp_path / "books").mkdir()
    (tmp_path / "books/a.txt").write_text(TEXT, "utf-8")
    for steps in (1, 2):
        train_here(tiny(tmp_path, "books/runs/a", f"data.path={tmp_path}/books", f"steps={steps}"))
    assert saved(tmp_path / "books/runs/a") == ["step-00000001", "step-00000002"]


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_tensorboard_on_a_full_disk_is_dropped(tmp_path, monkeypatch, capsys, method):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(f"torch.utils.tensorboard.SummaryWriter.{method}", full)
    assert train_here(tiny(tmp_path, "run", "steps=2", "log.tensorboard=true")).step == 2
    assert capsys.readouterr().err.count("going on without it") == 1


def test_sparse_rows_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_here(tiny(tmp_path, "run", "steps=5", "log.every=4", "log.tensorboard=true"))
    assert column(tmp_path / "run", "step") == [1, 3, 4, 5]
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == column(tmp_path / "run")


def test_a_hugging_face_model_and_tokenizer(tmp_path):
    import tokenizers
    import transformers

    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], vocab_size=300, special_tokens=["<end>"], show_progress=False)
    bpe.save(str(tmp_path / "bpe.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "bpe.json"), eos_token="<end>"
    )
    sizes = {"vocab_size": 300, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.save_pretrained(tmp_path / "model")

    with pytest.raises(TrainError, match=r"model\.tokenizer"):
        train_here(hf_overrides(tmp_path))
    with pytest.raises(TrainError, match="takes at most 16"):
        train_here(hf_overrides(tmp_path, "model.seq_len=17"))
    tokenizer.save_pretrained(tmp_path / "model")
    train_here(hf_overrides(tmp_path))
    first, last = column(tmp_path / "run", "val_loss")
    assert last < first
    (cached,) = tmp_path.glob("cache/*.tokens")
    assert np.fromfile(cached, "<u2").tolist() == [*tokenizer(TEXT)["input_ids"], 0]
    weights = read_checkpoint(tmp_path / "run")["model"]
    tuned = {name.removeprefix("lm."): weight for name, weight in weights.items()}
    assert not torch.equal(tuned["lm_head.weight"], model.lm_head.weight)
    model.load_state_dict(tuned)


def hf_overrides(tmp_path, *more):
    own = [word for word in tiny(tmp_path, "run") if not word.startswith("model.")]
    return [*own, "model=hf", f"model.name={tmp_path}/model", "model.seq_len=16", *more]


def test_a_llama_from_its_config_alone(tmp_path, capsys):
    own = [word for word in tiny(tmp_path, "run") if not word.startswith("model.")]
    overrides = [*own, "model=tiny_llama", "optimizer=mars_normuon", "log.progress=true"]
    train_here(overrides)
    out = capsys.readouterr().out
    assert "252,384 parameters" in out and re.search(r"normuon.*\(q_proj, k_proj", out)
    assert re.search(r"adamw.*weight_decay=0:.*\(embed_tokens", out)
    first, last = column(tmp_path / "run", "val_loss")
    assert last < first
    with pytest.raises(TrainError, match=r"rms_norm_eps=0\.1 contradicts"):
        train_here([*overrides, "+model.config.rms_norm_eps=0.1"])
    with pytest.raises(TrainError, match="LlamaConfig has no hiden_size"):
        train_here([*overrides, "+model.config.hiden_size=8"])


def test_an_encoder_and_truncated_weights_are_refused(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "model")
    with pytest.raises(TrainError, match="is not causal"):
        train_here(hf_overrides(tmp_path))
    os.truncate(tmp_path / "model/model.safetensors", 3000)
    with pytest.raises(TrainError, match=r"cannot load model\.name"):
        train_here(hf_overrides(tmp_path))


@pytest.mark.parametrize("strategy", ["sharded_backward", "sharded_reduce", "ddp"])
def test_a_model_with_unused_parameters(tmp_path, strategy):
    import transformers

    sizes = {"vocab_size": 256, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, add_cross_attention=True)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    overrides = hf_overrides(tmp_path, "model.tokenizer=bytes", f"strategy={strategy}")
    with pytest.raises(TrainError, match=r"add model\.find_unused_parameters=true"):
        train_here(overrides)
    train_here([*overrides, "model.find_unused_parameters=true"])
    first, last = column(tmp_path / "run", "val_loss")
    assert last < first


def test_state_dtype_may_change_on_resuming(tmp_path):
    for steps, dtype in ((2, "float32"), (4, "bfloat16"), (6, "float32")):
        train_here(tiny(tmp_path, "run", f"steps={steps}", f"optimizer.state_dtype={dtype}"))
        state = read_checkpoint(tmp_path / "run")["optimizer"]["tokens.weight"]
        assert (state["step"], state["exp_avg"].dtype) == (steps, getattr(torch, dtype))
