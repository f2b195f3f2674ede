"""Times whole iterations of a transformer on local ranks, in each way of sharding."""

import argparse
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars, recipe
from dist_mars.bench import link, report, timing
from dist_mars.bench.ranks import on_new_ranks
from dist_mars.bench.rivals import other_mars
from dist_mars.bench.timing import settle
from dist_mars.options import MARS_TYPES
from dist_mars.train.models.gpt import GPT
from dist_mars.train.settings.schema import GPTConfig

MODELS: dict[str, dict[str, Any]] = {
    "tiny": dict(vocab_size=256, width=32, layers=1, heads=1),
    "3m": dict(vocab_size=256, width=256, layers=3, heads=4),
    "27m": dict(vocab_size=4096, width=512, layers=8, heads=8),
    "gpt2-small": dict(vocab_size=50257, width=768, layers=12, heads=12),
    "linear": dict(vocab_size=256, width=1024, layers=96, heads=0),  # square matrices alone
}
DDP, ZERO, ZERO_TIMM = "DDP, AdamW", "ZeRO, AdamW", "ZeRO, timm Mars"
FP16, HSDP = "DDP, AdamW, fp16 hook", "HSDP, AdamW, bf16 reduce"
IN_BACKWARD = "dist_mars, in backward"
HOOKS: dict[str, dict[str, Any]] = {
    "hook": {},
    "overlapped": dict(overlap_gather=True),
    "compressed": dict(compress=True),
    "in backward": dict(step_in_backward=True),
    "in backward, overlapped": dict(step_in_backward=True, overlap_gather=True),
}
# These cannot follow clip_grad_norm_.
UNCLIPPED = ("in backward", "in backward, overlapped")


def contenders() -> dict[str, tuple[str, Any]]:
    """Returns each contender's way of spreading the work, and its optimizer."""
    adamw = partial(torch.optim.AdamW, fused=True)
    return {
        DDP: ("ddp", adamw),
        FP16: ("fp16", adamw),
        ZERO: ("zero", adamw),
        "FSDP2, AdamW": ("fsdp2", adamw),
        HSDP: ("hsdp", adamw),
        **{f"ZeRO, {name}": ("zero", cls) for name, cls in other_mars().items()},
        "dist_mars, DDP": ("ddp", Mars),
        "dist_mars, ZeRO": ("zero", Mars),
        "dist_mars, FSDP2": ("fsdp2", Mars),
        "dist_mars, HSDP, compressed": ("hsdp", Mars),
        "dist_mars, no hook": ("ddp", ShardedMars),
        **{f"dist_mars, {way}": (way, ShardedMars) for way in HOOKS},
    }


