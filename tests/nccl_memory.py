"""Prints the GPU memory that NCCL takes for each kind of collective, on two ranks."""

import os

import ranks
import torch
import torch.distributed as dist


def outside_torch():
    """Returns the MiB in use on this rank's GPU that torch's allocator does not hold."""
    torch.cuda.synchronize()
    dist.barrier()
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved()) / 2**20


def measure():
    sent, received = torch.zeros(2, 1 << 20, dtype=torch.uint8, device="cuda")
    before, group = outside_torch(), dist.new_group()
    for name, collective in {
        "a new group's all-reduce": lambda: dist.all_reduce(sent, group=group),
        "its first all-to-all": lambda: dist.all_to_all_single(received, sent, group=group),
    }.items():
        collective()
        before, added = (now := outside_torch()), now - before
        if dist.get_rank() == 0:
            shared = ", for both ranks on one card" * (torch.cuda.device_count() == 1)
            print(f"{name}: {added:.0f} MiB{shared}", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    ranks.run(2, measure, backend="nccl")
