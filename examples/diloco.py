"""torchft's DiLoCo around ShardedMars: replicas train apart, and sync every 30 steps.

python examples/diloco.py

It starts torchft's lighthouse, and two replicas of two CPU ranks on this machine. On a cluster, run
`torchft_lighthouse` once, and `train` under one torchrun for each replica.
"""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

from dist_mars import ShardedMars

HOST, RANKS, TIMEOUT = "127.0.0.1", 2, timedelta(seconds=60)


def train(replica, rank, store_port, lighthouse, syncs=3, sync_every=30):
    store = dist.TCPStore(HOST, store_port, RANKS, rank == 0)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS
    )  # this replica's ranks
    torch.manual_seed(0)  # all replicas must start from the same weights
    blocks = [nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(100, 32), *blocks, nn.Linear(32, 100))
    ddp = nn.parallel.DistributedDataParallel(model)
    opt = ShardedMars.for_model(ddp, lr=0.016)
    opt.register_ddp(ddp)

    def state():  # each rank sends its shard to its peer in a replica that has come back
        return {"model": model.state_dict(), "optimizer": opt.shard_state_dict()}

    def load(saved):
        model.load_state_dict(saved["model"])
        opt.load_state_dict(saved["optimizer"])

    group = ProcessGroupGloo(TIMEOUT)
    manager = Manager(
        group, load, state, min_replica_size=1, use_async_quorum=False,
        init_sync=False,  # under DDP, torchft's default gives one replica's ranks different weights
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
        rank=rank, world_size=RANKS, store_addr=HOST, store_port=store_port, hostname=HOST,
        lighthouse_addr=lighthouse, replica_id=f"replica{replica}",
    )  # fmt: skip
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.6, nesterov=True)
    torch.manual_seed(replica * RANKS + rank)
    with DiLoCo(manager, [model], opt, outer, sync_every=sync_every, pin_memory=False):
        while (sync := manager.current_step()) < syncs:
            tokens = torch.randint(100, (8, 16))
            loss = nn.functional.cross_entropy(ddp(tokens).transpose(1, 2), tokens * 7 % 100)
            loss.backward()
            opt.step()
            opt.zero_grad()
            if manager.current_step() > sync and replica == rank == 0:
                print(f"sync {manager.current_step()}: loss {loss.item():.4f}", flush=True)
    dist.barrier()
    manager.shutdown()
    return model


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def main(number, store_ports, lighthouse):
    torch.set_num_threads(1)
    train(number // RANKS, number % RANKS, store_ports[number // RANKS], lighthouse)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # With min_replicas=1, the others would go on without a replica that is lost.
    server = LighthouseServer(bind=f"{HOST}:{(port := free_port())}", min_replicas=2)
    arguments = [free_port(), free_port()], f"http://{HOST}:{port}"
    torch.multiprocessing.spawn(main, arguments, 2 * RANKS)
    server.shutdown()
