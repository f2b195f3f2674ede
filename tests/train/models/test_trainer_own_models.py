"""A model of the user's own keeps its extra state, and has to be causal."""

import io

import own_models
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from trainer_runs import built, column, train_here, with_model

from dist_mars.train.checkpoints.export import export
from dist_mars.train.checkpoints.extra_state import read_extra_state
from dist_mars.train.checkpoints.reader import Reader
from dist_mars.train.errors import TrainError

pytestmark = pytest.mark.usefixtures("one_rank")


def own(folder, name, model, *overrides):
    model = f"model=custom model._target_=own_models.{model} schedule.decay=constant"
    return with_model(folder, name, model, *overrides)


def test_extra_state_is_resumed_inherited_and_exported(tmp_path):
    for name, steps in ("whole", 4), ("cut", 2), ("cut", 4):
        train_here(own(tmp_path, name, "Remembering", f"steps={steps}"))
    assert column(tmp_path / "cut") == column(tmp_path / "whole")
    train_here(own(tmp_path, "new", "Remembering", f"init_from={tmp_path}/cut", "steps=1"))
    export(str(tmp_path / "new"), out := tmp_path / "out")
    model = own_models.Remembering()
    model.load_state_dict(load_file(out / "model.safetensors") | torch.load(out / "extra_state.pt"))
    assert list(model.extra["passes"]) == [0, 1, 2, 3, 4] and len(model.extra["firsts"]) == 5


def test_a_class_in_extra_state_has_to_be_allowed(tmp_path):
    run = own(tmp_path, "run", "Remembering +model.note=true")
    train_here([*run, "steps=1"])
    with pytest.raises(TrainError, match=r"trust own_models\.Note, .*add_safe_globals"):
        train_here([*run, "steps=2"])
    with torch.serialization.safe_globals([own_models.Note]):
        assert train_here([*run, "steps=2"]).step == 2


def test_extra_state_that_dcp_flattened_still_loads(tmp_path):
    extra = {"a._extra_state": {"n": 2, "seen": [torch.ones(2), {"x": 1.5}]}, "_extra_state": 7}
    dcp.save({"model": {"weight": torch.ones(1), **extra}}, checkpoint_id=tmp_path)
    reader = Reader(tmp_path)
    torch.testing.assert_close(torch.load(io.BytesIO(read_extra_state(reader))), extra)
    assert list(reader.weights()) == ["weight"]


@pytest.mark.parametrize("more", ["", "+model.zero_head=true", "strategy=fsdp2 autocast=true"])
def test_a_model_that_sees_its_targets_is_refused(tmp_path, more):
    with pytest.raises(TrainError, match=r"own_models\.Unmasked is not causal"):
        train_here(own(tmp_path, "run", f"Unmasked {more}"))
    assert not (tmp_path / "run").exists()


def test_the_probe_accepts_noise_and_changes_no_weight(tmp_path):
    assert not built(own(tmp_path, "run", "Noisy")).bias.any()
