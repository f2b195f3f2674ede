"""Mars inside torch's ZeroRedundancyOptimizer, for a script that has that already.

torchrun --standalone --nproc-per-node=2 examples/zero.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars

if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo")

model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
ddp = DistributedDataParallel(model.to(device))
opt = ZeroRedundancyOptimizer(ddp.parameters(), Mars, lr=0.01, weight_decay=0.01)

torch.manual_seed(dist.get_rank())
for step in range(1, 101):
    inputs = torch.randn(64, 16, device=device)
    loss = nn.functional.mse_loss(ddp(inputs), inputs[:, :1] - inputs[:, 1:2])
    loss.backward()
    # Each rank's Mars sees only some of the tensors, so the global clip is torch's.
    nn.utils.clip_grad_norm_(ddp.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    if step % 25 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
