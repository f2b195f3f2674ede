import pytest
import torch
import torch.distributed as dist
from models import MODES, OPTIONS, Net, batch, loss_of, parallel, sharded, timm_run, train
from oracles import assert_same_training, params_of, timm_optim
from tensors import weights
from torch.amp import GradScaler
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars


def scaled_run(model, optimizer, whole=False, unscale=False):
    """The scale changes at every step, and before step 4 the last rank alone overflows."""
    scaler = GradScaler("cpu", init_scale=64.0, growth_interval=1)
    overflows = whole or dist.get_rank() == dist.get_world_size() - 1
    for attempt, step in enumerate([0, 1, 2, 3, 4, 4, 5, 6, 7, 8]):
        loss = loss_of(model, *batch(step, whole=whole), step)
        if attempt == 4 and overflows:
            loss = loss * float("inf")
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 64 * 2**8
    return optimizer


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_the_scale_changes_nothing(fused, unscale):
    model = Net()
    optimizer = Mars(model.parameters(), **OPTIONS, fused=fused, max_grad_norm=2.0)
    assert_same_training(scaled_run(model, optimizer, True, unscale), timm_run(clip=2.0))


def test_fp16_weights_can_be_scaled():
    (p,), scaler = weights([(2, 2)], torch.float16), GradScaler("cpu")
    optimizer = Mars([p])
    scaler.scale(p.float().sum() * 2.0**-30).backward()  # zero in fp16, unless scaled
    scaler.step(optimizer)
    assert (optimizer.state[p]["last_grad"] == 2.0**-30).all()


@pytest.mark.ranks(2)
def test_an_overflow_on_one_rank_is_skipped_by_all():
    expected = timm_run(clip=2.0)
    for mode in MODES[:2]:
        assert_same_training(scaled_run(*sharded(mode, max_grad_norm=2.0)), expected)
    for fused in None, True:
        model, alone, _ = parallel("fsdp2")
        optimizer = Mars(model.parameters(), **OPTIONS, fused=fused)
        assert_same_training(scaled_run(model, optimizer), timm_run(alone))
    with pytest.raises(RuntimeError, match=r"GradScaler.*step_in_backward=False"):
        scaled_run(*sharded("in backward"))
    assert_same_training(scaled_run(*sharded("hook", max_grad_norm=2.0), unscale=True), expected)


@pytest.mark.ranks(3)
def test_skip_nonfinite_leaves_no_trace_on_any_rank():
    """It lies in the last rank's rows of one tensor, and comes from the first rank's batch."""

    def poison(grad):
        grad = grad.clone()
        grad[-1, -1] = float("inf") if dist.get_rank() == 0 else grad[-1, -1]
        return grad

    ddp = DistributedDataParallel(Net())
    cases = [(ddp, Mars(ddp.parameters(), **OPTIONS, skip_nonfinite=True), None)]
    cases += [(*sharded(mode, skip_nonfinite=True), None) for mode in MODES]
    cases += [(*sharded(mode, skip_nonfinite=True, max_grad_norm=2.0), 2.0) for mode in MODES[:2]]
    for model, ours, clip in cases:
        train(model, ours, 4)
        with model.module.first.weight.register_hook(poison):
            train(model, ours, 1, 4)
        alone = Net()
        theirs = train(
            alone, timm_optim().Mars(alone.parameters(), **OPTIONS), 4, whole=True, clip=clip
        )
        if clip is None:
            loss_of(alone, *batch(4, whole=True), 4).backward()
            alone.first.weight.grad = None
            theirs.step()
            theirs.zero_grad()
        train(alone, theirs, 4, 5, whole=True, clip=clip)
        assert_same_training(train(model, ours, 4, 5), theirs)
        assert ours.skipped_steps == 1

    model, alone, _ = parallel("fsdp2")
    ours = train(
        model, Mars(model.parameters(), **OPTIONS, skip_nonfinite=True, max_grad_norm=2.0), 4
    )
    loss_of(model, *batch(4), 4).backward()
    if dist.get_rank() == 1:
        params_of(ours)[3].grad.to_local()[0] = float("nan")
    ours.step()
    ours.zero_grad()
    assert_same_training(train(model, ours, 5, 4), timm_run(alone, clip=2.0))


class OwnScaler(GradScaler):
    def step(self, optimizer):
        """Like torch's, but none of torch's functions calls the optimizer."""
        self.unscale_(optimizer)
        optimizer.grad_scale = None
        optimizer.found_inf = sum(self._found_inf_per_device(optimizer).values())
        optimizer.step()


@pytest.mark.ranks(2, group_timeout=10)
@pytest.mark.parametrize(
    "cls, fused, clip",
    [(GradScaler, None, 0), (GradScaler, True, 0), (GradScaler, None, 1), (OwnScaler, None, 0)],
)
def test_every_rank_lowers_its_scale_where_torch_looks_only_at_the_first_placement(
    cls, fused, clip
):
    mesh = init_device_mesh("cpu", (2,))
    params = [distribute_tensor(torch.ones(4, 4), mesh, [p]) for p in (Replicate(), Shard(0))]
    optimizer = Mars(map(torch.nn.Parameter, params), fused=fused)
    scaler = cls("cpu", init_scale=4.0)
    scaler.scale(torch.ones(()))
    for param in params_of(optimizer):
        param.grad = torch.ones_like(param)
    param.grad.to_local()[0, 0] = float("inf") if dist.get_rank() else 1
    if clip:  # after which only the scaler knows of the overflow
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_value_(params_of(optimizer), clip)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    # Lightning asks too, under bf16 as well, and refuses to clip if the answer is yes.
    assert optimizer._step_supports_amp_scaling == bool(fused)
    assert all((param.to_local() == 1).all() for param in params_of(optimizer))
