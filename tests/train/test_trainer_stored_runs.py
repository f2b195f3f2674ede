"""Checkpoints outlive their code. Never write the archives again with a later release."""

import json
import shutil
from pathlib import Path

import own_models
import pytest
import ranks
import torch
from safetensors.torch import load_file
from trainer_runs import column, tiny, train_all, train_here, with_model

from dist_mars import groups
from dist_mars.algorithm import preconditioners
from dist_mars.bench.soak import first_difference, read_checkpoint
from dist_mars.train.errors import TrainError

GPT = "model.width=4 model.heads=2 model.layers=1"
OWN = "model=custom model._target_=own_models.Unusual"
# The archives have step 3 of each on two ranks, and the losses and weights that followed.
RUNS = {
    "mars_muon": f"{GPT} optimizer=mars_muon",
    "mars_normuon": f"{GPT} optimizer=mars_normuon",
    "own_mars_muon": (
        f"{OWN} optimizer=mars_muon optimizer.decay_embeddings=false optimizer.weight_decay=1"
    ),
    "own_mars_normuon": f"{OWN} optimizer=mars_normuon",
    "own_muon": f"{OWN} optimizer=muon",
    "recipe": f"{GPT} optimizer=mars_normuon",  # release 83dd8d1's; the others are b243890's
}


def released_newton_schulz(matrices, steps, coefficients, floor):
    """Rounds every product to bf16, as the releases did. On matrices this small, that shows."""

    def rounded(x):
        return x.bfloat16().float()

    (a, b, c), tall = coefficients, matrices.size(1) > matrices.size(2)
    x = rounded(matrices.mT if tall else matrices)
    x = rounded(x / rounded(x.double().norm(dim=(1, 2), keepdim=True)).clamp(min=1e-30))
    for _ in range(steps):
        gram = rounded(x @ x.mT)
        x = rounded(x.baddbmm(rounded(gram.baddbmm(gram, gram, beta=b, alpha=c)), x, beta=a))
    return (x.mT if tall else x).bfloat16()


def train_as_released(runs):
    preconditioners.orthogonalize = released_newton_schulz
    train_all(runs)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resumed")
    for archive in Path(__file__).parent.glob("checkpoints_*.zip"):
        shutil.unpack_archive(archive, folder)
    ranks.run(2, train_as_released, [with_model(folder, name, run) for name, run in RUNS.items()])
    return folder


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_goes_on_as_its_release_would(resumed, name):
    run = resumed / name
    assert column(run, "step") == [4, 5, 6]
    losses = json.loads((run / "losses_4_to_6.json").read_text())
    assert column(run) == pytest.approx(losses, rel=2e-5)
    # Newton-Schulz runs in bf16, where another CPU may round otherwise. A step moves by 1e-2.
    weights = load_file(run / "step_6.safetensors")
    torch.testing.assert_close(read_checkpoint(run)["model"], weights, rtol=0, atol=2e-4)


@pytest.mark.parametrize("optimizer", ["mars_muon", "mars_normuon", "muon"])
def test_a_run_keeps_its_groups_whatever_param_groups_says_later(
    tmp_path, monkeypatch, one_rank, optimizer
):
    def run(name, *overrides):
        train_here(
            tiny(tmp_path, name, f"optimizer={optimizer}", "schedule.decay=constant", *overrides)
        )

    found = groups.hidden_matrices
    run("whole")
    run("cut", "steps=3")
    monkeypatch.setattr(
        groups, "hidden_matrices", lambda *args: {p for p in found(*args) if len(p) == 16}
    )
    run("branch", f"branch_from={tmp_path}/cut")
    run("cut")
    run("new")
    differences = [
        first_difference(tmp_path / "whole", tmp_path / name) for name in ("branch", "cut", "new")
    ]
    assert differences[:2] == [None, None] and differences[2]


def test_a_resume_that_trains_other_tensors_is_refused(tmp_path, monkeypatch, one_rank):
    train_here(with_model(tmp_path, "run", OWN, "steps=1"))
    model = own_models.Unusual(256, 16)
    model.pos.requires_grad_(False)
    monkeypatch.setattr(own_models, "Unusual", lambda: model)
    with pytest.raises(TrainError, match=r"pos is frozen .* use init_from"):
        train_here(with_model(tmp_path, "run", OWN))


def test_a_checkpoint_of_format_version_1_resumes(tmp_path, one_rank):
    # The fixture is step 3 of this run on two ranks.
    fixture = Path(__file__).with_name("checkpoint_format_1.zip")
    shutil.unpack_archive(fixture, tmp_path / "run/checkpoints")
    with pytest.raises(TrainError, match="cautious_decay=True contradicts"):  # a later key
        train_here(tiny(tmp_path, "run", "model.width=4", "optimizer.cautious_decay=true"))
    train_here(tiny(tmp_path, "run", "model.width=4"))
    assert column(tmp_path / "run", "step") == [4, 5, 6]
    assert column(tmp_path / "run") == pytest.approx([5.526327, 5.500836, 5.490583], rel=2e-6)
