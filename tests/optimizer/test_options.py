import inspect
import pydoc
import re

import numpy
import pytest
import torch
from omegaconf import OmegaConf
from oracles import PlainMars, assert_near, assert_same_training, params_of, timm_optim
from tensors import gradients, train, weights

from dist_mars import Mars, ShardedMars, _FunctionalMars


def defaults(cls):
    return {name: p.default for name, p in inspect.signature(cls).parameters.items()}


def test_signatures_extend_timms():
    theirs, ours = list(defaults(timm_optim().Mars).items()), defaults(Mars)
    for cls in Mars, ShardedMars, _FunctionalMars:
        assert list(defaults(cls).items())[: len(theirs)] == theirs
    assert defaults(ShardedMars) == ours | {"process_group": None}
    assert defaults(_FunctionalMars).items() - ours.items() == {("_allow_empty_param_list", False)}


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("lr", float("nan"), "nan"),
        ("lr", "1e-3", "'1e-3'"),
        ("betas", (0.9, 1.0), "1.0"),
        ("betas", 0.9, "0.9"),
        ("betas_1d", (-0.1, 0.5), "-0.1"),
        ("gamma", -1, "-1"),
        ("mars_type", "adam", "'adam'"),
        ("clip_threshold", 0, "0"),
        ("max_grad_norm", -2.0, "-2.0"),
        ("caution", "no", "'no'"),
        ("state_dtype", torch.float16, "torch.float16"),
        ("stacked", torch.ones(2), "True or False"),
        ("ns_coefficients", torch.tensor(1.0), "three finite numbers"),
        ("ns_coefficients", {1, 2, 3}, "three finite numbers"),
    ],
)
def test_a_bad_value_is_shown_wherever_it_is_given(name, value, shown):
    with pytest.raises(ValueError, match=re.escape(shown)):
        Mars(weights(), **{name: value})
    optimizer = Mars(weights())
    with pytest.raises(ValueError, match=re.escape(shown)):
        optimizer.add_param_group({"params": weights(), name: value})
    (group,) = optimizer.param_groups
    group[name] = value
    with pytest.raises(ValueError, match=re.escape(shown)):
        train(optimizer)


def test_a_negative_rate_is_refused_only_where_torch_refuses_it():
    with pytest.raises(ValueError, match=r"-0\.5"):
        Mars(weights(), lr=-0.5)
    with pytest.raises(ValueError, match=r"-0\.5"):
        Mars(weights()).add_param_group({"params": weights(), "lr": -0.5})
    optimizers = Mars(weights()), timm_optim().Mars(weights())
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = -1e-3
    assert_same_training(*map(train, optimizers))


def test_tensor_options_are_read_at_each_step():
    def run(cls, **options):
        beta1, decay = torch.tensor(0.9), torch.tensor(0.1)
        optimizer = cls(weights(), 0.01, (beta1, torch.tensor(0.99)), 1e-8, decay, **options)
        train(optimizer, 2)
        beta1.fill_(0.5), decay.fill_(2.0)
        return train(optimizer, 2, 2)

    for cls in Mars, _FunctionalMars:
        ours = run(cls, gamma=0, clip_threshold=None, optimize_1d=True)
        assert_same_training(ours, run(torch.optim.AdamW))


def test_the_norm_is_known_without_a_clip():
    optimizer = train(Mars(weights()), 1)
    assert_near(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(params_of(optimizer), 1.0))


def test_options_are_stored_as_plain_values():
    betas = OmegaConf.create([0.8, 0.9])
    groups = [{"params": weights(), "betas_1d": numpy.array([0.5, 0.25])}]
    (group,) = Mars(groups, numpy.float32(0.5), betas, mars_type="mars-lion").param_groups
    stored = [group[name] for name in ("lr", "betas", "betas_1d", "mars_type")]
    assert repr(stored) == "[0.5, (0.8, 0.9), (0.5, 0.25), 'lion']"


def test_groups_must_agree_on_what_concerns_the_whole_step():
    with pytest.raises(ValueError, match="max_grad_norm must be the same in every group"):
        Mars([{"params": weights(), "max_grad_norm": 1.0}, {"params": weights()}])


def test_with_a_global_clip_one_groups_skip_protects_all():
    first, second = weights()[:2]
    groups = [{"params": [first], "skip_nonfinite": True}, {"params": [second]}]
    optimizer = train(Mars(groups, max_grad_norm=1.0), 1)
    first.grad[0, 0] = float("nan")
    optimizer.step()
    assert second.isfinite().all() and optimizer.state[second]["step"] == 1


def test_any_option_can_be_scheduled():
    ours = Mars(weights(), betas_1d=(0.9, 0.99))
    theirs = PlainMars(weights(dtype=torch.float64), betas_1d=(0.9, 0.99))
    changes = [dict(gamma=0.5, betas=(0.5, 0.7)), dict(amsgrad=True), dict(optimize_1d=True)]
    for optimizer in ours, theirs:
        for i, change in enumerate([{}, *changes, dict(caution=True, max_grad_norm=1.0)]):
            optimizer.param_groups[0].update(change)
            train(optimizer, 2, start=2 * i)
    assert_same_training(ours, theirs)


def test_one_cycle_matches_timm():
    optimizers = Mars(weights()), timm_optim().Mars(weights())
    for optimizer in optimizers:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10)
        for step in range(9):
            train(optimizer, 1, start=step)
            scheduler.step()
    assert_same_training(*optimizers)


def test_max_grad_norm_is_clip_grad_norm_then_timm():
    ours, theirs = Mars(weights(), max_grad_norm=5.0), timm_optim().Mars(weights())
    for step in range(9):
        train(ours, 1, start=step)
        for param, grad in zip(params_of(theirs), gradients(params_of(theirs), step)):
            param.grad = grad
        assert_near(ours.grad_norm, torch.nn.utils.clip_grad_norm_(params_of(theirs), 5.0))
        theirs.step()
    assert_same_training(ours, theirs)


@pytest.mark.parametrize(
    ("options", "matrix", "vector"),
    [
        ({}, "exp_avg_sq last_grad", "exp_avg_sq"),
        (dict(mars_type="lion"), "last_grad", "exp_avg_sq"),
        (dict(mars_type="adamax", optimize_1d=True), "exp_inf last_grad", "exp_inf last_grad"),
        (dict(mars_type="muon", amsgrad=True), "last_grad", "exp_avg_sq max_exp_avg_sq"),
    ],
)
def test_only_what_the_rule_reads_is_allocated(options, matrix, vector):
    state = train(Mars(weights([(2, 2), (2,)]), **options), 1).state
    expected = [{"step", "exp_avg", *names.split()} for names in (matrix, vector)]
    assert [set(entry) for entry in state.values()] == expected


def test_sparse_gradients_are_refused_before_anything_moves():
    dense, table = torch.nn.Linear(3, 1), torch.nn.Embedding(5, 3, sparse=True)
    optimizer, before = Mars([dense.weight, table.weight]), dense.weight.clone()
    dense(table(torch.tensor([1]))).backward()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        optimizer.step()
    assert torch.equal(dense.weight, before)


@pytest.mark.parametrize("cls", [Mars, ShardedMars])
def test_help_shows_every_argument_and_an_unknown_one_is_named(cls):
    text = pydoc.plain(pydoc.render_doc(cls))
    assert all(f"{name}=" in text for name in defaults(_FunctionalMars) if name[0] not in "p_")
    with pytest.raises(TypeError, match="gama"):
        cls(weights(), gama=0.1)
