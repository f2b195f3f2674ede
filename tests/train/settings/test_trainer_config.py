import re
import shlex
import subprocess
import sys
from pathlib import Path

import own_models
import pytest
import torch
from trainer_runs import ROOT

from dist_mars import cli
from dist_mars.train import launch, sweep
from dist_mars.train.errors import TrainError
from dist_mars.train.models.gpt import GPT
from dist_mars.train.settings.config import CONFIG_DIR, flatten, load_config
from dist_mars.train.settings.optimizers import choose_groups, plan_optimizers
from dist_mars.train.settings.schedule import learning_rate

PAGES = [ROOT / "docs" / name for name in ("trainer.md", "data.md", "cluster.md")]


def run_cli(capsys, *words):
    try:
        cli.main(list(words))
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stpes=3", "unknown key stpes; did you mean steps?"),
        ("optimizer=adamw optimizer.gamma=0", "unknown key optimizer.gamma"),
        ("+model.depth=3", "depth"),
        ("steps=many", "steps: Value 'many'"),
        ("steps=0", "steps=0: must be above 0"),
        ("steps=1,2", "steps"),
        ("steps", "KEY=VALUE"),
        ("seed=-1", "seed=-1"),
        (f"seed={10**23}", "must be below 2**64"),
        (f"batch_size={10**12}", "must be at most 10,000,000"),
        (f"model.vocab_size={10**10}", "must be at most 10,000,000"),
        (f"model.seq_len={10**10}", "must be at most 10,000,000"),
        (f"model.layers={10**9}", "must be at most 10,000"),
        (f"schedule.warmup_steps={10**400}", "must be at most 1,000,000,000,000"),
        ("nproc=100000", "must be at most 1,024"),
        ("timeout_seconds=1e300", "must be at most 1,000,000"),
        ("timeout_seconds=0.0001", "must be at least 1"),
        ("optimizer.clip_threshold=1e200", "must be at most 1e+30"),
        ("schedule.decay_fraction=2", "must be at most 1"),
        ("run_dir=~no_such_user/x", "known user's home"),
        ("init_from=a branch_from=b", "not both"),
        ("model=custom", "model._target_ needs a value"),
        ("model._target_=a.B", "needs model=custom"),
        ("model=custom model._target_=a.B model.depth=2", "write +model.depth="),
        ("strategy=ddp strategy.cpu_offload=true", "Use strategy=fsdp2"),
        ("--config-dir=no_such_folder", "needs a folder"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("optimizer.betas=[0.9,1.5]", "1.5"),
        ("optimizer.betas=[0.9", "optimizer.betas"),
        ("optimizer.betas=0.9", "optimizer.betas"),
        ("optimizer.betas=[a,b]", "betas"),
        ("optimizer.mars_type=sgd", "'sgd'"),
        ("optimizer.embedding_mars_type=sgd", "'sgd'"),
        ("optimizer.state_dtype=float16", "float32, bfloat16, int8"),
        ("optimizer=sgd", "choose optimizer from adamw, mars"),
        ("optimizer=muon optimizer.ns_coefficients=[1,2]", "three numbers"),
        ("model=tiny_llama model.pretrained=true", "needs a model.name"),
        ("model.heads=5", "multiple of model.heads=5"),
        ("data.encoding=klingon", "not a text encoding"),
        ("data.token_dtype=float16", "data.token_dtype=float16: must be one of uint8"),
        ("data.text_field=", "data.text_field is empty"),
        ("recipe=gpt2_small", "data.path needs a value"),
        ("optimizer=mars_paper strategy=sharded_backward", "Use strategy=sharded_reduce"),
        ("optimizer.exact=true strategy=zero", "cannot do optimizer.exact"),
        ("optimizer=adamw strategy=sharded", "shards MARS only"),
        ("optimizer=muon strategy=fsdp2", "whole matrices"),
        ("strategy=zero strategy.overlap_gather=true", "cannot do strategy.overlap_gather"),
        ("strategy=ddp strategy.reduce_dtype=bfloat16", "cannot do strategy.reduce_dtype"),
    ],
)
def test_a_mistake_is_one_line_before_any_rank_starts(capsys, monkeypatch, overrides, message):
    monkeypatch.setattr(launch, "_torchrun", lambda *_: pytest.fail("ranks were started"))
    status, out, err = run_cli(capsys, "train", *overrides.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("overrides", "strategy"),
    [
        ([], "sharded_backward"),
        (["optimizer=mars_paper"], "sharded_reduce"),
        (["optimizer.exact=true"], "sharded_reduce"),
        (["strategy.shard_grads=false"], "sharded_backward"),
        (["optimizer=muon"], "ddp"),
        (["strategy.param_dtype=bfloat16"], "fsdp2"),
    ],
)
def test_auto_picks_a_strategy_that_can_do_the_job(overrides, strategy):
    assert load_config(overrides).strategy.name == strategy


