"""Times one optimizer step on a model's shapes, against fused AdamW and other MARS code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dist_mars import Mars
from dist_mars.bench import report, timing
from dist_mars.bench.rivals import other_mars
from dist_mars.bench.shapes import SHAPES, Shapes

ADAMW, CLIPPED_ADAMW = "fused AdamW", "fused AdamW + clip"


def weights_with_gradients(shapes: Shapes, device: str) -> list[Tensor]:
    params = [torch.randn(shape, device=device).mul_(0.02) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param).mul_(0.01)
    return params


def contenders(params: list[Any], rivals: bool) -> dict[str, tuple[Callable[[], Any], int | None]]:
    """Each one's step, and the bytes a parameter that it reads and writes. They share weights."""
    adamw = torch.optim.AdamW(params, 1e-4, fused=True)

    def clipped_adamw() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        adamw.step()

    def mars(**options: Any) -> Callable[[], Any]:
        return Mars(params, 1e-4, weight_decay=0.01, **options).step

    found: dict[str, tuple[Callable[[], Any], int | None]] = {
        ADAMW: (adamw.step, 28),
        CLIPPED_ADAMW: (clipped_adamw, 40),
        "dist_mars": (mars(), 44),
        "dist_mars, max_grad_norm": (mars(max_grad_norm=1.0), 44),
        "dist_mars, bf16 state": (mars(state_dtype=torch.bfloat16), 30),
    }
    for name, cls in other_mars().items() if rivals else ():
        found[name] = cls(params, 1e-4, weight_decay=0.01).step, None
    return found


def measure(shapes: Shapes, device: str, rounds: int, rivals: bool) -> tuple[report.Rows, str]:
    params = weights_with_gradients(shapes, device)
    size = sum(param.numel() for param in params)
    source, target = torch.ones(2, size, device=device)
    jobs = contenders(params, rivals) | {"copy": (lambda: target.copy_(source), 8)}
    settle = torch.cuda.synchronize if device == "cuda" else lambda: None
    seconds = timing.time_in_turn({name: job for name, (job, _) in jobs.items()}, rounds, settle)
    rows = [timing.summary(seconds, name, [ADAMW, CLIPPED_ADAMW, "timm Mars"]) for name in jobs]
    for row, (_, traffic) in zip(rows, jobs.values()):
        if traffic:
            row["GB/s"] = traffic * size / row["ms"] / 1e6
            row["% of copy"] = 100 * traffic / 8 * rows[-1]["ms"] / row["ms"]
    return rows, Mars(params).kernel


def main(argv: list[str]) -> None:
    parser = timing.parser_for("step", __doc__)
    timing.add_device(parser)
    parser.add_argument("--shapes", choices=SHAPES, default="gpt2-small")
    parser.add_argument("--threads", type=timing.positive, default=torch.get_num_threads())
    parser.add_argument("--no-rivals", action="store_true", help="leave out other MARS code")
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    mapped = timing.keep_freed_memory_mapped()
    rows, kernel = measure(SHAPES[args.shapes], args.device, args.rounds, not args.no_rivals)
    title = (
        f"One step on {args.shapes}, {kernel} kernel, {args.threads} thread(s)\n"
        f"{timing.hardware(args.device)}{', freed memory kept mapped' * mapped}"
    )
    report.publish(args.out / f"step-{args.shapes}-{args.device}", title, rows)
