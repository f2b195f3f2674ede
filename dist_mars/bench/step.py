"""Times one optimizer step on a model's shapes, against fused AdamW and other MARS code."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dist_mars import Mars
from dist_mars.bench import report, timing
from dist_mars.bench.rivals import other_8_bit, other_mars
from dist_mars.bench.shapes import SHAPES, Shapes

ADAMW, CLIPPED_ADAMW, COPY = "fused AdamW", "fused AdamW + clip", "copy"


def weights_with_gradients(shapes: Shapes, device: str) -> list[Tensor]:
    params = [torch.randn(shape, device=device).mul_(0.02) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param).mul_(0.01)
    return params


def contenders(rivals: bool) -> dict[str, tuple[Callable[..., Any], int | None]]:
    """Returns each optimizer's class, and the bytes that its step moves for each parameter."""
    others = other_mars() | other_8_bit() if rivals else {}
    return {
        "dist_mars": (Mars, 44),
        "dist_mars, max_grad_norm": (partial(Mars, max_grad_norm=1.0), 44),
        "dist_mars, bf16 state": (partial(Mars, state_dtype=torch.bfloat16), 30),
        "dist_mars, 8-bit state": (partial(Mars, state_dtype=torch.int8), 23),
        **{name: (cls, None) for name, cls in others.items()},
    }


def measure(shapes: Shapes, device: str, rounds: int, rivals: bool) -> tuple[report.Rows, str]:
    params = weights_with_gradients(shapes, device)
    size = sum(param.numel() for param in params)
    source, target = torch.ones(2, size, device=device)
    adamw = torch.optim.AdamW(params, 1e-4, fused=True)

    def clipped_adamw() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        adamw.step()

    peers = {ADAMW: adamw.step, CLIPPED_ADAMW: clipped_adamw, COPY: lambda: target.copy_(source)}
    others = contenders(rivals)
    traffic = {ADAMW: 28, CLIPPED_ADAMW: 40} | {n: other[1] for n, other in others.items()}
    traffic[COPY] = 8
    rows = {}
    # A GPU cannot hold all their states for a large model, so each is timed separately.
    for names in [[name] for name in others] if device == "cuda" else [list(others)]:
        jobs = peers | {n: others[n][0](params, 1e-4, weight_decay=0.01).step for n in names}
        seconds = timing.time_in_turn(jobs, rounds)
        del jobs
        gc.collect()
        copy_ms = timing.summary(seconds, COPY, [])["ms"]
        for name in seconds:
            row = rows[name] = timing.summary(seconds, name, [ADAMW, CLIPPED_ADAMW, "timm Mars"])
            if moved := traffic[name]:
                row["GB/s"] = moved * size / row["ms"] / 1e6
                row["% of copy"] = 100 * moved / 8 * copy_ms / row["ms"]
    return [rows[name] for name in traffic], Mars(params).kernel


def main(argv: list[str]) -> None:
    parser = timing.parser_for("step", __doc__)
    timing.add_device(parser)
    parser.add_argument("--shapes", choices=SHAPES, default="gpt2-small")
    parser.add_argument("--threads", type=timing.positive, default=torch.get_num_threads())
    parser.add_argument("--no-rivals", action="store_true", help="leave out other people's code")
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    mapped = timing.keep_freed_memory_mapped()
    rows, kernel = measure(SHAPES[args.shapes], args.device, args.rounds, not args.no_rivals)
    title = (
        f"One step on {args.shapes}, {kernel} kernel, {args.threads} thread(s)\n"
        f"{timing.hardware(args.device)}{', freed memory kept mapped' * mapped}"
    )
    report.publish(args.out / f"step-{args.shapes}-{args.device}", title, rows)