def test_the_recipe_has_the_papers_optimizer_settings():
    cfg = load_config(["recipe=gpt2_small", "data.path=train.bin"])
    o = cfg.optimizer
    assert (o.lr, o.betas, o.gamma, o.weight_decay) == (6e-3, [0.95, 0.99], 0.025, 0.01)
    assert (o.lr * o.lr_1d_factor, o.betas_1d, o.weight_decay_1d) == (3e-3, [0.9, 0.95], 0.1)
    assert (o.max_grad_norm, o.correct_first_step, cfg.schedule.warmup_steps) == (1.0, True, 2000)
    assert (cfg.batch_size, cfg.model.seq_len, cfg.model.width) == (480, 1024, 768)


def treatments(*overrides, model=None):
    """The options that each parameter gets, by its name. The default is the GPT."""
    cfg = load_config(list(overrides))
    model = model or GPT(cfg.model)
    names = {p: name for name, p in model.named_parameters()}
    plans = plan_optimizers(cfg.optimizer, model, choose_groups(cfg.optimizer, model))
    built = [plan.cls(plan.groups, **plan.options) for plan in plans]
    return {names[p]: group for opt in built for group in opt.param_groups for p in group["params"]}


def test_mars_m_gives_embeddings_and_head_to_adamw():
    groups = treatments("optimizer=mars_muon")
    others = {name: g["mars_type"] for name, g in groups.items() if g["mars_type"] != "muon"}
    assert others == {"tokens.weight": "adamw", "positions.weight": "adamw"}


@pytest.mark.parametrize(
    ("override", "key", "value", "expected"),
    [
        ("optimizer=mars_muon", "mars_type", "adamw", "pos table.weight head.weight"),
        ("optimizer.embedding_gamma=0.5", "gamma", 0.5, "pos table.weight head.weight"),
        ("optimizer.decay_embeddings=false", "weight_decay", 0, "pos table.weight"),
        ("optimizer=muon", "nesterov", True, "mix.weight"),
    ],
)
def test_embeddings_and_heads_are_those_of_param_groups(override, key, value, expected):
    groups = treatments(override, model=own_models.Unusual(8, 4))
    assert {name for name in groups if groups[name].get(key) == value} == set(expected.split())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
def test_a_scripted_model_is_refused_only_where_its_layers_must_be_told_apart():
    model = torch.jit.script(own_models.Unusual(8, 4))
    assert treatments(model=model).keys() == dict(model.named_parameters()).keys()
    with pytest.raises(TrainError, match=r"TorchScript hides .* optimizer=mars"):
        treatments("optimizer=mars_muon", model=model)


def test_normuon_splits_qkv_and_spares_the_embeddings():
    groups = treatments("optimizer=mars_normuon")
    qkv, tokens = groups["blocks.0.qkv.weight"], groups["tokens.weight"]
    assert qkv["mars_type"] == "normuon" and qkv["split_sizes"] and qkv["weight_decay"]
    assert (tokens["mars_type"], tokens["weight_decay"]) == ("adamw", 0)

    changes = ["split_fused=false", "decay_embeddings=true", "embedding_gamma=0", "ns_steps=3"]
    groups = treatments("optimizer=mars_normuon", *(f"optimizer.{word}" for word in changes))
    qkv, tokens = groups["blocks.0.qkv.weight"], groups["tokens.weight"]
    assert not qkv.get("split_sizes") and qkv["gamma"] and qkv["ns_steps"] == 3
    assert (tokens["gamma"], tokens["weight_decay"]) == (0, qkv["weight_decay"])


