"""Stored optimizer state: resuming, resharding, other writers' formats, and bad files."""

import copy
import io
from pathlib import Path

import pytest
import ranks
import tensors
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import MODES, OPTIONS, Net, parallel, sharded, timm_run, train
from oracles import assert_same_training, params_of, timm_optim
from torch.distributed.checkpoint import state_dict as sd

from dist_mars import Mars, ShardedMars
from dist_mars.options import LATER_OPTIONS

FIXTURES = Path(__file__).with_name("fixtures")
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
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))  # each rank its own shard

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
        old = through_a_file(train(model, optimizer, 2).state_dict())
        first = [old]
        dist.broadcast_object_list(first)
        train(model, optimizer, 2, 2)
        for damage, message in [
            (wrong_shape, r"parameter 1: exp_avg has shape \(2,\)"),
            (lacks_a_buffer, "lacks last_grad"),
            (lacks_a_parameter, "rank 1 has no state for parameter 1"),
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


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
def test_a_run_switches_from_adam_and_goes_on_as_it_would_have(cls):
    theirs = cls(tensors.weights(), 0.01, (0.8, 0.9), weight_decay=0.1, amsgrad=True)
    stored = through_a_file(tensors.train(theirs, 4).state_dict())
    ours = Mars(copy.deepcopy(params_of(theirs)), gamma=0, clip_threshold=None)
    ours.load_state_dict(stored)
    assert_same_training(tensors.train(ours, 5, 4), tensors.train(theirs, 5, 4))


def switched_from_adamw(cls, device="cpu", **options):
    adamw = tensors.train(torch.optim.AdamW(tensors.weights(), 0.01), 4)
    ours, theirs = (
        make([p.detach().to(where, copy=True) for p in params_of(adamw)], gamma=1.0, **more)
        for make, where, more in ((cls, device, options), (timm_optim().Mars, "cpu", {}))
    )
    ours.load_state_dict(adamw.state_dict())
    ours.load_state_dict(through_a_file(ours.full_state_dict()))  # saved before its first step
    theirs.param_groups[0].update(lr=0.01, betas=(0.9, 0.999), weight_decay=0.01)
    theirs.param_groups[0]["betas_1d"] = 0.9, 0.999
    params = params_of(theirs)
    for p, q, grad in zip(params, params_of(adamw), tensors.gradients(params, 4)):
        theirs.state[p] = adamw.state[q] | {"step": 4, "last_grad": grad}  # nothing to correct
    assert_same_training(tensors.train(ours, 3, 4), tensors.train(theirs, 3, 4))


def test_the_first_step_after_adamw_is_uncorrected(kernel):
    device, select = kernel
    switched_from_adamw(Mars, device, **select)


@pytest.mark.ranks(3)
def test_also_when_sharded():
    switched_from_adamw(ShardedMars)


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


def test_a_split_that_dcp_would_drop_is_an_error(tmp_path):
    model = torch.nn.ParameterList(tensors.weights([(8, 4)]))
    save(model, Mars(model.parameters(), mars_type="muon", split_sizes=4), tmp_path)
    with pytest.raises(ValueError, match="was saved with one of stacked, split_sizes"):
        load(model, Mars(model.parameters(), mars_type="muon"), tmp_path)
