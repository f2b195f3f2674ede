"""What the user types or saves stays as it is, and a run that goes on keeps the rest."""

import shutil
from dataclasses import field, make_dataclass

import pytest
import yaml
from trainer_runs import BIGRAM, LLAMA, built, saved, tiny, train_here, with_model

from dist_mars.train.checkpoints.run_folder import run_config
from dist_mars.train.errors import TrainError
from dist_mars.train.settings import config, schema
from dist_mars.train.settings.config import CONFIG_DIR, flatten, load_config
from dist_mars.train.settings.stored import CHOICE_KEYS


def resumed(first, again, without=()):
    stored = {k: v for k, v in flatten(load_config(first.split())).items() if k not in without}
    return load_config([*again.split(), "run_dir=run"], lambda folder: stored)


def test_a_resume_needs_only_the_folder_and_keeps_what_it_was_told_to_keep(tmp_path, one_rank):
    first = tiny(tmp_path, "run", "steps=3", "checkpoint.every=1", "checkpoint.keep=9")
    train_here(first)
    here = [f"run_dir={tmp_path}/run", "device=cpu", f"data.cache_dir={tmp_path}/cache"]
    assert flatten(run_config(here)) == flatten(run_config(first))
    assert train_here([*here, "steps=4"]).step == 4
    assert train_here(here).step == 4
    assert len(saved(tmp_path / "run")) == 4
    train_here([*here, "steps=5", "checkpoint.keep=1"])
    assert saved(tmp_path / "run") == ["step-00000005"]
    with pytest.raises(TrainError, match="contradicts"):
        train_here([*here, "optimizer=mars_paper"])


@pytest.mark.parametrize(
    "command", ["optimizer=mars_normuon", "", "optimizer=mars_normuon run_dir=new branch_from=old"]
)
def test_a_later_release_changes_neither_a_stored_key_nor_a_new_one(tmp_path, monkeypatch, command):
    stored = flatten(load_config(["optimizer=mars_normuon"]))
    later = shutil.copytree(CONFIG_DIR, tmp_path / "configs")
    path = later / "optimizer/mars_normuon.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"gamma": 0.9, "new": 2}))
    new = [("new", int, field(default=1, kw_only=True))]
    mars = make_dataclass("Later", new, bases=(schema.MarsConfig,))
    monkeypatch.setitem(schema.KINDS["optimizer"], "mars", mars)
    monkeypatch.setattr(config, "CONFIG_DIR", later)
    monkeypatch.setattr(config, "check_config", lambda cfg: None)
    assert load_config(["optimizer=mars_normuon"]).optimizer.new == 2
    optimizer = load_config(["run_dir=old", *command.split()], {"old": stored}.get).optimizer
    assert (optimizer.gamma, optimizer.new) == (stored["optimizer.gamma"], 1)


@pytest.mark.parametrize(
    ("first", "again", "expected"),
    [
        ("strategy=fsdp2 strategy.replicas=2", "", {"strategy.replicas": 2}),
        ("strategy=fsdp2 strategy.replicas=2", "strategy=ddp", {"strategy.replicas": 1}),
        ("strategy=zero", "strategy=auto", {"strategy.name": "sharded_backward"}),
        ("", "strategy.cpu_offload=true", {"strategy.name": "fsdp2"}),
        ("recipe=gpt2_small data.path=a steps=7", "recipe=gpt2_small", {"steps": 7}),
        ("", "recipe=gpt2_small", {"model.width": 768}),
        ("data.path=a", "data=stdlib", {"data.path": None}),
        ("data.path=a", "data=files", {"data.path": "a"}),
        ("init_from=a", "", {"init_from": "a"}),
        (LLAMA, "", {"model.config.hidden_size": 16}),
        ("model=hf model.name=a", "model=hf", {"model.tokenizer": "a"}),
        ("optimizer=adamw data.path=${oc.env:HOME}", "", {"data.path": "${oc.env:HOME}"}),
        (BIGRAM, BIGRAM.rpartition(" ")[0], {"model.widths": [8, 6]}),
    ],
)
def test_what_is_typed_and_what_is_stored(first, again, expected):
    assert flatten(resumed(first, again)).items() >= expected.items()


HELD = "data.path=a data.val_path=a/b data.encoding=cp1252"
ROPE = "model=hf model.pretrained=false +model.config.rope_theta=5"


@pytest.mark.parametrize(
    ("first", "again", "expected"),
    [
        (HELD, "branch_from=old data.path=./a/", {"data.val_path": "a/b"}),
        (HELD, "branch_from=old data.path=c", {"data.val_path": None, "data.encoding": None}),
        (HELD, "branch_from=old data=stdlib", {"data.path": None, "data.val_path": None}),
        ("init_from=a", "branch_from=old", {"init_from": None}),
        (f"{HELD} model.heads=16", "init_from=old", {"model.heads": 16, "data.path": None}),
        ("model.heads=16 seed=3", "init_from=old model.heads=8", {"model.heads": 8, "seed": 0}),
        (ROPE, "init_from=old model=hf", {"model.config.rope_theta": 5}),
        ("", "init_from=old model=gpt2_small", {"model.width": 768}),
    ],
)
def test_what_a_new_run_takes_from_its_source(first, again, expected):
    stored = {"old": flatten(load_config(first.split()))}
    assert flatten(load_config(again.split(), stored.get)).items() >= expected.items()


