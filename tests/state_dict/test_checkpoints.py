"""Stored optimizer state: resuming, resharding, other writers' formats, and bad files."""

import copy
import io
import warnings
from pathlib import Path
from unittest import mock

import pytest
import ranks
import tensors
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import MODES, OPTIONS, Net, parallel, sharded, timm_run, train
from oracles import assert_same_training, params_of, timm_optim
from torch.distributed.checkpoint import state_dict as sd
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from dist_mars import Mars, ShardedMars
from dist_mars.options import LATER_OPTIONS
from dist_mars.sharding import optimizer as sharding

FIXTURES = Path(__file__).parents[1] / "fixtures"
AWKWARD = dict(unused=True, channels_last=False, scalar=False)
UNUSED = dict(find_unused_parameters=True)


def save(model, optimizer, folder, how=dcp.save):
    return how(dict(zip("mo", sd.get_state_dict(model, optimizer))), checkpoint_id=folder)


def load(model, optimizer, folder):
    stored = dict(zip("mo", sd.get_state_dict(model, optimizer)))
    dcp.load(stored, checkpoint_id=folder)
    sd.set_state_dict(model, optimizer, model_state_dict=stored["m"], optim_state_dict=stored["o"])


def through_a_file(stored):
    file = io.BytesIO()
    torch.save(stored, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def build(kind, **options):
    if kind in MODES:
        return sharded(kind, Net(**AWKWARD), ddp=UNUSED, **options)
    model = parallel("fsdp2", unused=True)[0] if kind == "fsdp2" else Net(**AWKWARD)
    return model, Mars(model.parameters(), **OPTIONS | options)


def relay(kind, leg, folder):
    model, optimizer = build(kind, lr=0.5 if leg else OPTIONS["lr"])
    if leg:
        load(model, optimizer, folder / str(leg - 1))
    else:
        sd.get_state_dict(model, optimizer)  # must not use up the first step
    train(model, optimizer, 2, 2 * leg, whole=kind == "alone")
    if leg % 2:
        save(model, optimizer, folder / str(leg), dcp.async_save).result()
    else:
        save(model, optimizer, folder / str(leg))
    assert_same_training(optimizer, timm_run(Net(**AWKWARD), steps=2 * leg + 2))


@pytest.mark.slow
def test_one_checkpoint_moves_between_classes_and_sizes(tmp_path):
    legs = [
        ("in backward", 3),
        ("fsdp2", 2),
        ("alone", 1),
        ("hook", 2),
        ("fsdp2", 3),
        ("no hook", 1),
    ]
    for leg, (kind, world) in enumerate(legs):
        ranks.run(world, relay, kind, leg, tmp_path)
    sizes = [file.stat().st_size for file in (tmp_path / "0").glob("*.distcp")]
    assert len(sizes) == 3 and max(sizes) < 0.6 * sum(sizes)


def resume(folder, modes):
    def start(mode, dtype, options):
        model, optimizer = sharded(mode, Net().to(dtype), **options)
        return model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)

    cases = [
        (torch.float32, {}),
        (torch.bfloat16, dict(state_dtype=torch.bfloat16, mars_type="muon")),
    ]
    for mode in modes:
        for case in cases:
            model, expected, scheduler = start(mode, *case)
            train(model, expected, 3, scheduler=scheduler)
            save(model, expected, folder)
            schedule = scheduler.state_dict()
            train(model, expected, 3, 3, scheduler=scheduler)

            model, optimizer, scheduler = start(mode, *case)
            load(model, optimizer, folder)
            scheduler.load_state_dict(schedule)
            train(model, optimizer, 3, 3, scheduler=scheduler)
            results = [(params_of(o), o.full_state_dict()["state"]) for o in (optimizer, expected)]
            torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
# From three ranks on, the order of DDP's own all-reduce changes when it rebuilds its buckets.
@pytest.mark.parametrize(("world", "modes"), [(2, MODES), (3, MODES[1:])])
def test_a_resume_is_bit_equal(world, modes, tmp_path):
    ranks.run(world, resume, tmp_path, modes)


