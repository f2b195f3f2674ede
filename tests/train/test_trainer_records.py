"""What a run writes and prints, when it reads its device, and what it leaves alone."""

import errno
import os
import signal
from types import SimpleNamespace

import pytest
import ranks
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from trainer_runs import LLAMA, before_step, built, column, saved, tiny, train_here, with_model

from dist_mars.bench.soak import read_checkpoint
from dist_mars.train import loop, step
from dist_mars.train.errors import Diverged, TrainError, exit_status, explain_errors
from dist_mars.train.metrics import draw, read_metrics

pytestmark = pytest.mark.usefixtures("one_rank")


def test_the_first_row_and_the_last_line(tmp_path, monkeypatch, capsys):
    overrides = tiny(tmp_path, "run", "steps=2", "log.progress=true")
    batches = []
    before_step(monkeypatch, lambda _, batch: batches.extend(batch))
    train_here(overrides)
    model, tokens = built(overrides), batches[0].tokens
    F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:]).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    first, last = read_metrics(tmp_path / "run")
    assert (first["grad_norm"], first["tokens"], last["tokens"]) == pytest.approx((norm, 80, 160))
    assert not {"mfu", "aux_loss"} & set(first)
    for _ in range(2):  # the second time there is nothing left to do
        line = capsys.readouterr().out.splitlines()[-1]
        assert f"loss {last['loss']:.4f}, val_loss {last['val_loss']:.4f}" in line
        assert line.endswith(str(tmp_path / "run"))
        train_here(overrides)


def test_the_plot_is_scaled_for_the_end_of_the_run():
    rows = [{"step": n, "loss": 2 + 9 / n, "lr": n / 99, "grad_norm": 1 / n} for n in range(1, 99)]
    rows[50]["loss"] = 30
    loss, rate, norm = draw(rows).axes
    assert 2 < loss.get_ylim()[0] < rows[-1]["loss"] < rows[15]["loss"] < loss.get_ylim()[1] < 3.5
    for axes, key in ((rate, "lr"), (norm, "grad_norm")):
        assert list(axes.lines[0].get_ydata()) == [row[key] for row in rows]
    assert draw([]) and draw([{"step": 1, "loss": None, "grad_norm": 0}])


class Reads(TorchFunctionMode):
    """Notes the steps in which the host asks for a floating-point or boolean tensor's value."""

    step, steps = 0, frozenset()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        asks = func.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__")
        if asks and args[0].dtype != torch.int64:  # the vote on stopping lives on the host
            self.steps |= {self.step}
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("optimizer", ["optimizer=mars strategy=ddp", "optimizer=adamw"])
def test_rows_that_are_read_late_are_the_same_rows(tmp_path, monkeypatch, optimizer):
    reads = Reads()

    def poison(number, batch):
        reads.step = number
        if number == 2 or number > 8:
            batch[0].share = float("inf")

    before_step(monkeypatch, poison)
    common = [*optimizer.split(), "steps=20", "max_skipped_in_a_row=2"]
    common += ["eval.every=0", "checkpoint.every=8"]
    with pytest.raises(Diverged, match="stopped at step 10,"):
        train_here(tiny(tmp_path, "each", *common))
    with reads, pytest.raises(Diverged, match="stopped at step 10,"):
        train_here(tiny(tmp_path, "few", *common, "log.every=4"))
    assert reads.steps - {0} == {1, 4, 8, 12}
    each, few = (
        {row["step"]: row | {"tokens_per_second": 0} for row in read_metrics(tmp_path / name)}
        for name in ("each", "few")
    )
    assert few == {number: each[number] for number in (1, 2, 4, 8, 9, 10)}
    assert read_checkpoint(tmp_path / "few")["optimizer"]["tokens.weight"]["step"] == 7