@pytest.mark.parametrize("first", [BIGRAM, f"{LLAMA} +model.config._attn_implementation=a/b"])
def test_init_from_names_no_code(first):
    with pytest.raises(TrainError, match="is never run"):
        load_config(["init_from=old"], lambda _: flatten(load_config(first.split())))


@pytest.mark.parametrize("form", ['"%s%s%s"', '["%s", "%s", "%s"]'])
def test_interpolations_that_multiply_are_refused(tmp_path, form):
    def load(levels):
        values = [f"a{n + 1}: {form.replace('%s', f'${{model.a{n}}}')}" for n in range(levels)]
        (tmp_path / "model/mine.yaml").write_text(
            "\n".join(["_target_: a.B", "seq_len: 8", "a0: x", *values])
        )
        return load_config(["-cd", str(tmp_path), "model=mine"])

    (tmp_path / "model").mkdir()
    assert str(load(2).model.arguments["a2"]).count("x") == 9
    with pytest.raises(TrainError, match=r"^[^\n]*over 1,000 interpolations[^\n]*$"):
        load(20)


def test_a_file_of_the_users_counts_as_typed(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("# @package _global_\nlog: {every: 7}\n")
    cfg = resumed("log.every=3 log.progress=false", f"-cd {tmp_path} recipe=mine")
    assert (cfg.log.every, cfg.log.progress) == (7, False)


@pytest.mark.parametrize("group", CHOICE_KEYS)
def test_the_built_in_choices_can_be_told_apart(group):
    paths = [path for path in (CONFIG_DIR / group).glob("*.yaml") if path.stem != "auto"]
    words = [[f"{group}={p.stem}", *["model._target_=a.B"] * (p.stem == "custom")] for p in paths]
    configs = [flatten(load_config(overrides)) for overrides in words]
    assert len({tuple(map(flat.get, CHOICE_KEYS[group])) for flat in configs}) == len(paths)


@pytest.mark.parametrize("more", ["", "+model.a={_target_:os.getcwd}", "+model.a=[{_target_:x}]"])
def test_code_that_only_a_checkpoint_names_is_refused(more):
    with pytest.raises(TrainError, match=r"_target_.* is never run"):
        resumed(f"{BIGRAM} {more}", BIGRAM if more else "")


@pytest.mark.parametrize("text", ["a${seed}", r"b\${c", r"\\${", "текст 日本語 (é)", "it's"])
def test_a_typed_value_stays_text(tmp_path, monkeypatch, text):
    keys = ("run_dir", "data.text_field", "model.name", "+model.config.note")
    cfg = load_config(["model=hf", *(f"{key}={text}" for key in keys)])
    for flat in flatten(cfg), flatten(load_config(["run_dir=a"], lambda _: flatten(cfg))):
        assert {flat[key.lstrip("+")] for key in (*keys[1:], "model.tokenizer")} == {text}
    assert yaml.safe_load(config.to_yaml(cfg))["run_dir"] == text
    seen = []
    monkeypatch.setattr("own_models.Noted", lambda note: seen.append(note), raising=False)
    with pytest.raises(TrainError, match="must give an nn"):
        built(
            with_model(
                tmp_path, "", "model=custom model._target_=own_models.Noted", f"+model.note={text}"
            )
        )
    assert seen == [text]


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_recipe_as_windows_saves_it(tmp_path, codec):
    (tmp_path / "recipe").mkdir()
    text = "# @package _global_\r\nrun_dir: été\r\n"
    (tmp_path / "recipe/mine.yaml").write_bytes(text.encode(codec))
    assert load_config(["-cd", str(tmp_path), "recipe=mine"]).run_dir == "été"


NINEFOLD = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"a0: &a0 x\n{NINEFOLD}", "aliases"),
        ("a: &a [*a]", "aliases"),
        ("a: " + "[" * 600, "nested too deeply"),
        ("a: " + "${" * 11 + "b" + "}" * 11, "over 10 interpolations"),
        ("#" * 300_000, "bytes"),
        ("# café\n", "save it as UTF-8"),
        ("a: 1\na: 2", "duplicate key"),
        ("- a", "key: value"),
    ],
    ids=lambda value: value[:10],
)
def test_yaml_that_will_not_do_is_one_line(tmp_path, text, cause):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_bytes(text.encode("cp1252"))
    with pytest.raises(TrainError, match=rf"^[^\n]*mine\.yaml[^\n]*{cause}[^\n]*$"):
        load_config(["-cd", str(tmp_path), "model=mine"])


def test_a_recipe_needs_no_header_and_an_empty_group_is_named(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(
        "---\ndefaults:\n- override /optimizer: muon\nsteps: 7"
    )
    cfg = load_config(["-cd", str(tmp_path), "recipe=mine"])
    assert (cfg.steps, cfg.optimizer.kind) == (7, "muon")
    (tmp_path / "recipe/mine.yaml").write_text("optimizer:\n")
    with pytest.raises(TrainError, match="optimizer is a group of keys"):
        load_config(["-cd", str(tmp_path), "recipe=mine"])
