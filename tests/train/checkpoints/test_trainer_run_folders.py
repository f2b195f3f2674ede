"""Run folders get passed around and damaged, and disks fill up. Nothing is run, leaked or lost."""

import errno
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.metadata import TensorProperties
from trainer_runs import LLAMA, column, saved, tiny, train_here, with_model

from dist_mars.bench.soak import first_difference, read_checkpoint
from dist_mars.train import loop
from dist_mars.train.checkpoints.export import export
from dist_mars.train.checkpoints.manifest import Manifest, checksum
from dist_mars.train.checkpoints.reader import Reader
from dist_mars.train.errors import Diverged, TrainError, exit_status
from dist_mars.train.metrics import read_metrics

pytestmark = pytest.mark.usefixtures("one_rank")


class Runs:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


@pytest.fixture
def checkpoint(tmp_path, one_rank):
    train_here(tiny(tmp_path, "run", "steps=1"))
    return tmp_path / "run/checkpoints/step-00000001"


def forge(checkpoint, **fields):
    """Changes the manifest, and makes every checksum fit."""
    manifest = Manifest.read(checkpoint)
    manifest.checksums = {name: checksum(checkpoint / name) for name in manifest.checksums}
    vars(manifest).update(fields)
    manifest.write(checkpoint)


def assert_refused(tmp_path, message):
    for use in (
        lambda: export(str(tmp_path / "run"), tmp_path / "out"),
        lambda: train_here(tiny(tmp_path, "new", f"init_from={tmp_path}/run")),
        lambda: train_here(tiny(tmp_path, "run")),
    ):
        with pytest.raises(TrainError, match=message):
            use()
    assert not (tmp_path / "out").exists() and not (tmp_path / "marker").exists()


@pytest.mark.parametrize("fault", ["would run", "points to", "upgrade torch"])
def test_metadata_is_read_through_an_allow_list(tmp_path, checkpoint, monkeypatch, fault):
    metadata = pickle.loads((checkpoint / ".metadata").read_bytes())
    with monkeypatch.context() as patch:
        if fault == "would run":
            metadata.note = Runs(tmp_path / "marker")
        elif fault == "points to":
            next(iter(metadata.storage_data.values())).relative_path = "../../../text.txt"
        else:
            state = TensorProperties.__getstate__
            patch.setattr(TensorProperties, "__getstate__", lambda p: (*state(p), 0, 0, 0))
        (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))
    forge(checkpoint)
    assert_refused(tmp_path, rf"\.metadata.*{fault}")


class Attribute:
    """Is pickled as Python 3.11.2 pickles an enum's member."""

    def __init__(self, *args):
        self.args = args

    def __reduce__(self):
        return getattr, self.args


def test_getattr_reaches_only_an_enums_members(checkpoint):
    metadata, cls = Reader(checkpoint).metadata, dcp.metadata._MEM_FORMAT_ENCODING

    def read(*args):
        metadata.note = Attribute(*args)
        (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))
        return Reader(checkpoint).metadata.note

    assert read(cls, "TORCH_CHANNELS_LAST") is cls.TORCH_CHANNELS_LAST
    for args in (cls, "__init__"), (TensorProperties, "__init__"):
        with pytest.raises(TrainError, match=r"would run 'builtins\.getattr'"):
            read(*args)


def test_a_pickle_in_place_of_a_tensor_is_not_run(tmp_path):
    dcp.save({"plain": [1, "a"], "weight": Runs(tmp_path / "marker")}, checkpoint_id=tmp_path)
    Reader(tmp_path).load(state := {"plain": None})
    assert state == {"plain": [1, "a"]}
    with pytest.raises(TrainError, match="weight is more than plain data"):
        Reader(tmp_path).load({"weight": torch.zeros(1)})
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "fields",
    [
        dict(model_files={"../marker": ""}),
        dict(checksums={}),
        dict(checksums={".metadata": 0, "/dev/zero": 0}),
        dict(config={}),
        dict(config=[]),
        dict(groups=[1]),
        dict(tokenizer=1),
    ],
    ids=str,
)
def test_a_manifest_that_no_run_writes(tmp_path, checkpoint, fields, capsys):
    forge(checkpoint, **fields)
    assert_refused(tmp_path, "whole")
    assert "manifest.json" in capsys.readouterr().err


def test_links_and_pipes_are_not_followed(tmp_path, checkpoint):
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "run/config.yaml.partial").symlink_to(tmp_path / "mine")
    train_here(tiny(tmp_path, "run", "steps=2", "checkpoint.keep=1"))
    assert (tmp_path / "mine").read_text() == "mine"
    (shard,) = tmp_path.glob("run/checkpoints/*/*.distcp")
    shard.unlink()
    os.mkfifo(shard)
    assert_refused(tmp_path, "whole")