def test_the_speed_is_that_of_the_steps_since_the_last_row(tmp_path, monkeypatch):
    now = [0]
    before_step(monkeypatch, lambda number, _: now.append(now[-1] + number))
    monkeypatch.setattr(loop, "validate", lambda *_: now.append(now[-1] + 1000) or 1.0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
    train_here(tiny(tmp_path, "run", "log.every=3"))
    assert column(tmp_path / "run", "tokens_per_second") == [80, 2 * 80 / 5, 3 * 80 / 15]


def stop_and_refuse(stopped, refused):
    def train_step(strategy, batch, cfg, world, number):
        if (number, world.rank) == (2, 1):
            signal.raise_signal(signal.SIGTERM)
        return step.train_step(strategy, batch, cfg, world, number)

    loop.plot_loss, loop.train_step = lambda run_dir: None, train_step
    assert train_here(stopped).step == 2
    with pytest.raises(TrainError, match="was not written by a run"):
        train_here(refused)
    with pytest.raises(TrainError, match="rank 0 has seed=0, but rank 1 has 1"):
        train_here([*stopped, f"seed={torch.distributed.get_rank()}"])


def test_all_ranks_hear_of_a_signal_between_rows_of_rank_0s_refusal_and_of_unlike_configs(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: precious\n")
    ranks.run(2, stop_and_refuse, tiny(tmp_path, "run", "log.every=99"), tiny(tmp_path, "."))
    assert saved(tmp_path / "run") == ["step-00000002"]


@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "config.yaml.partial",
        "metrics.jsonl",
        "loss.png",
        "checkpoints/step-00000003/weights.pt",
        "checkpoints/step-00000003.partial/weights.pt",
    ],
)
def test_a_file_that_no_run_wrote_is_never_replaced(tmp_path, name):
    path = tmp_path / "run" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine: precious\n")
    for _ in range(2):  # the first try must not make the folder look like a run's
        with pytest.raises(TrainError, match=f"{name.partition('/')[0]}.* not written by a run"):
            train_here(tiny(tmp_path, "run"))
    assert path.read_text() == "mine: precious\n"


def test_a_run_shares_its_folder_with_other_files(tmp_path):
    theirs = [tmp_path / "checkpoints" / name for name in ("step-1", "step-1.partial")]
    for folder in theirs:
        folder.mkdir(parents=True)
    train_here(tiny(tmp_path, ".", "steps=2", "checkpoint.every=1", "checkpoint.keep=1"))
    assert saved(tmp_path) == ["step-00000002", "step-1", "step-1.partial"]
    (tmp_path / "copy").mkdir()
    (tmp_path / "config.yaml").rename(tmp_path / "copy/config.yaml")
    (tmp_path / "config.yaml").write_text("mine: precious\n")
    for name in (".", "copy"):
        with pytest.raises(TrainError, match=r"config\.yaml was not written by a run"):
            train_here(tiny(tmp_path, name))


def test_the_leftover_of_a_save_is_removed_before_anything_is_written(tmp_path, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if leftover.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    train_here(tiny(tmp_path, "run", "steps=1"))
    leftover = tmp_path / "run/checkpoints/step-00000002.partial"
    leftover.mkdir()
    monkeypatch.setattr(os, "fsync", fsync)
    cold = f"data.cache_dir={tmp_path}/cold"
    assert train_here(tiny(tmp_path, "run", "steps=3", cold)).step == 3


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("model.width=1000000", "out of memory: a rank's weights"),
        ("batch_size=10000000 model.vocab_size=1000000", "out of memory: a rank's weights"),
        (f"{LLAMA} model.config.num_hidden_layers=1000000000", "must be at most 10,000"),
        (f"{LLAMA} model.config.vocab_size={10**15}", "cannot load model.config"),
        (f"{LLAMA} model.config.num_key_value_heads=3", "cannot load model.config"),
        (
            "optimizer.foreach=true optimizer.lr=1e30 optimizer.weight_decay=1e30",
            "overflow|diverged",
        ),
    ],
)
def test_what_cannot_fit_is_one_line(tmp_path, model, message):
    with pytest.raises(TrainError, match=f"^[^\n]*({message})[^\n]*$"):
        train_here(with_model(tmp_path, "run", model))


def test_memory_that_runs_out_later_and_a_name_too_long_are_refusals(tmp_path):
    with pytest.raises(TrainError, match="out of memory; lower micro_batch_size"), explain_errors():
        torch.empty(2**58)
    with pytest.raises(OSError) as caught:
        train_here(tiny(tmp_path, "x" * 300))
    assert exit_status(caught.value) == 2
