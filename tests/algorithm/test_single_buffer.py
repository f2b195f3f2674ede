"""keep_last_grad=False: one buffer gives what exp_avg and last_grad give."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import ALL_MODES, Net, parallel, sharded
from models import train as train_model
from oracles import PlainMars, assert_near, assert_same_movement, params_of, whole
from tensors import feed_rows, train, weights
from torch.distributed.checkpoint import state_dict as helpers

from dist_mars import Mars, _FunctionalMars
from dist_mars.algorithm.quantization import dequantize
from dist_mars.engine import batches

BASE = dict(lr=1e-2, weight_decay=0.1, gamma=0.2, clip_threshold=None, max_grad_norm=3.0)
FOLDED = BASE | dict(keep_last_grad=False)
SHAPES = [(7, 5), (33,), (3, 2, 3, 3)]
CODED = [(40, 130), (33,)]


def single_buffer(state, gamma=0.2):
    return whole(state["exp_avg"]) - gamma * whole(state["last_grad"])


def assert_same_momenta(ours, theirs, tolerance=2e-5):
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        if q.dim() > 1 and theirs.state.get(q):
            assert not {"exp_avg", "last_grad"} & ours.state[p].keys()
            assert_near(ours.state[p]["momentum"], single_buffer(theirs.state[q]), tolerance)


MIXES = st.fixed_dictionaries(
    dict(
        mars_type=st.sampled_from(["lion", "muon", "normuon", "shampoo"]),
        **dict.fromkeys(("caution", "maximize", "correct_first_step"), st.booleans()),
    )
)


@settings(max_examples=6)
@given(options=MIXES)
def test_follows_the_rule_with_two_buffers(kernel, options):
    device, select = kernel
    ours = train(Mars(weights(SHAPES, device=device), **FOLDED, **options, **select), 4)
    theirs = train(PlainMars(weights(SHAPES, torch.float64), **BASE, **options), 4)
    assert_same_momenta(ours, theirs)
    assert_same_movement(ours, theirs, weights(SHAPES), 0.03)


@pytest.mark.parametrize("rule", ["AdamW", "Adamax"])
def test_at_gamma_zero_it_is_torchs_rule_in_torchs_memory(kernel, rule):
    device, select = kernel
    shared = dict(lr=1e-2, betas=(0.9, 0.99), weight_decay=0.0)
    options = dict(gamma=0, clip_threshold=None, keep_last_grad=False, optimize_1d=True)
    ours = Mars(weights(SHAPES, device=device), mars_type=rule, **shared, **options, **select)
    theirs = train(getattr(torch.optim, rule)(weights(SHAPES), **shared), 4)
    for p, q in zip(params_of(train(ours, 4)), params_of(theirs)):
        assert ours.state[p].keys() == theirs.state[q].keys()
        assert_near(p, q)
        for key, value in theirs.state[q].items():
            assert_near(ours.state[p][key], value)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "torch.int8"])
def test_smaller_state(kernel, state_dtype):
    device, select = kernel
    options = dict(mars_type="normuon", state_dtype=state_dtype)
    ours = feed_rows(Mars(weights(CODED, device=device), **FOLDED, **options, **select), 3)
    theirs = feed_rows(Mars(weights(CODED), **BASE, mars_type="normuon"), 3)
    state = {k.replace("momentum", "exp_avg"): v for k, v in ours.state[params_of(ours)[0]].items()}
    assert not any("last_grad" in key for key in state)
    assert_near(
        dequantize(state)["exp_avg"], single_buffer(theirs.state[params_of(theirs)[0]]), 0.03
    )
    assert_same_movement(ours, theirs, weights(CODED), 0.06)


class Holder(torch.nn.Module):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer = optimizer

    def forward(self, grads: list[torch.Tensor | None]) -> None:
        self.optimizer.step(grads)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
def test_scripts():
    options = dict(mars_type="normuon", transposed=True)
    ours = _FunctionalMars(weights(SHAPES), **FOLDED, **options)
    holder = torch.jit.script(Holder(ours))
    theirs = Mars(weights(SHAPES), **BASE, **options)
    for step in range(4):
        holder([p.grad for p in params_of(train(theirs, 1, step))])
    assert_same_movement(ours, theirs, weights(SHAPES), 0.01)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(clip_threshold=1.0, mars_type="muon"), "clip_threshold=1.0"),
        (dict(mars_type="adamw"), "'adamw' at gamma=0.2"),
        (dict(mars_type="adamax"), "'adamax' at gamma=0.2"),
        (dict(mars_type="muon", optimize_1d=True), "optimize_1d=True"),
        (dict(mars_type="lion", exact=True), "exact=True"),
    ],
)
def test_is_refused_where_something_reads_the_corrected_gradient(options, cause):
    with pytest.raises(ValueError, match=f"keep_last_grad=False .*{cause}"):
        Mars(weights(), **FOLDED | options)
    optimizer = train(Mars(weights(), **FOLDED, mars_type="lion"), 1)
    optimizer.param_groups[0].update(options)
    with pytest.raises(ValueError, match=cause):
        optimizer.step(lambda: None)


@pytest.mark.parametrize("through", ["load_state_dict", "set_optimizer_state_dict", "the group"])
@pytest.mark.parametrize("dtypes", [(None, None), ("int8", None), ("int8", "int8"), (None, "int8")])
@pytest.mark.parametrize("before", [True, False])
def test_state_converts_both_ways(before, dtypes, through):
    def build(keep, dtype):
        model = torch.nn.ParameterList(weights(CODED))
        options = dict(mars_type="muon", keep_last_grad=keep, state_dtype=dtype)
        return model, Mars(model.parameters(), **BASE, **options)

    (old_model, old), (model, ours) = build(before, dtypes[0]), build(not before, dtypes[1])
    feed_rows(old, 3)
    model.load_state_dict(old_model.state_dict())
    if through == "the group":
        ours = old
        ours.param_groups[0].update(keep_last_grad=not before, state_dtype=dtypes[1])
    elif through == "load_state_dict":
        ours.load_state_dict(old.state_dict())
    else:
        stored = helpers.get_optimizer_state_dict(old_model, old)
        helpers.set_optimizer_state_dict(model, ours, stored)
    feed_rows(ours, 2, 3)
    keys = "".join(ours.state[params_of(ours)[0]])
    assert ("momentum" in keys) == before and ("last_grad" in keys) != before
    theirs = feed_rows(build(True, None)[1], 5)
    assert_same_movement(ours, theirs, weights(CODED), 0.08 if any(dtypes) else 0.005)
    if before and not any(dtypes):
        assert_same_momenta(ours, theirs)


def test_a_stored_rule_that_needs_last_grad_keeps_it_and_says_so():
    theirs = train(Mars(weights(), mars_type="muon"), 2)
    ours = Mars(params_of(theirs), **FOLDED, mars_type="muon")
    with pytest.warns(UserWarning, match="clip_threshold=1.0, so it now has keep_last_grad=True"):
        ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_an_uncorrected_run_takes_up_the_correction_without_a_jolt():
    theirs = train(Mars(weights(SHAPES), **BASE | dict(gamma=0)), 3)
    stored = train(Mars(weights(SHAPES), **FOLDED | dict(gamma=0)), 2)
    ours = Mars(params_of(stored), **BASE)
    ours.load_state_dict(stored.state_dict())
    ours.param_groups[0]["gamma"] = 0.2
    for p, q in zip(params_of(train(ours, 1, 2)), params_of(theirs)):
        assert_near(ours.state[p]["exp_avg"], theirs.state[q]["exp_avg"])


@pytest.mark.ranks(3)
def test_every_mode_in_many_turns():
    batches.LEAST_ON_CPU = 1
    for mode in *ALL_MODES, "fsdp2":
        options = dict(mars_type="normuon", max_grad_norm=None if "backward" in mode else 0.1)
        options["eps"] = 1e-8
        if mode == "fsdp2":
            model, alone, data = parallel(mode)
            ours = Mars(model.parameters(), **FOLDED | options)
        else:
            unused = dict(find_unused_parameters=True)
            model, ours = sharded(mode, Net(unused=True), ddp=unused, **FOLDED | options)
            alone, data = Net(unused=True), {}
        start = [p.detach().clone() for p in alone.parameters()]
        theirs = train_model(alone, Mars(alone.parameters(), **BASE | options), 3, whole=True)
        assert_same_movement(train_model(model, ours, 3, **data), theirs, start)
        assert_same_momenta(ours, theirs, 0.02)
