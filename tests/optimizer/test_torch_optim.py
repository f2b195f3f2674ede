"""What torch.optim.Adamax offers besides its rule."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from models import OPTIONS, Net
from models import train as train_model
from oracles import assert_near, assert_same_training, params_of, timm_optim
from tensors import gradients, train, weights
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

from dist_mars import Mars, ShardedMars

UNCORRECTED = dict(gamma=0.0, clip_threshold=None, optimize_1d=True)
AS_TORCH = {
    "Adam": dict(lr=1e-3, betas=(0.9, 0.999), decoupled_weight_decay=False),
    "Adamax": dict(lr=2e-3, betas=(0.9, 0.999), decoupled_weight_decay=False, mars_type="adamax"),
}


def torch_cases(name):
    cases = pytest.importorskip("torch.testing._internal.common_optimizers")
    return next(info for info in cases.optim_db if info.optim_cls.__name__ == name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("name", AS_TORCH)
def test_torchs_own_input_cases(name, dtype):
    info = torch_cases(name)
    # The CUDA list adds capturable and tensor rates; we take them on any device.
    for case in info.optim_inputs_func("cpu") + info.optim_inputs_func("cuda"):
        options = copy.deepcopy(case.kwargs)
        ours = Mars(weights(dtype=dtype), **UNCORRECTED, **AS_TORCH[name] | options)
        plain = {k: float(v) if k == "lr" else v for k, v in options.items() if k != "capturable"}
        if "betas" in plain:
            plain["betas"] = tuple(map(float, plain["betas"]))
        theirs = info.optim_cls(weights(dtype=dtype), **plain)
        assert_same_training(train(ours), train(theirs))


@pytest.mark.parametrize("name", AS_TORCH)
def test_torchs_own_error_cases(name):
    # We accept these: a rate or betas of any kind work with every kernel. A duplicate is an error.
    accepted = ("as a Tensor is not supported", "both floats or both Tensors", "duplicate")
    ran = 0
    for case in torch_cases(name).optim_error_inputs_func("cpu", torch.float32):
        given = case.optimizer_error_input
        if case.error_on.name != "CONSTRUCTION_ERROR" or any(
            a in case.error_regex for a in accepted
        ):
            continue
        assert given.kwargs.keys() <= inspect.signature(Mars).parameters.keys()
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        with expect(case.error_type, match=case.error_regex):
            Mars(weights() if given.params is None else given.params, **given.kwargs)
        ran += 1
    assert ran >= 5


def test_a_duplicate_parameter_is_refused():
    with pytest.raises(ValueError, match="twice"), pytest.warns(UserWarning):
        Mars(weights()[:1] * 2)


def test_a_tensor_rate_follows_a_scheduler(kernel):
    device, select = kernel
    ours = Mars(
        weights(device=device), torch.tensor([0.01], device=device), lr_1d_factor=0.5, **select
    )
    theirs = timm_optim().Mars(weights(), 0.01, lr_1d_factor=0.5)
    for optimizer in ours, theirs:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(optimizer, 1, step)
            scheduler.step()
    assert_same_training(ours, theirs)


def test_a_complex_tensor_is_its_real_and_imaginary_parts(kernel):
    device, select = kernel
    z = torch.randn(5, 3, dtype=torch.complex64, device=device)
    x = torch.view_as_real(z).cpu().clone()
    ours, theirs = Mars([z], caution=True, **select), timm_optim().Mars([x], caution=True)
    for step in range(4):
        (x.grad,) = gradients([x], step)
        z.grad = torch.view_as_complex(x.grad).to(device).conj_physical().conj()
        ours.step()
        theirs.step()
    assert_near(torch.view_as_real(z), x)
    assert_near(torch.view_as_real(ours.state[z]["exp_avg_sq"]), theirs.state[x]["exp_avg_sq"])


@pytest.mark.parametrize("norm", [0.2, 5.0])
@pytest.mark.parametrize(
    "options",
    [
        dict(weight_decay=0.1),
        dict(amsgrad=True, caution=True, max_grad_norm=1.0),
        dict(mars_type="adamax", weight_decay=0.1, decoupled_weight_decay=False),
    ],
)
def test_differentiable_passes_gradcheck(options, norm):
    def two_steps(p, g, m, last, lr, beta1, beta2, gamma, decay):
        params = [p.clone(), p[0].clone()]
        optimizer = Mars(
            params,
            lr,
            (beta1, beta2),
            gamma=gamma,
            differentiable=True,
            **options | {"weight_decay": decay},
        )
        optimizer.state[params[0]].update(step=3, exp_avg=m.clone(), last_grad=last.clone())
        for scale in 1, 2:
            params[0].grad, params[1].grad = g * scale + params[0] / 9, g[0] * scale
            optimizer.step()
        return *params, optimizer.state[params[0]]["exp_avg"]

    inputs = [torch.randn(2, 3, dtype=torch.float64) * norm / 3 for _ in range(4)]
    inputs += [torch.tensor(x, dtype=torch.float64) for x in (0.1, 0.9, 0.99, 0.3, 0.1)]
    assert torch.autograd.gradcheck(two_steps, [x.requires_grad_() for x in inputs])


def test_closures_names_groups_and_hooks():
    model, calls = torch.nn.Linear(2, 2), []
    optimizer = Mars([("weight", model.weight)])
    kinds = "step", "state_dict", "load_state_dict"
    for name in [f"{kind}_{when}" for kind in kinds for when in ("pre", "post")]:
        getattr(optimizer, f"register_{name}_hook")(lambda *args, name=name: calls.append(name))

    def closure():
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    optimizer.load_state_dict(optimizer.state_dict())
    assert (
        calls[:3] == ["step_pre", "step_post", "state_dict_pre"]
        and len(set(calls)) == len(calls) == 6
    )
    optimizer.add_param_group({"params": [("bias", model.bias)], "lr": 0.1})
    optimizer.step(closure)
    assert [entry["step"] for entry in optimizer.state.values()] == [2, 1]
    assert [group["param_names"] for group in optimizer.param_groups] == [["weight"], ["bias"]]


@pytest.mark.parametrize("cls", [Mars, ShardedMars])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_trains_on_by_itself(cls, clone):
    original = train(cls(weights()), 4)
    copied = train(clone(original), 5, 4)
    assert_same_training(copied, train(Mars(weights())), 0)
    assert_same_training(original, train(Mars(weights()), 4), 0)


def test_a_compiled_step_does_not_recompile():
    ours = Mars(weights())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(ours, 0.9)
    step = torch.compile(ours.step, backend="eager")
    theirs = timm_optim().Mars(weights())
    for i in range(9):
        for param, grad in zip(params_of(ours), gradients(params_of(ours), i)):
            param.grad = grad
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            step()
        scheduler.step()
        train(theirs, 1, i).param_groups[0]["lr"] *= 0.9
    assert_same_training(ours, theirs)


def test_make_fx_records_the_update():
    def step(weight, grad):
        weight.grad = grad
        Mars([weight], lr=0.1).step()
        return weight

    graph = make_fx(step)(torch.zeros(4, 4), torch.ones(4, 4))
    weight, grad = torch.randn(2, 4, 4)
    assert_near(graph(weight.clone(), grad), step(weight.clone(), grad))


def test_a_model_cast_or_moved_later_still_trains():
    model, alone = Net(channels_last=False), Net()
    ours, theirs = (
        Mars(model.parameters(), **OPTIONS),
        timm_optim().Mars(alone.parameters(), **OPTIONS),
    )
    changes = [model.double, lambda: model.conv.to(memory_format=torch.channels_last), model.float]
    for i, change in enumerate(changes):
        change()
        train_model(model, ours, 3, 3 * i, whole=True)
    assert_same_training(ours, train_model(alone, theirs, whole=True))
    train_model(model.bfloat16(), ours, 1, whole=True)
    assert ours.state[model.gain]["remainder"] != 0


def test_state_that_is_replaced_behind_our_back_is_used():
    ours, theirs = Mars(weights()), timm_optim().Mars(weights())
    for optimizer in ours, theirs:
        first, second = params_of(optimizer)[:2]
        train(optimizer, 2).state[first]["exp_avg"] = torch.ones(5, 7).T
        train(optimizer, 2, 2).state[second]["exp_avg"].data = torch.ones(33)
        train(optimizer, 2, 4).state.pop(first)
        train(optimizer, 2, 6)
    assert_same_training(ours, theirs)


def test_offloading_frees_the_memory():
    (p,) = params = weights([(9, 9)])
    optimizer = train(Mars(params), 2)
    old = [StorageWeakRef(t.untyped_storage()) for t in (p, *optimizer.state[p].values())]
    p.data = p.data.clone()
    assert old[0].expired()
    optimizer.state[p] = {name: value.clone() for name, value in optimizer.state[p].items()}
    assert all(storage.expired() for storage in old)
    assert_same_training(train(optimizer, 2, 2), train(Mars(weights([(9, 9)])), 4), 0)


def test_a_weight_transposed_in_its_own_memory_is_followed():
    ours, theirs = Mars(weights([(4, 4)])), timm_optim().Mars(weights([(4, 4)]))
    for optimizer in ours, theirs:
        (p,) = params_of(train(optimizer, 2))
        p.data = p.data.T
        train(optimizer, 2, 2)
    assert_same_training(ours, theirs)


def test_tensors_without_memory_of_their_own():
    (p,) = params = weights([(2, 2)])
    optimizer = Mars(params, lr=0.5, weight_decay=1.0)
    before = p.detach().clone()
    p.sgn().sum().backward()
    optimizer.step()
    assert torch.equal(p, before / 2)
    p.grad = torch.ones(2, 2)
    p.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        optimizer.step()
    with pytest.raises(ValueError, match="share their memory"):
        train(Mars([p, p.detach()]))


@pytest.mark.parametrize(
    "cut",
    [
        lambda m: (m, m[2:]),
        lambda m: (m[3:], m[:4]),
        lambda m: (m[:, :2], m[:, 2:], m[5, 3]),
        lambda m: (m[:, ::2], m[1, 1], m.t()[2]),
        lambda m: (m[0, :3], m.view(torch.bfloat16)[0, 5:]),
    ],
)
def test_parameters_that_overlap_are_refused(cut):
    memory = torch.ones(6, 4)
    params = list(map(torch.nn.Parameter, cut(memory)))
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="share their memory"):
        Mars(params).step()
    assert memory.eq(1).all()


def test_views_that_only_touch_or_interleave_are_trained():
    m = torch.randn(6, 4)
    views = m[0], m[1], m[2:, :2], m[2:, 2], m[2::2, 3], m[3::2, 3]
    ours, theirs = ([torch.nn.Parameter(f(v)) for v in views] for f in (torch.detach, torch.clone))
    optimizers = (
        Mars(ours, gamma=0, clip_threshold=None),
        torch.optim.Adam(theirs, 3e-3, (0.9, 0.99)),
    )
    for _ in range(3):
        for p, q in zip(ours, theirs):
            p.grad = q.grad = torch.randn(p.shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_state_made_in_inference_mode_can_be_trained():
    ours = Mars(weights(), torch.tensor(3e-3), foreach=True)
    rate = ours.param_groups[0]["lr"]
    with torch.inference_mode():
        ours.load_state_dict(ours.full_state_dict())
    assert ours.param_groups[0]["lr"] is rate
    assert_same_training(train(ours), train(Mars(weights())))


def test_what_a_cuda_graph_cannot_hold_is_refused(monkeypatch):
    ready, plain, cpu_rate = (
        train(Mars(weights(), lr, capturable=capturable), 1)
        for lr, capturable in [(0.1, True), (0.1, False), (torch.tensor(0.1), True)]
    )
    for module in "optimizer", "engine.step", "primitives.upload":
        monkeypatch.setattr(f"dist_mars.{module}.capturing", lambda device: True)
    for optimizer, message in [
        (Mars(weights(), capturable=True), "Take one step first"),
        (plain, "needs capturable=True"),
        (cpu_rate, "would freeze"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            train(optimizer, 1)
    tables = weakref.ref(train(ready, 1)._state.plan.kernels)
    ready.load_state_dict(ready.state_dict())
    assert tables() is not None
