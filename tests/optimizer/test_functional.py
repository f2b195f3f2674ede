import copy
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from oracles import assert_same_training, params_of, timm_optim
from tensors import gradients, train, weights
from torch import Tensor

from dist_mars import Mars, _FunctionalMars

needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")


class Holder(torch.nn.Module):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer = optimizer

    def forward(self, grads: list[Tensor | None], one_by_one: bool):
        if one_by_one:
            for i, param in enumerate(self.optimizer.param_group["params"]):
                self.optimizer.step_param(param, grads[i])
        else:
            self.optimizer.step(grads)
        return self.optimizer.state, self.optimizer.skipped_steps


def script(thing):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(thing)


def test_step_and_step_param_match_timm():
    theirs = train(timm_optim().Mars(weights(), weight_decay=0.1))
    assert_same_training(train(_FunctionalMars(weights(), weight_decay=0.1)), theirs)
    params, ours = weights(), _FunctionalMars([], weight_decay=0.1, _allow_empty_param_list=True)
    for step in range(9):
        for param, grad in zip(params, gradients(params, step)):
            ours.step_param(param, None)
            ours.step_param(param, grad)
    ours.param_group["params"] = params
    assert_same_training(ours, theirs)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_of_one_that_has_stepped_trains_on_by_itself(clone):
    original = train(_FunctionalMars(weights()), 4)
    assert_same_training(train(clone(original), 5, 4), train(Mars(weights())), 0)
    assert_same_training(original, train(Mars(weights()), 4), 0)


def test_without_correction_it_is_functional_adam():
    from torch.distributed.optim import _FunctionalAdam

    shared = dict(lr=1e-2, betas=(0.9, 0.99), weight_decay=0.1)
    plain = dict(gamma=0, clip_threshold=None, optimize_1d=True, decoupled_weight_decay=False)
    ours, theirs = (
        _FunctionalMars(weights(), **shared, **plain),
        _FunctionalAdam(weights(), **shared),
    )
    for optimizer in ours, theirs:
        train(optimizer, 4).defaults["lr"] = 3e-2
        train(optimizer, 5, start=4)
    assert_same_training(ours, theirs)


def test_it_has_the_attributes_of_functional_adam():
    from torch.distributed.optim import _FunctionalAdam

    ours = _FunctionalMars(weights(), amsgrad=True)
    assert all(hasattr(ours, name) for name in vars(_FunctionalAdam(weights())))
    assert (ours.amsgrad, ours.maximize, ours.foreach, ours.fused) == (True, False, None, None)
    ours.maximize = True
    assert_same_training(train(ours), train(Mars(weights(), amsgrad=True, maximize=True)), 0)


@needs_script
@pytest.mark.parametrize(
    ("dtype", "one_by_one", "options"),
    [
        (torch.float32, False, dict(max_grad_norm=2.0, amsgrad=True, weight_decay=0.1)),
        (torch.float32, True, dict(mars_type="adamax", caution=True, skip_nonfinite=True)),
        (torch.bfloat16, False, dict(mars_type="lion", state_dtype=torch.bfloat16)),
        (torch.float16, True, dict(mars_type="muon")),
        (torch.complex64, False, {}),
    ],
)
def test_it_steps_inside_a_scripted_module(dtype, one_by_one, options):
    ours = _FunctionalMars(weights(dtype=dtype), **options)
    module = script(Holder(ours))
    for step in range(9):
        ours.state, skipped = module(gradients(params_of(ours), step), one_by_one)
    assert skipped == 0
    assert_same_training(ours, train(Mars(weights(dtype=dtype), foreach=False, **options)), 0)


@pytest.mark.slow
@needs_script
def test_the_class_itself_can_be_scripted_from_anywhere():
    code = "import torch, dist_mars; print(torch.jit.script(dist_mars._FunctionalMars).__name__)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "_FunctionalMars", done.stderr


@needs_script
def test_it_can_be_built_inside_torchscript():
    def once(p: Tensor, g: Tensor | None):
        _FunctionalMars([p], lr=0.5, mars_type="lion").step([g])

    p = torch.zeros(2, 2)
    script(once)(p, torch.ones(2, 2))
    assert (p == -0.5).all()


@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=needs_script)])
def test_bad_gradients_are_named(scripted):
    module = Holder(_FunctionalMars(weights([(2, 3)]), max_grad_norm=1.0))
    module = script(module) if scripted else module
    for grads, one_by_one, message in [
        ([torch.ones(2, 3).to_sparse()], False, "sparse gradients"),
        ([torch.ones(3, 2)], False, "shape"),
        ([], False, "0 gradients for 1 parameters"),
        ([torch.ones(2, 3)], True, "max_grad_norm needs all gradients"),
    ]:
        with pytest.raises(Exception, match=message):
            module(grads, one_by_one)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="empty parameter list"):
        _FunctionalMars([])
    with pytest.raises(ValueError, match="learning rate: -1"):
        _FunctionalMars(weights(), lr=-1)
