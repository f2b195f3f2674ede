"""Every strategy and number of ranks gives the run that one rank gives."""

import shutil

import pytest
import ranks
import torch
import torch.distributed as dist
from trainer_runs import column, tiny, train_all

from dist_mars.bench.soak import first_difference, read_checkpoint
from dist_mars.train import loop, step

pytestmark = pytest.mark.slow
STRATEGIES = ["sharded_backward", "sharded_reduce", "sharded", "ddp", "zero", "fsdp2"]
# Each job, and the strategies that can do it. The clip is low enough to act.
JOBS = {
    "mars": ("", STRATEGIES),
    "clipped": ("optimizer=mars_paper optimizer.max_grad_norm=0.1", ["auto", "zero", "fsdp2"]),
    "exact": ("optimizer.exact=true", ["auto", "sharded", "fsdp2"]),
    "adamw": ("optimizer=adamw optimizer.max_grad_norm=0.1", ["zero", "fsdp2"]),
}
CASES = [(job, name) for job, (_, names) in JOBS.items() for name in names]


def assert_same_run(one, other):
    for key in ("loss", "val_loss"):
        assert column(other, key) == pytest.approx(column(one, key), rel=2e-5), other.name
    expected, actual = read_checkpoint(one), read_checkpoint(other)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5, msg=lambda m: f"{other}: {m}")


def test_sharded_gradients_and_an_overlapped_gather_change_no_bit(tmp_path):
    overlap = "strategy.overlap_gather=true"
    flags = {"plain": [], "overlap": [overlap], "both": [overlap, "strategy.shard_grads=false"]}
    ranks.run(2, train_all, [tiny(tmp_path, name, *more) for name, more in flags.items()])
    expected, *others = (read_checkpoint(tmp_path / name) for name in flags)
    torch.testing.assert_close(others, [expected] * 2, rtol=0, atol=0)


def from_step_3(source, target):
    shutil.copytree(source, target)
    shutil.rmtree(target / "checkpoints/step-00000006")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("jobs")

    def run(job, name, *overrides):
        return tiny(tmp_path, f"{job}-{name}", *JOBS[job][0].split(), *overrides)

    ranks.run(1, train_all, [run(job, "one", "strategy=ddp") for job in JOBS])
    # Five sequences, one at a time, split as 3 + 2: the second rank's last pass is empty.
    two = [run(job, f"2{name}", f"strategy={name}", "micro_batch_size=1") for job, name in CASES]
    ranks.run(2, train_all, two)

    # Three ranks go on from two, each with the next strategy's checkpoint.
    three = [run("mars", "fresh")]
    for job, (_, names) in JOBS.items():
        for name, source in zip(names, names[1:] + names[:1]):
            from_step_3(tmp_path / f"{job}-2{source}", tmp_path / f"{job}-3{name}")
            three.append(run(job, f"3{name}", f"strategy={name}"))
    ranks.run(3, train_all, three)
    return tmp_path


def test_three_ranks_give_the_run_of_one(jobs):
    assert_same_run(jobs / "mars-one", jobs / "mars-fresh")


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(("job", "strategy"), CASES)
def test_strategies_and_rank_counts_agree_and_share_checkpoints(jobs, job, strategy, count):
    assert_same_run(jobs / f"{job}-one", jobs / f"{job}-{count}{strategy}")


def test_a_run_goes_in_and_out_of_8_bit_state(tmp_path):
    """The 41 positions are cut by columns, but by rows where columns would cut a block."""

    def run(name, steps, *overrides):
        size = "model.width=400", "model.seq_len=41", "schedule.decay=constant"
        return tiny(tmp_path, name, *size, f"steps={steps}", *overrides)

    legs = [("float32", "sharded"), ("int8", "sharded_backward"), ("int8", "zero")]
    legs += [("int8", "fsdp2"), ("bfloat16", "sharded_reduce")]
    relay = [
        run("relay", 1 + leg, f"optimizer.state_dtype={dtype}", f"strategy={strategy}")
        for leg, (dtype, strategy) in enumerate(legs)
    ]
    ranks.run(2, train_all, [run("plain", 5), *relay])
    assert column(tmp_path / "relay") == pytest.approx(column(tmp_path / "plain"), rel=2e-3)
    ours, theirs = (read_checkpoint(tmp_path / name)["optimizer"] for name in ("relay", "plain"))
    for name, entry in theirs.items():
        error = ours[name]["exp_avg"] - entry["exp_avg"]
        assert error.norm() < 0.1 * entry["exp_avg"].norm(), name


@pytest.fixture(scope="module")
def normuon(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("normuon")

    def run(name, strategy):
        recipe = "optimizer=mars_normuon", "optimizer.max_grad_norm=null"  # to step in backward
        return tiny(tmp_path, name, *recipe, f"strategy={strategy}")

    ranks.run(2, train_and_resume, tmp_path, [(run(s, s), run(f"{s}-on", s)) for s in STRATEGIES])
    return tmp_path


@pytest.mark.parametrize("name", [*STRATEGIES, *(f"{s}-on" for s in STRATEGIES)])
def test_normuon_resumes_from_each_strategy_under_the_next(normuon, name):
    expected = read_checkpoint(normuon / "ddp")
    assert expected["optimizer"]["blocks.0.qkv.weight"]["row_sq"].numel() == 48
    # Newton-Schulz runs in bf16, where a last bit of the momentum can flip a rounding.
    torch.testing.assert_close(read_checkpoint(normuon / name), expected, rtol=0, atol=1e-3)
    assert column(normuon / name) == pytest.approx(column(normuon / "ddp"), rel=1e-4)


def train_and_resume(folder, runs):
    first, second = zip(*runs)
    train_all(first)
    if dist.get_rank() == 0:
        for name, source in zip(STRATEGIES, STRATEGIES[1:] + STRATEGIES[:1]):
            from_step_3(folder / source, folder / f"{name}-on")
    dist.barrier()
    train_all(second)


def poisoned_runs(runs):
    def train_step(strategy, batch, cfg, world, number):
        if number == 2 and world.rank == 1:
            batch[0].share = float("inf")
        outcome = step.train_step(strategy, batch, cfg, world, number)
        # A last step is saved only with a finite loss.
        return outcome._replace(loss=outcome.loss.nan_to_num(posinf=0))

    loop.train_step = train_step
    train_all(runs)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("poisoned")
    runs = [
        tiny(tmp_path, f"{name}{steps}", f"strategy={name}", f"steps={steps}")
        for name in STRATEGIES
        for steps in (1, 2)
    ]
    ranks.run(2, poisoned_runs, runs)
    return tmp_path


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_inf_on_one_rank_leaves_no_trace(poisoned, strategy):
    before, after = poisoned / f"{strategy}1", poisoned / f"{strategy}2"
    assert column(after, "skipped_steps") == [0, 1]
    torch.testing.assert_close(read_checkpoint(after), read_checkpoint(before), rtol=0, atol=0)
    assert first_difference(before, after).startswith("row")
