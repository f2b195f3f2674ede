"""How state, traffic and time grow with the number of ranks, parameters and tensors."""

import math
import time
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars
from dist_mars.bench import report, shapes, timing
from dist_mars.bench.step import weights_with_gradients
from dist_mars.compat import ddp as ddp_compat
from dist_mars.compat import private
from dist_mars.sharding.ddp import partition


def fullest_share(model: shapes.Shapes, ranks: int) -> float:
    """Returns rank 0's state over an even share. It has the longest shard of everything."""
    held = sum(math.prod(partition.shard_shape(shape, ranks, 0)) for shape in model)
    return held * ranks / sum(map(math.prod, model))


def balance() -> report.Rows:
    rows = []
    for name in "gpt2-small", "vit-b":
        shares = {ranks: fullest_share(shapes.SHAPES[name], ranks) for ranks in range(1, 257)}
        worst = max(shares, key=shares.__getitem__)
        row: dict[str, Any] = {"model": name}
        row |= {f"{ranks} ranks": shares[ranks] for ranks in (8, 24, 64, 96, 256)}
        row["within 1.05 up to"] = min((r for r in shares if shares[r] > 1.05), default=257) - 1
        rows.append(row | {"worst": shares[worst], "at": worst})
    return rows


def growth(rounds: int) -> report.Rows:
    models = {
        "100 tensors": shapes.pairs(50, 512),
        "ten times the parameters": shapes.pairs(50, 1619),
        "1,000 small tensors": shapes.pairs(500, 64),
        "ten times the tensors": shapes.pairs(5000, 64),
    }
    optimizers = {n: Mars(weights_with_gradients(model, "cpu")) for n, model in models.items()}
    seconds = timing.time_in_turn({n: o.step for n, o in optimizers.items()}, rounds)
    return [
        {
            "model": name,
            "parameters": sum(map(math.prod, models[name])),
            "ms a step": timing.summary(seconds, name, [])["ms"],
            "state MB": sum(t.nbytes for s in optimizer.state.values() for t in s.values()) / 1e6,
        }
        for name, optimizer in optimizers.items()
    ]


class Weights(torch.nn.Module):
    def __init__(self, model: shapes.Shapes) -> None:
        super().__init__()
        self.all = torch.nn.ParameterList(torch.empty(shape, device="meta") for shape in model)

    def forward(self) -> Any:
        return sum(weight.sum() for weight in self.all)


def one_rank_of(ranks: int, model: shapes.Shapes) -> dict[str, Any]:
    """Counts what rank 0 does, stepping in backward, on tensors and a group that hold no data."""
    private.init_fake_process_group(ranks)
    try:
        ddp = DistributedDataParallel(Weights(model), init_sync=False)
        start = time.perf_counter()
        optimizer = ShardedMars(ddp.parameters(), foreach=False)
        optimizer.register_ddp(ddp, step_in_backward=True)
        state = [
            private.local(t) for s in optimizer.state_dict()["state"].values() for t in s.values()
        ]
        row: dict[str, Any] = {"ranks": ranks, "planning s": time.perf_counter() - start}
        row["state MB"] = sum(tensor.nbytes for tensor in state) / 1e6
        with (
            mock.patch.object(ddp_compat, "rebuild_buckets"),  # it reads what it broadcasts
            mock.patch.object(private, "reduce_scatter", wraps=private.reduce_scatter) as scatters,
            mock.patch.object(private, "all_gather", wraps=private.all_gather) as gathers,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces,
        ):
            ddp().backward()
            optimizer.step()
    finally:
        dist.destroy_process_group()
    # In a ring a rank sends all but its own part once, and twice for an all-reduce.
    ring = (ranks - 1) / ranks
    whole = [call.args[1] for call in scatters.call_args_list]
    whole += [call.args[0] for call in gathers.call_args_list + 2 * reduces.call_args_list]
    sent = ring * sum(tensor.nbytes for tensor in whole)
    return row | {
        "reduce-scatters": scatters.call_count,
        "all-gathers": gathers.call_count,
        "small all-reduces": reduces.call_count,
        "MB sent": sent / 1e6,
        "x DDP's all-reduce": sent / (2 * ring * sum(p.nbytes for p in ddp.parameters())),
    }


def main(argv: list[str]) -> None:
    parser = timing.parser_for("scale", __doc__)
    parser.add_argument("--rounds", type=timing.positive, default=15, help="timings of each model")
    args = parser.parse_args(argv)
    report.publish(
        args.out / "scale-balance", "The fullest rank's state over an even share", balance()
    )
    rows = [one_rank_of(ranks, shapes.llama_7b()) for ranks in (8, 64, 1024)]
    report.publish(args.out / "scale-ranks", "One rank's iteration of a 7B model, counted", rows)
    title = f"One process, {torch.get_num_threads()} thread(s)\n{timing.hardware('cpu')}"
    report.publish(args.out / "scale-growth", title, growth(args.rounds))
