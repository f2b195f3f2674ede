"""A small model with every awkward kind of parameter, and loops that train it."""

import contextlib

import torch
import torch.distributed as dist
from oracles import assert_near, assert_same_state, params_of, timm_optim
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars
from dist_mars.algorithm.precision import master_weight

MODES = ["no hook", "hook", "in backward"]
HOOKS = {
    "hook": {},
    "in backward": dict(step_in_backward=True),
    "whole grads": dict(shard_grads=False),
    "overlapped": dict(overlap_gather=True),
    "in backward, whole, overlapped": dict(
        step_in_backward=True, shard_grads=False, overlap_gather=True
    ),
}
ALL_MODES = ["no hook", *HOOKS]
BATCH = 12
# Gradient norms on both sides of the clip.
LOSS_SCALES = [0.3, 20.0, 1.0, 0.1, 40.0, 3.0, 0.5, 10.0, 2.0]
OPTIONS = dict(lr=1e-2, weight_decay=0.1, gamma=0.1, eps=1e-4)


class Net(nn.Module):
    """Tied, frozen, channels_last, scalar and one-row parameters; no size divides evenly."""

    def __init__(self, unused=False, channels_last=True, scalar=True):
        super().__init__()
        torch.manual_seed(1)
        self.conv = nn.Conv2d(2, 5, 2)
        if channels_last:
            self.conv.to(memory_format=torch.channels_last)
        self.first = nn.Linear(20, 7)
        self.tied = nn.Linear(7, 7)
        self.twin = nn.Linear(7, 7)
        self.twin.weight = self.tied.weight
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.last = nn.Linear(7, 1)
        self.gain = nn.Parameter(torch.full(() if scalar else (1,), 1.5))
        self.unused = nn.Linear(3, 3) if unused else None

    def forward(self, x):
        x = self.first(self.conv(x.to(self.conv.weight)).tanh().flatten(1)).tanh()
        return self.last(self.frozen(self.twin(self.tied(x).tanh()))) * self.gain


def batch(step, group=None, whole=False):
    generator = torch.Generator().manual_seed(step)
    x, y = (
        torch.randn(BATCH, 2, 3, 3, generator=generator),
        torch.randn(BATCH, 1, generator=generator),
    )
    if whole:
        return x, y
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    return x.chunk(ranks)[rank], y.chunk(ranks)[rank]


def loss_of(model, x, y, step):
    output = model(x)
    return (output - y.to(output)).square().mean() * LOSS_SCALES[step % len(LOSS_SCALES)]


def train(
    model, optimizer, steps=9, start=0, *, whole=False, group=None, scheduler=None, micro=1,
    set_to_none=True, clip=None,
):  # fmt: skip
    for step in range(start, start + steps):
        x, y = batch(step, group, whole)
        for i, part in enumerate(zip(x.chunk(micro), y.chunk(micro))):
            with model.no_sync() if i < micro - 1 else contextlib.nullcontext():
                (loss_of(model, *part, step) / micro).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        if scheduler is not None:
            scheduler.step()
    return optimizer


def timm_run(model=None, steps=9, clip=None, **options):
    """timm's Mars in one process, on the whole batch."""
    model = model or Net()
    optimizer = timm_optim().Mars(model.parameters(), **OPTIONS | options)
    return train(model, optimizer, steps, whole=True, clip=clip)


def sharded(mode, model=None, params=None, ddp=None, reduce_dtype=None, group=None, **options):
    """DDP with buckets of a few tensors each, and a ShardedMars in `mode`."""
    model = model or Net()
    model = DistributedDataParallel(model, bucket_cap_mb=2e-4, process_group=group, **ddp or {})
    optimizer = ShardedMars(params or model.parameters(), **OPTIONS | options, process_group=group)
    if mode != "no hook":
        optimizer.register_ddp(model, **HOOKS[mode], reduce_dtype=reduce_dtype)
    return model, optimizer


def mlp():
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(18, 12), nn.Tanh(), nn.Linear(12, 5), nn.Linear(5, 1)
    )


def parallel(name, **net):
    """A model with DTensor parameters, its plain twin, and how `train` must split the batch."""
    world = dist.get_world_size()
    if "tp" not in name:
        shape, names = ((world,), ("dp",)) if name == "fsdp2" else ((2, world // 2), ("copy", "dp"))
        model, alone = (Net(channels_last=False, scalar=False, **net) for _ in range(2))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model.first, mesh=mesh)
        return fully_shard(model, mesh=mesh), alone, {}
    mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "tp"))
    # The last layer stays plain under tensor parallelism alone.
    model = parallelize_module(mlp(), mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    if name == "tp":
        return model, mlp(), dict(whole=True)
    return fully_shard(model, mesh=mesh["dp"]), mlp(), dict(group=mesh.get_group("dp"))


class Given(nn.Module):
    """The gradient of each parameter is the input."""

    def __init__(self, *params):
        super().__init__()
        self.params = nn.ParameterList(params)

    def forward(self, *grads):
        return sum((p * g.to(p.dtype)).real.sum() for p, g in zip(self.params, grads))


def mixed_dtypes_and_splits(mode, device="cpu"):
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.float64, torch.complex64]
    shapes = [(5, 3), (1, 131, 129), (4,), (5, 60, 60), (3, 2)]
    models = [
        Given(*(torch.ones(s, dtype=d, device=device) for s, d in zip(shapes, dtypes)))
        for _ in range(2)
    ]
    (ddp, ours), theirs = sharded(mode, models[0]), Mars(models[1].parameters(), **OPTIONS)
    for _ in range(4):
        # Multiples of 3 / 32 are exact in bf16, also once divided among the ranks.
        grads = [torch.randint(-5, 6, shape).to(device) * 3 / 32 for shape in shapes]
        for model, optimizer in (ddp, ours), (models[1], theirs):
            model(*grads).backward()
            optimizer.step()
            optimizer.zero_grad()
    state = ours.full_state_dict()["state"]
    for i, (p, q) in enumerate(zip(params_of(ours), params_of(theirs))):
        assert_same_state(state[i], theirs.state[q])
        expected = master_weight(q.detach(), theirs.state[q].get("remainder"))
        assert_near(master_weight(p.detach().cpu(), state[i].get("remainder")), expected)
    if dist.get_world_size() > 1:
        assert ours.state[params_of(ours)[3]]["exp_avg"].placements == (Shard(1),)
