"""Runs that keep replicas, of the optimizer's state or of a model under FSDP2."""

import pytest
import ranks
import torch
from trainer_runs import before_step, column, tiny, train_all, train_here, with_model

from dist_mars.bench.soak import first_difference, read_checkpoint
from dist_mars.train.checkpoints.manifest import Manifest
from dist_mars.train.errors import Diverged, TrainError

HSDP = "strategy=fsdp2 strategy.replicas=2 micro_batch_size=2"
# The key, and what it needs beside it.
KEYS = {
    "shard_size": ("strategy.shard_size=1", "optimizer=mars_normuon"),
    "compress": ("strategy.compress=true", HSDP),
}
REMEMBERING = "model=custom model._target_=own_models.Remembering schedule.decay=constant"


def run(folder, key, name, steps, *more):
    common = "model.width=64", "schedule.decay=constant", "checkpoint.every=2", "eval.every=2"
    return tiny(folder, f"{key}-{name}", *common, *KEYS[key][1].split(), f"steps={steps}", *more)


def train_stop_and_resume(folder):
    for key, (flag, _) in KEYS.items():
        train_all([run(folder, key, "plain", 4), run(folder, key, "whole", 4, flag)])
        train_all([run(folder, key, "cut", 2, flag), run(folder, key, "cut", 4)])
        train_all([run(folder, key, "old", 2)])
        if torch.distributed.get_rank() == 0:
            manifest = Manifest.read(path := folder / f"{key}-old/checkpoints/step-00000002")
            del manifest.config[f"strategy.{key}"]
            manifest.write(path)
        torch.distributed.barrier()
        train_all([run(folder, key, "old", 4)])
    legs = ("whole", 4), ("cut", 2), ("cut", 4)
    train_all([with_model(folder, name, REMEMBERING, f"steps={steps}") for name, steps in legs])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    tiny(folder, "")  # writes the text before the ranks race to
    ranks.run(2, train_stop_and_resume, folder)
    return folder


@pytest.mark.parametrize("key", KEYS)
def test_a_run_is_close_to_one_without_the_key_and_resumes_bit_equal(runs, key):
    assert column(runs / f"{key}-whole") == pytest.approx(column(runs / f"{key}-plain"), rel=1e-3)
    assert first_difference(runs / f"{key}-whole", runs / f"{key}-cut") is None
    assert first_difference(runs / f"{key}-plain", runs / f"{key}-old") is None


def test_compression_between_replicas_is_applied(runs):
    assert first_difference(runs / "compress-plain", runs / "compress-whole") is not None


def test_each_rank_resumes_its_own_extra_state(runs):
    assert column(runs / "cut") == column(runs / "whole")
    assert read_checkpoint(runs / "cut")["extra_state"].keys() == {"0", "1"}


def test_shard_size_reaches_the_hook_or_is_refused(tmp_path, one_rank, monkeypatch):
    with pytest.raises(TrainError, match=r"^strategy\.shard_size=2 must divide the 1 ranks$"):
        train_here(tiny(tmp_path, "run", "strategy.shard_size=2"))
    assert not (tmp_path / "run").exists()

    def refuse(*_, shard_size, **__):
        raise ValueError(f"shard_size={shard_size} does not suit the nodes")

    monkeypatch.setattr("dist_mars.ShardedMars.register_ddp", refuse)
    with pytest.raises(TrainError, match=r"^strategy=sharded_backward: shard_size=1 does not"):
        train_here(tiny(tmp_path, "run", "strategy.shard_size=1"))


def test_the_trainers_limit_on_skips_replaces_the_optimizers(tmp_path, one_rank, monkeypatch):
    def poison(number, batch):
        batch[0].share = float("inf")

    before_step(monkeypatch, poison)
    rare = "steps=110 log.every=500 eval.every=0 checkpoint.every=0 max_skipped_in_a_row=105"
    with pytest.raises(Diverged, match="105 steps in a row"):
        train_here(tiny(tmp_path, "run", *rare.split()))
