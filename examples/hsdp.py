"""HSDP with a replica in each node, between which the gradients travel in 8 bits.

torchrun --standalone --nproc-per-node=2 examples/hsdp.py

On one node, as here, it makes two replicas.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_mars import Mars

if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo")
replicas = max(dist.get_world_size() // int(os.environ["LOCAL_WORLD_SIZE"]), 2)
shape = replicas, dist.get_world_size() // replicas
mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))

torch.manual_seed(0)
blocks = [nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True) for _ in range(2)]
model = nn.Sequential(nn.Embedding(100, 64), *blocks, nn.Linear(64, 100))
for module in *blocks, model:
    fully_shard(module, mesh=mesh)

opt = Mars.for_model(model, lr=0.016)  # after fully_shard
opt.register_fsdp(model, compress=True)

torch.manual_seed(dist.get_rank())
for step in range(1, 31):
    tokens = torch.randint(100, (8, 16), device=device)
    loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens * 7 % 100)
    loss.backward()
    opt.step()
    opt.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}, gradient norm {opt.grad_norm:.3f}")

if dist.get_rank() == 0:
    print(opt.summary())
dist.destroy_process_group()
