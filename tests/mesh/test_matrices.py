"""The matrix types on several ranks."""

from collections import Counter
from unittest import mock

import pytest
import ranks
import tensors
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import ALL_MODES, OPTIONS, Given, Net, parallel, sharded, train
from oracles import assert_near, assert_same_movement, assert_same_state, params_of
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

from dist_mars import Mars, ShardedMars
from dist_mars.algorithm import preconditioners

# On three ranks these split by rows, by columns, by experts and by a kernel's dimension.
LAYOUTS = [
    ((20, 9), dict(split_sizes=[12, 4, 4])),
    ((20, 9), dict(split_sizes=[12, 4, 4])),
    ((7, 18), dict(split_sizes=6, split_dim=1, transposed=True)),
    ((50, 402), dict(split_sizes=[30, 20], transposed=True)),
    ((50, 402), dict(split_sizes=[300, 102], split_dim=1)),
    ((2, 10, 6), dict(stacked=True, split_sizes=5)),
    ((4, 66, 70), dict(stacked=True, split_sizes=35, split_dim=1)),
    ((2, 2, 50, 84), dict(stacked=True)),
    ((4, 5, 30, 30), dict(split_sizes=2)),
    ((4, 5, 30, 30), dict(split_sizes=[4000, 500], split_dim=1)),
    ((1, 5), {}),
    ((5,), {}),
]
SHAPES = [shape for shape, _ in LAYOUTS]
NORMUON = OPTIONS | dict(mars_type="normuon", cautious_decay=True, skip_nonfinite=True)


def grouped(params):
    return [{"params": [p], **options} for p, (_, options) in zip(params, LAYOUTS)]


def exact_gradients(step):
    """They survive being averaged over three ranks."""
    generator = torch.Generator().manual_seed(step)
    return [
        torch.randint(-9, 10, shape, generator=generator) * 3 / 2 ** (5 + 4 * (step % 2))
        for shape in SHAPES
    ]


def feed(model, optimizer, steps, start=0):
    for step in range(start, start + steps):
        model(*exact_gradients(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def assert_as_one_process(ours, steps):
    model = Given(*tensors.weights(SHAPES))
    theirs = feed(model, Mars(grouped(model.parameters()), **NORMUON), steps)
    assert_same_movement(ours, theirs, tensors.weights(SHAPES), 0.01)
    for p, q in zip(params_of(ours), params_of(theirs)):
        assert_same_state(ours.state[p], theirs.state[q])
        if q.dim() > 1:
            assert_near(ours.state[p]["row_sq"], theirs.state[q]["row_sq"], 0.01)


def build(mode):
    model = Given(*tensors.weights(SHAPES))
    return sharded(mode, model, grouped(model.parameters()), **NORMUON)


def every_mode(folder):
    for mode in ALL_MODES:
        model, ours = build(mode)
        assert_as_one_process(feed(model, ours, 3), 3)
    dims = [ours.state[p]["exp_avg"].placements[0].dim for p in params_of(ours)]
    assert dims == [0, 0, 0, 1, 1, 0, 1, 3, 2, 2, 1, 0]
    weights, state = helpers.get_state_dict(model, ours)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def resume(folder):
    model, ours = build("hook")
    weights, state = helpers.get_state_dict(model, ours)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    helpers.set_state_dict(model, ours, model_state_dict=weights, optim_state_dict=state)
    ours.load_state_dict(ours.full_state_dict())
    assert_as_one_process(feed(model, ours, 2, 3), 5)


@pytest.mark.slow
def test_parts_and_experts_in_every_mode_and_through_a_checkpoint(tmp_path):
    ranks.run(3, every_mode, tmp_path)
    ranks.run(2, resume, tmp_path)


@pytest.mark.ranks(4)
def test_parts_and_experts_on_a_mesh_of_two_dimensions():
    mesh = init_device_mesh("cpu", (2, 2))
    for dims in (None, 0), (0, -1), (0, -2), (-1, -2), (0, 0):
        params = []
        for weight in tensors.weights(SHAPES):
            placements = [Replicate() if d is None else Shard(d % weight.dim()) for d in dims]
            params.append(torch.nn.Parameter(distribute_tensor(weight.detach(), mesh, placements)))
        ours = Mars(grouped(params), **NORMUON)
        for step in range(2):
            for p, grad in zip(params, exact_gradients(step)):
                p.grad = distribute_tensor(grad, mesh, p.placements, src_data_rank=None)
            ours.step()
        assert_as_one_process(ours, 2)


def real_model(kind):
    options = OPTIONS | dict(mars_type="normuon", caution=kind == "in backward")
    if kind in ALL_MODES:
        unused = dict(find_unused_parameters=True)
        model, ours = sharded(kind, Net(unused=True), ddp=unused, **options)
        alone, data = Net(unused=True), {}
    else:
        model, alone, data = parallel(kind)
        ours = Mars(model.parameters(), **options)
    start = [p.detach().clone() for p in alone.parameters()]
    theirs = train(alone, Mars(alone.parameters(), **options), 4, whole=True)
    assert_same_movement(train(model, ours, 4, **data), theirs, start)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "world"),
    [("hook", 3), ("in backward", 3), ("fsdp2", 3), ("hsdp", 4), ("fsdp2 and tp", 4), ("tp", 2)],
)
def test_a_model_trains_as_in_one_process(kind, world):
    ranks.run(world, real_model, kind)