@pytest.mark.parametrize("optimizer", ["mars", "mars_muon", "adamw", "muon"])
def test_any_optimizer_can_spare_the_embeddings(optimizer):
    groups = treatments(f"optimizer={optimizer}", "optimizer.decay_embeddings=false")
    decays = [groups[f"{name}.weight"]["weight_decay"] for name in ("tokens", "blocks.0.qkv")]
    assert decays == [0, 0.01]


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("cosine", [0.5, 1, 0.775, 0.1]),
        ("linear", [0.5, 1, 0.7, 0.1]),
        ("constant", [0.5, 1, 1, 1]),
    ],
)
def test_warm_up_and_decay(decay, rates):
    cfg = load_config(
        ["optimizer.lr=1", "steps=8", "schedule.warmup_steps=2", f"schedule.decay={decay}"]
    )
    assert [learning_rate(cfg, step) for step in (1, 2, 4, 8)] == pytest.approx(rates)


@pytest.mark.parametrize("path", ["mes données/l'été (1), [a].txt", "*.bin", "123", "a=b\\c"])
def test_paths_need_no_hydra_quoting(path):
    assert load_config([f"data.path={path}"]).data.path == path


def test_a_config_dir_adds_choices(tmp_path, capsys):
    folder = tmp_path / "my conf, (1)"
    (folder / "optimizer").mkdir(parents=True)
    (folder / "optimizer/mine.yaml").write_text("defaults: [mars_lion, _self_]\nlr: 0.125\n")
    for flag in ([f"--config-dir={folder}"], ["-cd", str(folder)]):
        optimizer = load_config(["optimizer=mine", *flag, "optimizer.gamma=0"]).optimizer
        assert (optimizer.lr, optimizer.mars_type, optimizer.gamma) == (0.125, "lion", 0)
    assert "|mine|" in run_cli(capsys, "train", "--help", *flag)[1]
    (folder / "optimizer/mars.yaml").touch()
    (folder / "optimizer/broken.yaml").write_text("lr: [")
    for choice, message in (("mars", "names two files"), ("broken", "cannot read the config")):
        status, _, err = run_cli(capsys, "train", *flag, f"optimizer={choice}")
        assert (status, err.count("\n")) == (2, 1) and message in err


def test_help(capsys):
    status, out, _ = run_cli(capsys, "--help")
    assert status == 0 and all(name in out for name in cli.BENCHMARKS)
    status, out, _ = run_cli(capsys, "train", "--help", "optimizer=muon")
    assert status == 0 and "strategy=auto|ddp|fsdp2" in out and "nesterov: true" in out
    assert "-m, --multirun" in out and "--config-dir" in out
    status, _, err = run_cli(capsys, "bench", "nothing")
    assert status == 2 and "unknown command: bench nothing" in err


@pytest.mark.slow
def test_documented_commands_compose():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(
        r"^(?:dist-mars train|.*-m dist_mars\.train|.*launch/\w+\.sh)( .*)?$", text, re.M
    )
    assert len(commands) > 10
    for command in commands:
        words = [word for word in shlex.split(command, comments=True) if word != "--help"]
        if "-m" in words:
            *_, words = sweep.expand([word for word in words if word != "-m"]).values()
        assert load_config(words).steps > 0


def test_every_key_and_choice_is_documented():
    text = "\n".join(page.read_text() for page in PAGES)
    for overrides in ([], ["model=hf", "optimizer=muon"], ["model=custom", "model._target_=a.B"]):
        for key in flatten(load_config(overrides)):
            assert f"`{key}`" in text or f"`{key.partition('.')[2]}`" in text, key
    for path in CONFIG_DIR.glob("*/*.yaml"):
        assert re.search(rf"[`=]{path.stem}\b", text), path


def test_launch_scripts_pass_shellcheck():
    scripts = sorted((ROOT / "launch").glob("*.sh"))
    assert len(scripts) == 3
    result = subprocess.run([Path(sys.executable).with_name("shellcheck"), *scripts], timeout=60)
    assert result.returncode == 0