class _Linear(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        width, tokens = config.width, config.vocab_size
        self.table = nn.Embedding(tokens, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width, False) for _ in range(config.layers))
        self.head = nn.Linear(width, tokens, False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.table(tokens)
        for block in self.blocks:
            x = x + block(x) / len(self.blocks)
        return self.head(x)


def _model(args: argparse.Namespace) -> nn.Module:
    torch.manual_seed(0)
    config = GPTConfig("gpt", "bytes", min(args.tokens, 1024), dropout=0.0, **MODELS[args.model])
    model = GPT(config) if config.heads else _Linear(config)
    return model.to(args.device, getattr(torch, args.dtype))


def build(name: str, args: argparse.Namespace) -> Callable[[], float | None]:
    """Returns a function that runs some iterations of the contender `name`."""
    way, make = contenders()[name]
    model: Any = _model(args)
    if way in ("fsdp2", "hsdp"):
        sizes = {"replicate": args.nodes} if way == "hsdp" else {}
        sizes["shard"] = args.ranks // sizes.get("replicate", 1)
        mesh = init_device_mesh(args.device, (*sizes.values(),), mesh_dim_names=(*sizes,))
        policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if name == HSDP else None)
        for module in *model.blocks, model:
            fully_shard(module, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if way == "fp16":
        model.register_comm_hook(None, fp16_compress_hook)
    if way == "zero":
        make = partial(ZeroRedundancyOptimizer, optimizer_class=make)
    arguments: dict[str, Any] = {"params": model.parameters()}
    if name.startswith("dist_mars"):
        arguments["state_dtype"] = args.state_dtype
        if args.mars_type != "adamw":  # for_model's, but --clip decides on the clip
            options = {"state_dtype": args.state_dtype, "max_grad_norm": None}
            arguments = recipe.arguments(model, args.mars_type, None, options)
    optimizer = make(**arguments, lr=1e-4)
    if way in HOOKS:
        optimizer.register_ddp(model, **HOOKS[way])
    elif way == "hsdp" and name != HSDP:
        optimizer.register_fsdp(model, compress=True)
    shape = max(args.tokens // 1024, 1), min(args.tokens, 1024)
    vocab_size = MODELS[args.model]["vocab_size"]
    torch.manual_seed(dist.get_rank())

    def backward() -> None:
        tokens, targets = torch.randint(vocab_size, (2, *shape), device=args.device)
        with torch.profiler.record_function("forward"):
            loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        with torch.profiler.record_function("backward"):
            loss.backward()

    def iterate() -> None:
        for left in reversed(range(args.micro_batches)):
            if way == "hsdp":
                model.set_requires_all_reduce(not left)
            with model.no_sync() if left and hasattr(model, "no_sync") else nullcontext():
                backward()
        if args.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def run() -> float | None:
        if args.link:  # so that the timed ones begin, as they end, with a gather under way
            iterate()
        start = time.perf_counter()
        for _ in range(args.run):
            iterate()
        seconds = time.perf_counter() - start
        if way in HOOKS:  # the last gather is not left to the next contender's time
            optimizer.wait_for_weights()
        return seconds if args.link else None

    return run


def bytes_sent(job: Callable[[], Any], tries: int) -> int:
    """Returns what the link carried during `job`: the least of some tries, as others talk."""
    sent = []
    for _ in range(tries):
        settle()
        before = link.bytes_sent()
        settle()
        job()
        settle()
        sent.append(link.bytes_sent() - before)
    return min(sent)


def time_all(args: argparse.Namespace) -> report.Rows:
    timing.keep_freed_memory_mapped()
    jobs = {name: build(name, args) for name in args.names}
    seconds = timing.time_in_turn(jobs, args.rounds, 1 if args.link else timing.WARM_UP)
    seconds = {name: times / args.run for name, times in seconds.items()}
    rows = [timing.summary(seconds, name, [DDP, FP16, HSDP, ZERO, ZERO_TIMM]) for name in jobs]
    if args.device == "cpu" and sys.platform == "linux":
        for row, job in zip(rows, jobs.values()):
            sent = (
                bytes_sent(job, 1) / (args.run + 1) if args.link else bytes_sent(job, 3) / args.run
            )
            row["MB on the wire"] = sent / 1e6
            if args.nodes > 1:
                weights = sum(p.numel() for p in _model(args).parameters())
                row["bytes a weight out of a node"] = sent / weights
    return rows


def peak_memory(args: argparse.Namespace) -> report.Rows:
    (name,) = args.names
    before = psutil.Process().memory_info().rss
    job = build(name, args)
    for _ in range(3):
        job()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    peaks = [torch.cuda.max_memory_allocated() if args.device == "cuda" else peak] * args.ranks
    dist.all_gather_object(peaks, peaks[0])
    return [{"contender": name, "peak MiB added on the fullest rank": max(peaks) >> 20}]


def trace(args: argparse.Namespace) -> report.Rows:
    """Counts the named ranges that ended before the last layer's gradient was begun."""
    job = build(IN_BACKWARD, args)
    for _ in range(timing.WARM_UP):
        job()
    with torch.profiler.profile() as profile:
        job()
    if dist.get_rank() == 0:
        profile.export_chrome_trace(str(args.out / "iteration.trace.json"))
    events = [e for e in profile.events() or () if e.device_type.name == "CPU"]
    end = max(e.time_range.start for e in events if e.name.endswith("Backward0"))
    rows = []
    for name in "reduce", "wait", "measure", "apply", "gather":
        spans = [e.time_range for e in events if e.name == f"dist_mars.{name}"]
        rows.append(
            {
                "range": f"dist_mars.{name}",
                "count": len(spans),
                "before backward's last node": sum(span.end < end for span in spans),
                "ms": sum(span.elapsed_us() for span in spans) / 1000,
            }
        )
    return rows


def main(argv: list[str]) -> None:
    parser = timing.parser_for("iteration", __doc__)
    timing.add_device(parser)
    parser.add_argument("--model", choices=MODELS, default="27m")
    parser.add_argument("--ranks", type=timing.positive, default=torch.cuda.device_count() or 2)
    parser.add_argument("--threads", type=timing.positive, default=1, help="on each rank")
    parser.add_argument("--tokens", type=timing.positive, default=64, help="on each rank")
    parser.add_argument("--only", default="", help="contenders whose name contains any of A|B")
    parser.add_argument("--measure", choices=["time", "memory", "overlap"], default="time")
    parser.add_argument("--run", type=timing.positive, default=1, help="iterations in one timing")
    parser.add_argument("--clip", action="store_true", help="call clip_grad_norm_, where it works")
    parser.add_argument(
        "--link", type=timing.positive, nargs="+", help="Mbit/s, shared or of each node"
    )
    parser.add_argument("--nodes", type=timing.positive, default=1, help="for --link to join")
    parser.add_argument("--micro-batches", type=timing.positive, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--mars-type", choices=MARS_TYPES, default="adamw", help="for the matrices")
    parser.add_argument("--state-dtype", choices=["bfloat16", "int8"], help="of our optimizers")
    args = parser.parse_args(argv)
    if args.link and args.device == "cuda":
        parser.error("--link needs --device cpu: NCCL does not use the loopback within a node")
    if args.nodes > 1 and (args.ranks % args.nodes or not args.link):
        parser.error("--nodes needs --link, and must divide --ranks")
    if args.link:
        link.isolate(["-m", "dist_mars.cli", "bench", "iteration", *argv], args.nodes)
    names = [
        name
        for name, (way, _) in contenders().items()
        if any(part in name for part in args.only.split("|"))
        and not (args.clip and way in UNCLIPPED)
        and (way != "hsdp" or args.nodes > 1)
    ]
    if not names:
        parser.error(f"--only {args.only!r} matches none of: {'; '.join(contenders())}")
    if args.device == "cuda" and args.ranks > torch.cuda.device_count():
        parser.error(f"--ranks {args.ranks} is more than the number of GPUs")
    args.out.mkdir(parents=True, exist_ok=True)

    if args.measure == "memory":  # so that a freed tensor leaves the new ranks' resident sets
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    rows: report.Rows = []
    for mbit in args.link or [None]:
        if mbit:
            link.limit(mbit, args.nodes)
        work = {"time": time_all, "memory": peak_memory, "overlap": trace}[args.measure]
        # A peak belongs to a process, so each contender gets new ones.
        for args.names in [[name] for name in names] if work is peak_memory else [names]:
            rows += [({"Mbit/s": mbit} if mbit else {}) | row for row in on_new_ranks(work, args)]
    title = (
        f"An iteration of {args.model} on {args.ranks} rank(s), {args.tokens} tokens and "
        f"{args.threads} thread(s) a rank; AdamW is fused"
        + f", {args.nodes} nodes" * (args.nodes > 1)
        + f", {args.micro_batches} micro-batches" * (args.micro_batches > 1)
        + f", {args.dtype} weights" * (args.dtype != "float32")
        + ", all clip" * args.clip
        + f", ours is {args.mars_type}" * (args.mars_type != "adamw")
        + f", with {args.state_dtype} state" * bool(args.state_dtype)
        + f"\n{timing.hardware(args.device)}"
        + ", freed memory kept mapped" * (args.measure == "time")
    )
    name = f"iteration-{args.measure}-{args.device}{'-link' * bool(args.link)}"
    report.publish(args.out / name, title, rows)