@pytest.mark.ranks(2)
def test_whole_state_dicts():
    for kind in "in backward", "fsdp2":
        alone = Net(**AWKWARD)
        stored = timm_run(alone, steps=3).state_dict()
        del stored["param_groups"][0]["caution"]  # as older timm wrote it
        model, optimizer = build(kind, lr=0.5)
        sd.set_model_state_dict(
            model, alone.state_dict(), options=sd.StateDictOptions(full_state_dict=True)
        )
        optimizer.load_state_dict(stored)
        train(model, optimizer, 3, 3)
        optimizer.load_state_dict(
            through_a_file(optimizer.shard_state_dict())
        )  # each rank its own shard

        stored = through_a_file(optimizer.full_state_dict())
        assert bool(optimizer.full_state_dict(to=1)) == (dist.get_rank() == 1)
        alone.load_state_dict(
            sd.get_model_state_dict(model, options=sd.StateDictOptions(full_state_dict=True))
        )
        single = Mars(alone.parameters())
        single.load_state_dict(stored)
        assert_same_training(train(alone, single, 3, 6, whole=True), timm_run(Net(**AWKWARD)))

    model, optimizer = sharded("hook", Net().bfloat16())
    train(model, optimizer, 2)
    gathered = sd.get_optimizer_state_dict(
        model, optimizer, options=sd.StateDictOptions(full_state_dict=True)
    )
    assert gathered["state"]["first.weight"]["remainder"].shape == (7, 20)


@pytest.mark.ranks(2)
def test_bad_state_dicts():
    def wrong_shape(stored):
        stored["state"][1]["exp_avg"] = torch.zeros(2)

    def lacks_a_buffer(stored):
        del stored["state"][1]["last_grad"]

    def lacks_a_parameter(stored):
        del stored["state"][1]

    def newer(stored):
        stored["param_groups"][0]["format_version"] = 3

    def rank_0s(stored):
        stored.update(first[0])

    for kind in "in backward", "fsdp2":
        model, optimizer = build(kind)
        old = through_a_file(train(model, optimizer, 2).shard_state_dict())
        first = [old]
        dist.broadcast_object_list(first)
        train(model, optimizer, 2, 2)
        for damage, message in [
            (wrong_shape, r"parameter 1: exp_avg has shape \(2,\)"),
            (lacks_a_buffer, "lacks last_grad"),
            (newer, "format version 3.*upgrade"),
            (rank_0s, "another rank's shard.*full_state_dict"),
        ]:
            stored = through_a_file(old)
            stored["param_groups"][0]["lr"] = 9.0
            if dist.get_rank() == 1:
                damage(stored)
                with pytest.raises(ValueError, match=message):
                    optimizer.load_state_dict(stored)
        with pytest.raises(ValueError, match="one rank's shard, and the others are missing"):
            build("alone")[1].load_state_dict(old)
        assert_same_training(train(model, optimizer, 5, 4), timm_run(Net(**AWKWARD)))
        if dist.get_rank() == 1:
            lacks_a_parameter(old)
        optimizer.load_state_dict(old)
        with pytest.raises(RuntimeError, match=r"rank 1 has step [01] for parameter 1"):
            train(model, optimizer, 1)


def test_a_loaded_state_dict_is_not_shared():
    first = tensors.train(Mars(tensors.weights()), 2)
    before, second = copy.deepcopy(first), Mars(tensors.weights())
    second.load_state_dict(first.state_dict())
    tensors.train(second, 2)
    assert_same_training(first, before, 0)


def test_other_optimizers_state_is_refused():
    stored = tensors.train(torch.optim.RMSprop(tensors.weights()), 1).state_dict()
    with pytest.raises(ValueError, match="lacks exp_avg, exp_avg_sq, last_grad"):
        Mars(tensors.weights()).load_state_dict(stored)
    stored = tensors.train(timm_optim().Mars(tensors.weights()[:2]), 1).state_dict()
    with pytest.raises(ValueError, match="has 2 parameters, not 5"):
        Mars(tensors.weights()).load_state_dict(stored)


