"""Trains a small GPT on two nodes with a slow link: under DDP, with compression, and with DiLoCo.

It needs torchft, and Linux with iproute2.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dist_mars import Mars, ShardedMars
from dist_mars.bench import link, report, timing
from dist_mars.bench.ranks import on_new_ranks
from dist_mars.bench.timing import settle
from dist_mars.train.data.sources import stdlib_files
from dist_mars.train.models.gpt import GPT
from dist_mars.train.settings.schema import GPTConfig

WAYS = "DDP", "compress=True", "DiLoCo"
LENGTH, SEQUENCES = 64, 8  # on each rank


def loss_on(model: nn.Module, text: Tensor, count: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(text) - LENGTH, (count, 1), generator=generator)
    rows = text[starts + torch.arange(LENGTH + 1)].long()
    return nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


@contextlib.contextmanager
def diloco(model: nn.Module, optimizer: Mars, sync_every: int) -> Iterator[None]:
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    host, lighthouse = link.address(dist.get_rank()), f"{link.address(0)}:29510"
    server = None if dist.get_rank() else LighthouseServer(lighthouse, min_replicas=2)
    store = dist.TCPStore(host, 0, is_master=True)
    settle()
    manager = Manager(
        ProcessGroupGloo(), model.load_state_dict, model.state_dict, 2, use_async_quorum=False,
        rank=0, world_size=1, store_addr=host, store_port=store.port, hostname=host,
        lighthouse_addr=f"http://{lighthouse}", replica_id=host, init_sync=False,
    )  # fmt: skip
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.6, nesterov=True)
    with DiLoCo(manager, [model], optimizer, outer, sync_every=sync_every, pin_memory=False):
        yield
    settle()
    manager.shutdown()
    if server:
        server.shutdown()


def train(way: str, texts: list[Tensor], args: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(args.seed)
    config = GPTConfig(
        "gpt", "bytes", LENGTH, vocab_size=256, width=96, layers=2, heads=4, dropout=0
    )
    model = GPT(config)
    wrapped = model if way == "DiLoCo" else nn.parallel.DistributedDataParallel(model)
    optimizer = (ShardedMars if way == "compress=True" else Mars).for_model(model, lr=0.032)
    if isinstance(optimizer, ShardedMars):
        optimizer.register_ddp(wrapped, compress=True)  # type: ignore[arg-type]
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1 - step / args.steps)
    )
    generator = torch.Generator().manual_seed(2 * args.seed + dist.get_rank() + 1)
    with diloco(model, optimizer, args.sync_every) if way == "DiLoCo" else contextlib.nullcontext():
        settle()
        start, sent = time.perf_counter(), link.bytes_sent()
        for _ in range(args.steps):
            loss_on(wrapped, texts[0], SEQUENCES, generator).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        seconds, sent = time.perf_counter() - start, link.bytes_sent() - sent
    with torch.no_grad():
        loss = loss_on(model, texts[1], 512, generator.manual_seed(0)).item()
    return {"bytes": sent / args.steps, "ms": 1000 * seconds / args.steps, "held-out loss": loss}


def compare(args: argparse.Namespace) -> report.Rows:
    texts = [
        torch.frombuffer(bytearray().join(path.read_bytes() for path in paths), dtype=torch.uint8)
        for paths in stdlib_files(0.05)
    ]
    found = {way: train(way, texts, args) for way in WAYS}
    return [
        {
            "set-up": way,
            **row,
            **{f"{k} over DDP's": row[k] / found["DDP"][k] for k in ("bytes", "ms")},
        }
        for way, row in found.items()
    ]


def main(argv: list[str]) -> None:
    parser = timing.parser_for("diloco", __doc__)
    parser.add_argument("--link", type=timing.positive, default=100, help="each node's Mbit/s")
    parser.add_argument("--steps", type=timing.positive, default=480)
    parser.add_argument("--sync-every", type=timing.positive, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(device="cpu", threads=1, ranks=2, nodes=2)
    args = parser.parse_args(argv)
    if args.steps % args.sync_every:
        parser.error("--sync-every must divide --steps, so that the run ends on a sync")
    link.isolate(["-m", "dist_mars.cli", "bench", "diloco", *argv], args.nodes)
    link.limit(args.link, args.nodes)
    title = f"A step of the recipe on two nodes at {args.link} Mbit/s\n{timing.hardware('cpu')}"
    report.publish(args.out / "diloco", title, on_new_ranks(compare, args))
