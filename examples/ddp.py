"""A plain DDP loop with the recipe and compression. It saves, and a second run goes on from there.

torchrun --standalone --nproc-per-node=2 examples/ddp.py
torchrun --standalone --nproc-per-node=3 examples/ddp.py --steps=100
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dist_mars import ShardedMars

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--checkpoint", type=Path, default=Path("runs/ddp.pt"))
args = parser.parse_args()

if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo")
rank = dist.get_rank()

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 100))
ddp = DistributedDataParallel(model.to(device))

opt = ShardedMars.for_model(ddp, lr=0.016)
opt.register_ddp(ddp, compress=True)

warm_up = torch.optim.lr_scheduler.LinearLR(opt, start_factor=0.1, total_iters=10)
done = 0
if args.checkpoint.exists():  # on every rank; each keeps only its shard of the state
    saved = torch.load(args.checkpoint, map_location="cpu", mmap=True)
    model.load_state_dict(saved["model"])
    opt.load_state_dict(saved["optimizer"])
    warm_up.load_state_dict(saved["warm_up"])
    done = saved["step"]
if rank == 0:
    print(opt.summary())

for step in range(done + 1, args.steps + 1):
    torch.manual_seed(step * dist.get_world_size() + rank)
    tokens = torch.randint(100, (64,), device=device)
    loss = nn.functional.cross_entropy(ddp(tokens), tokens * 7 % 100)
    loss.backward()
    opt.step()  # clips too
    opt.zero_grad()
    warm_up.step()

    if step % 25 == 0 or step == args.steps:
        state = opt.full_state_dict(to=0)  # on every rank
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")
            saved = {"model": model.state_dict(), "optimizer": state, "step": step}
            args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
            partial = args.checkpoint.with_suffix(".partial")  # a crash spares the old file
            torch.save(saved | {"warm_up": warm_up.state_dict()}, partial)
            partial.replace(args.checkpoint)

dist.destroy_process_group()