def broadcast_from_rank_0(stored):
    options = sd.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for cls in Mars, ShardedMars:
        model = torch.nn.ParameterList(tensors.weights(dtype=torch.bfloat16))
        optimizer, given = cls(model.parameters()), {} if dist.get_rank() else stored
        sd.set_optimizer_state_dict(model, optimizer, copy.deepcopy(given), options=options)
        loaded = optimizer.full_state_dict()["state"]
        expected = {int(key): entry for key, entry in stored["state"].items()}
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0, check_dtype=False)


def test_the_state_of_bf16_weights_can_be_broadcast():
    model = torch.nn.ParameterList(tensors.weights(dtype=torch.bfloat16))
    optimizer = tensors.train(Mars(model.parameters()), 2)
    ranks.run(2, broadcast_from_rank_0, sd.get_optimizer_state_dict(model, optimizer))


@pytest.mark.parametrize("lr", [-1e-20, float("nan"), float("inf")])
def test_no_rate_blocks_a_save_or_a_load(lr):
    first, second = tensors.train(Mars(tensors.weights()), 2), Mars(tensors.weights())
    first.param_groups[0]["lr"] = lr
    second.load_state_dict(through_a_file(first.state_dict()))
    second.add_param_group({"params": tensors.weights()})
    assert second.param_groups[0]["lr"] == pytest.approx(lr, nan_ok=True, abs=0)


def test_a_group_may_be_listed_twice():
    optimizer = tensors.train(Mars(tensors.weights()), 1)
    optimizer.param_groups.append(optimizer.param_groups[0])
    first, second = optimizer.state_dict()["param_groups"]
    assert first == second


def test_a_newer_format_is_named_before_a_different_number_of_groups():
    optimizer = Mars(tensors.weights())
    stored = optimizer.state_dict()
    stored["param_groups"] = [stored["param_groups"][0] | {"format_version": 99}] * 2
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        optimizer.load_state_dict(stored)


def every_buffer():
    """Never change this: the fixtures of each format version were written from it."""
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    options = [dict(amsgrad=True), dict(mars_type="adamax"), dict(state_dtype=torch.bfloat16)]
    model = torch.nn.ParameterList(p for d in dtypes for p in tensors.weights([(5, 3), (3,)], d))
    params = list(model)
    return model, [{"params": params[2 * i : 2 * i + 2], **options[i]} for i in range(3)]


@pytest.mark.parametrize("name", ["v1.pt", "v1-two-ranks"])
def test_format_version_1_opens_whole(name):
    model, groups = every_buffer()
    optimizer = Mars(groups, lr=0.5)
    if name.endswith(".pt"):
        stored = torch.load(FIXTURES / name, weights_only=True)
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])
    else:
        load(model, optimizer, FIXTURES / name)
    stored = torch.load(FIXTURES / "v1.pt", weights_only=True)
    torch.testing.assert_close(
        optimizer.state_dict()["state"], stored["optimizer"]["state"], rtol=0, atol=0
    )
    assert_same_training(tensors.train(optimizer, 3, 3), tensors.train(Mars(every_buffer()[1]), 6))


@pytest.mark.parametrize("flat", [False, True])
def test_a_later_option_is_stored_only_when_it_is_set(flat):
    model = torch.nn.ParameterList(tensors.weights())
    optimizer = tensors.train(Mars(model.parameters(), ns_steps=3), 1)
    options = sd.StateDictOptions(flatten_optimizer_state_dict=flat)
    stored = sd.get_optimizer_state_dict(model, optimizer, options=options)
    keys = " ".join(stored if flat else stored["param_groups"][0])
    assert [name for name in LATER_OPTIONS if name in keys] == ["ns_steps"]
    sd.set_optimizer_state_dict(model, optimizer, stored, options=options)
    assert optimizer.param_groups[0].items() >= (LATER_OPTIONS | {"ns_steps": 3}).items()