def watched_step(optimizer, step):
    """The stacks that this rank orthogonalised, and the elements that it sent for that."""
    with (
        mock.patch.object(
            preconditioners, "orthogonalize", wraps=preconditioners.orthogonalize
        ) as stacks,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
    ):
        step(optimizer)
    sent = [
        call.args[1].numel()
        for call in exchanges.call_args_list
        if call.args[1].dtype == torch.bfloat16
    ]
    return [tuple(call.args[0].shape) for call in stacks.call_args_list], sent


@pytest.mark.ranks(2)
def test_each_matrix_is_done_once_and_equal_ones_share_every_operation():
    def work(shapes, **options):
        optimizer = ShardedMars(tensors.weights(shapes), mars_type="muon", **options)
        return watched_step(optimizer, lambda o: tensors.train(o, 1))

    seen, sent = work([(60, 60), *[(20, 30)] * 6, (2, 130, 70)])
    assert seen == [[(1, 60, 60)], [(6, 20, 30), (1, 2, 9100)]][dist.get_rank()]
    assert len(sent) == 2
    assert work([(40, 10)], split_sizes=10)[0] == [(1, 10, 10)] * 2
    assert work([(6, 8, 8)], stacked=True) == ([(3, 8, 8)], [])
    assert work([(3, 80, 80)], stacked=True)[0] == [(2 - dist.get_rank(), 80, 80)]

    # Stepping in backward, each of these is a bucket of its own.
    model, optimizer = sharded(
        "in backward", Given(*tensors.weights([(9, 9)] * 4)), mars_type="muon"
    )
    seen, _ = watched_step(optimizer, lambda o: (model(*torch.ones(4, 9, 9)).backward(), o.step()))
    assert seen == [(2, 9, 9)]

    def operations(layers):
        ddp = DistributedDataParallel(Given(*tensors.weights([(12, 4), (6, 8)] * layers)))
        groups = [{"params": [p], "lr": 0.01 / (i + 1)} for i, p in enumerate(ddp.parameters())]
        optimizer = ShardedMars(groups, split_sizes=6, **NORMUON)
        for _ in range(2):
            ddp(*map(torch.ones_like, ddp.parameters())).backward()
            with profile() as recorded:
                optimizer.step()
        (step,) = [e for e in recorded.events() if e.name.startswith("Optimizer.step")]
        views = "narrow", "slice", "as_strided", "detach"
        return Counter(c.name for c in step.cpu_children if not c.name.endswith(views))

    assert operations(4) == operations(16)
