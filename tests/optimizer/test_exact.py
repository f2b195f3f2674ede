"""exact=True, against timm with its last_grad set by hand."""

import copy
import gc
import itertools

import pytest
import torch
from models import MODES, OPTIONS, Net, batch, loss_of, parallel, sharded
from oracles import assert_same_training, timm_optim

from dist_mars import Mars
from dist_mars.comm import p2p

STRONG = OPTIONS | dict(gamma=1.0)


def train(model, optimizer, steps=6, start=0, whole=False):
    for step in range(start, start + steps):
        with torch.no_grad():  # a validation pass, which leaves FSDP2's root gathered
            model(batch(step, whole=whole)[0])
        optimizer.step(lambda step=step: loss_of(model, *batch(step, whole=whole), step).backward())
    return optimizer


def by_hand(model, clip=float("inf")):
    optimizer, previous = timm_optim().Mars(model.parameters(), **STRONG), copy.deepcopy(model)
    for step in range(6):
        for net in previous, model:
            net.zero_grad()
            loss_of(net, *batch(step, whole=True), step).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), clip)
        for p, before in zip(model.parameters(), previous.parameters()):
            if p in optimizer.state:
                optimizer.state[p]["last_grad"] = before.grad.clone()
        previous.load_state_dict(model.state_dict())
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("clip", [None, 2.0])
def test_it_uses_the_gradient_at_the_previous_weights(kernel, clip):
    device, select = kernel
    model = Net().to(device)
    ours = train(
        model,
        Mars(model.parameters(), **STRONG, exact=True, max_grad_norm=clip, **select),
        whole=True,
    )
    assert_same_training(ours, by_hand(Net(), clip or float("inf")))
    assert set(ours.state[model.first.weight]) == {"step", "exp_avg", "exp_avg_sq", "prev_param"}


def test_both_evaluations_see_the_same_dropout_and_the_loss_is_the_present_one():
    p, masks = torch.ones(4, 4, requires_grad=True), []
    optimizer = Mars([p], exact=True)

    def closure():
        masks.append(torch.rand(4, 4))
        loss = (p * masks[-1]).sum()
        loss.backward()
        return loss

    for _ in range(2):
        present = p.detach().clone()
        assert optimizer.step(closure) == (present * masks[-1]).sum()
    assert [torch.equal(a, b) for a, b in itertools.pairwise(masks)] == [True, False, True]
    with pytest.raises(ValueError, match=r"needs step\(closure\)"):
        optimizer.step()


def interrupted(model, optimizer, whole):
    """Failures in either evaluation, a skipped step and a reload leave no trace."""
    train(model, optimizer, 3, whole=whole)
    for failing in 0, 1:
        outcomes = iter([failing, 0])

        def closure(outcomes=outcomes):
            loss_of(model, *batch(7, whole=whole), 7).div(1 / next(outcomes)).backward()

        with pytest.raises(ZeroDivisionError):
            optimizer.step(closure)
    optimizer.step(lambda: (loss_of(model, *batch(7, whole=whole), 7) * float("inf")).backward())
    stored = optimizer.full_state_dict()
    optimizer.state.clear()
    optimizer.load_state_dict(stored)
    return train(model, optimizer, 3, 3, whole=whole)


def test_interruptions_leave_no_trace():
    model = Net()
    optimizer = Mars(model.parameters(), **STRONG, exact=True, skip_nonfinite=True)
    assert_same_training(interrupted(model, optimizer, whole=True), by_hand(Net()))


@pytest.mark.ranks(3)
def test_sharded_equals_one_process():
    options = STRONG | dict(exact=True, max_grad_norm=2.0, skip_nonfinite=True)
    p2p.SMALLEST_BYTES = 100  # some weights are stepped in place, and some in a copy
    for mode in *MODES[:2], "overlapped":
        assert_same_training(
            interrupted(*sharded(mode, **options), whole=False), by_hand(Net(), 2.0)
        )
    model, alone, _ = parallel("fsdp2")
    gc.freeze()  # which hides the modules from a search
    assert_same_training(train(model, Mars(model.parameters(), **options)), by_hand(alone, 2.0))


@pytest.mark.slow
def test_lightnings_accumulation_is_refused(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, _):
            return loss_of(self.net, *batch(self.global_step, whole=True), self.global_step)

        def configure_optimizers(self):
            return Mars(self.parameters(), **STRONG, exact=True)

    def fit(accumulate):
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=6, accumulate_grad_batches=accumulate, barebones=True,
            default_root_dir=tmp_path,
        )  # fmt: skip
        trainer.fit(Module(), torch.utils.data.DataLoader(range(12)))
        return trainer.optimizers[0]

    assert_same_training(fit(1), by_hand(Net()))
    with pytest.raises(ValueError, match=r"exact=True .* accumulat"):
        fit(2)


def test_switched_on_later_and_under_autocast_it_sees_the_right_weights():
    layer, seen = torch.nn.Linear(2, 1, bias=False), []
    optimizer = Mars(layer.parameters(), lr=0.5)

    def closure():
        seen.append(layer(torch.eye(2)))
        seen[-1].sum().backward()

    optimizer.step(closure)
    optimizer.param_groups[0]["exact"] = True
    history = [layer.weight.detach().T.bfloat16()]
    for _ in range(2):
        history.append(layer.weight.detach().T.bfloat16())
        with torch.autocast("cpu"):
            optimizer.step(closure)
        assert all(map(torch.equal, seen[-2:], history[-2:]))