def test_loading_restores_a_later_options_default():
    optimizer = Mars(tensors.weights())
    stored = copy.deepcopy(optimizer.state_dict())
    optimizer.param_groups[0]["ns_steps"] = 2
    optimizer.load_state_dict(stored)
    assert optimizer.param_groups[0]["ns_steps"] == 5


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "base", [dict(mars_type="muon"), dict(mars_type="normuon", state_dtype=torch.int8)]
)
def test_dcp_restores_options_that_it_is_not_shown(base, flat, tmp_path):
    later = dict(split_sizes=[24, 40], ns_steps=2, cautious_decay=True, ns_coefficients=(3, -4, 2))
    options, runs = sd.StateDictOptions(flatten_optimizer_state_dict=flat), []
    for given in later, {}:
        model = torch.nn.ParameterList(tensors.weights([(64, 64)]))
        optimizer = Mars(model.parameters(), weight_decay=0.5, **base, **given)
        stored = dict(
            zip("mo", sd.get_state_dict(model, tensors.train(optimizer, 2), options=options))
        )
        (dcp.save if given else dcp.load)(stored, checkpoint_id=tmp_path)
        sd.set_state_dict(
            model,
            optimizer,
            model_state_dict=stored["m"],
            optim_state_dict=stored["o"],
            options=options,
        )
        runs.append((params_of(tensors.train(optimizer, 3, 2)), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_options_that_were_dropped_or_are_unknown_are_errors():
    optimizer = Mars(tensors.weights())
    for version, message in (
        (2, "saved with one of stacked, split_sizes"),
        ((3, ("x", 1)), "upgrade"),
    ):
        stored = optimizer.state_dict()
        stored["param_groups"][0]["format_version"] = version
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(stored)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [*MODES, "fsdp2"])
@pytest.mark.parametrize("what", ["state dict", "a copy", "rebuilt", "by name", "optimizer"])
def test_after_a_shard_was_saved_the_next_step_raises(kind, what):
    model, optimizer = build(kind)
    train(model, optimizer, 2)
    saved = {
        "state dict": optimizer.state_dict,
        "a copy": lambda: tree_map(lambda x: x, copy.deepcopy(optimizer.state_dict())),
        "rebuilt": lambda: [type(e)(dict(e)) for e in optimizer.state_dict()["state"].values()],
        "by name": lambda: sd.get_optimizer_state_dict(model, optimizer),
        "optimizer": lambda: optimizer,
    }[what]()
    if dist.get_rank() == 0 or kind == "fsdp2":  # Mars does not ask the other ranks
        with pytest.warns(UserWarning, match="only this rank's shard"):
            torch.save(saved, io.BytesIO())
    with pytest.raises(RuntimeError, match=r"consolidate_state_dict\(\).*integrations"):
        train(model, optimizer, 1, 2)
    if kind != "in backward":  # nothing is lost
        optimizer.zero_grad()
        assert_same_training(train(model, optimizer, 7, 2), timm_run(Net(**AWKWARD)))


@pytest.mark.ranks(2)
def test_saves_that_resume_are_left_in_peace(tmp_path):
    model, optimizer = build("hook")
    stored = train(model, optimizer, 2).state_dict()
    warnings.filterwarnings("error", ".*shard")
    copy.deepcopy([stored, optimizer])
    dist.broadcast_object_list([stored])
    dcp.save({"optimizer": stored}, checkpoint_id=tmp_path / "a")
    dcp.async_save({"optimizer": stored}, checkpoint_id=tmp_path / "b").result()
    files = [
        through_a_file(optimizer.shard_state_dict()),
        through_a_file(optimizer.full_state_dict()),
    ]
    optimizer.consolidate_state_dict()
    for _ in "last", "best":
        whole = [through_a_file(optimizer.state_dict()) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(whole)
        files += whole
    save(model, optimizer, tmp_path / "c")
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path / "d")
    weights = copy.deepcopy(model.state_dict())
    train(model, optimizer, 1, 2)
    assert isinstance(optimizer.state_dict()["state"][1]["exp_avg"], DTensor)
    for file in files:
        model.load_state_dict(weights)
        optimizer.load_state_dict(file)
        assert_same_training(train(model, optimizer, 2, 2), timm_run(Net(**AWKWARD), steps=4))


@pytest.mark.ranks(2)
def test_adding_a_group_looks_at_that_group_alone():
    optimizer = ShardedMars([{"params": [torch.ones(2)]} for _ in range(20)])
    with mock.patch.object(sharding, "checked", wraps=sharding.checked) as checks:
        optimizer.add_param_group({"params": [torch.ones(2)]})
    assert checks.call_count == 1