def test_damaged_rows_of_metrics_are_left_out(tmp_path):
    rows = '{"step": "1"}', "[1]", '{"step": 1, "loss": "x"}', "[" * 9999, "\0" * 10**6, '{"a": 1}'
    (tmp_path / "metrics.jsonl").write_text("\n".join([*rows, '{"step": 2, "loss": null}']))
    assert read_metrics(tmp_path) == [{"step": 2, "loss": None}]


def test_a_rerun_keeps_what_a_run_without_a_checkpoint_left(tmp_path):
    with pytest.raises(Diverged):
        train_here(tiny(tmp_path, "run", "optimizer.lr=1e30"))
    before = {
        name: (tmp_path / "run" / name).read_text() for name in ("metrics.jsonl", "config.yaml")
    }
    shutil.rmtree(tmp_path / "run/checkpoints", ignore_errors=True)
    train_here(tiny(tmp_path, "run"))
    (earlier,) = tmp_path.glob("run/earlier-*")
    assert {name: (earlier / name).read_text() for name in before} == before


def test_only_its_owner_can_read_the_cache(tmp_path, checkpoint):
    for path in tmp_path / "cache", *tmp_path.glob("cache/*.tokens"):
        assert not path.stat().st_mode & 0o077


class Crash(BaseException):
    pass


class Faults:
    """Fails the nth change under a folder and, as a crash or a full disk would, all that follow."""

    armed = None

    def __init__(self, folder, nth, crash):
        self.folder, self.left, self.crash = str(folder), nth, crash

    def __enter__(self):
        Faults.armed = self
        return self

    def __exit__(self, *_):
        Faults.armed = None

    @staticmethod
    def hear(event, args):
        if (self := Faults.armed) is None:
            return
        adds = event in ("os.mkdir", "os.rename") or (event == "open" and args[2] & os.O_CREAT)
        frees = event in ("os.remove", "os.rmdir", "shutil.rmtree")
        if (adds or (frees and self.crash)) and str(args[0]).startswith(self.folder):
            self.left -= 1
            if self.left < 0:
                raise self.crash() if self.crash else OSError(errno.ENOSPC, "No space left")


def listen_for_faults():
    """Call it in a rank's process: an audit hook stays, and would slow all later tests."""
    sys.addaudithook(Faults.hear)
    loop.plot_loss = lambda run_dir: None  # slower than these runs


@pytest.mark.ranks(1)
@pytest.mark.parametrize("crash", [Crash, None], ids=["crash", "full disk"])
@pytest.mark.parametrize("exists", [False, True], ids=["new", "empty"])
@pytest.mark.parametrize("model", ["", LLAMA], ids=["gpt", "llama"])
def test_an_export_that_is_cut_short_anywhere(tmp_path, crash, exists, model):
    listen_for_faults()
    train_here(with_model(tmp_path, "run", model or "model.width=16", "steps=1"))
    export(run := str(tmp_path / "run"), tmp_path / "whole")
    whole = {path.name: path.read_bytes() for path in (tmp_path / "whole").iterdir()}
    for nth in range(200):
        out = tmp_path / f"try-{nth}" / "out"
        (out if exists else out.parent).mkdir(parents=True)
        with Faults(out.parent, nth, crash) as fault:
            try:
                export(run, out)
            except (Crash, OSError) as error:
                assert isinstance(error, Crash) or exit_status(error) == 1
        if not (out / "model.safetensors").exists():
            assert exists or not out.exists()
            export(run, out)
            assert [path.name for path in out.parent.iterdir()] == ["out"]
        assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == whole
        if fault.left >= 0:
            break
    assert 4 < nth < 199


@pytest.mark.ranks(1)
@pytest.mark.parametrize("crash", [Crash, None], ids=["crash", "full disk"])
def test_a_save_that_is_cut_short_anywhere(tmp_path, crash):
    listen_for_faults()

    def train(name, steps):
        options = f"steps={steps} schedule.decay=constant checkpoint.keep=1 eval.every=1"
        train_here(tiny(tmp_path, name, *options.split()))

    train("first", 1)
    train("whole", 2)
    for nth in range(200):
        run = shutil.copytree(tmp_path / "first", tmp_path / f"try-{nth}")
        with Faults(run / "checkpoints", nth, crash) as fault:
            try:
                train(run.name, 2)
            except BaseException as error:  # torch wraps the crash
                assert crash or (isinstance(error, OSError) and exit_status(error) == 1)
        assert any(not name.endswith(".partial") for name in saved(run))
        train(run.name, 2)
        assert first_difference(tmp_path / "whole", run) is None and column(run, "step") == [1, 2]
        if fault.left >= 0:
            break
    assert 4 < nth < 199


def test_an_export_leaves_the_users_files_alone(tmp_path, checkpoint):
    Path(out := tmp_path / "out").mkdir()
    (out / "config.yaml").write_text(json.dumps("mine"))
    with pytest.raises(TrainError, match="not empty"):
        export(str(checkpoint), out)
    (out / "config.yaml").unlink()
    export(str(checkpoint), out)
    expected = read_checkpoint(tmp_path / "run")["model"]
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, rtol=0, atol=0)
