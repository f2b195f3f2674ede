"""Times the recipe's step on a model's hidden matrices, against AdamW, torch's Muon and plain
Newton-Schulz, and counts how evenly the ranks share that work."""

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import numpy
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from dist_mars import Mars, recipe
from dist_mars.algorithm.newton_schulz import product_dtype
from dist_mars.bench import report, timing
from dist_mars.bench.shapes import SHAPES, Shapes, llama_7b
from dist_mars.bench.step import weights_with_gradients
from dist_mars.mesh.partition import assign, matrix_cost
from dist_mars.options import DEFAULTS

ADAMW, MUON, PLAIN, PRODUCT = "fused AdamW", "torch Muon", "plain Newton-Schulz", "one product"


def hidden(model: Shapes) -> Shapes:
    """Returns the shapes that occur more than twice, with q, k and v apart, as in the recipe."""
    counts = Counter(model)
    found = [shape for shape in model if len(shape) == 2 and counts[shape] > 2]
    return [s for n, m in found for s in ([(m, m)] * 3 if n == 3 * m else [(n, m)])]


def fullest_share(matrices: Shapes, ranks: int) -> float:
    """Returns the busiest rank's work over an even share."""
    batches = tuple((count, matrix_cost(*shape)) for shape, count in Counter(matrices).items())
    loads: Counter[int] = Counter()
    for (_, cost), shares in zip(batches, assign(batches, ranks)):
        loads.update({owner: cost * (share.stop - share.start) for owner, share in shares.items()})
    return max(loads.values()) * ranks / loads.total()


def balance() -> report.Rows:
    models = {"gpt2-small": hidden(SHAPES["gpt2-small"]), "7b": hidden(llama_7b())}
    return [
        {"model": name, **{f"{n} ranks": fullest_share(matrices, n) for n in (8, 16, 64)}}
        for name, matrices in models.items()
    ]


def plain_newton_schulz(matrices: list[Tensor]) -> None:
    """Runs five textbook steps on each matrix, and nothing else of an optimizer's step."""
    a, b, c = cast(tuple, DEFAULTS["ns_coefficients"])
    for matrix in matrices:
        x = matrix.T if len(matrix) > matrix.size(1) else matrix
        x = (x / x.norm()).to(product_dtype(matrix[None], True))
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)


def flops(job: Callable[[], Any]) -> int:
    with FlopCounterMode(display=False) as counter:
        job()
    return counter.get_total_flops()


def measure(matrices: Shapes, device: str, rounds: int) -> report.Rows:
    params = weights_with_gradients(matrices, device)
    options = recipe.COMMON | recipe.MATRIX | {"mars_type": "normuon", "keep_last_grad": False}
    grads: list[Any] = [param.grad for param in params]
    square = grads[0].new_ones(2048, 2048, dtype=product_dtype(grads[0][None], True)).normal_()
    jobs: dict[str, Callable[[], Any]] = {
        ADAMW: torch.optim.AdamW(params, 1e-4, fused=True).step,
        MUON: torch.optim.Muon(params, 1e-4).step,
        PLAIN: lambda: plain_newton_schulz(grads),
        "dist_mars, the recipe": Mars(params, 1e-4, **options).step,
        PRODUCT: lambda: square @ square,
    }
    counts = {name: flops(job) for name, job in jobs.items()}  # which also warms up
    seconds = timing.time_in_turn(jobs, rounds, warm_up=0)
    rates = {name: counts[name] / numpy.median(seconds[name]).item() for name in jobs}
    return [
        timing.summary(seconds, name, [ADAMW, MUON, PLAIN])
        | {"FLOPs over plain": counts[name] / counts[PLAIN]}
        | {"share of the matrix rate": rates[name] / rates[PRODUCT]}
        for name in jobs
        if name != PRODUCT
    ]


def main(argv: list[str]) -> None:
    parser = timing.parser_for("matrices", __doc__)
    timing.add_device(parser)
    parser.add_argument("--shapes", choices=SHAPES, default="gpt2-small")
    parser.add_argument("--matrices", type=timing.positive, help="time only the first so many")
    parser.add_argument("--threads", type=timing.positive, default=torch.get_num_threads())
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    timing.keep_freed_memory_mapped()
    title = "Newton-Schulz work on the fullest rank, over an even share"
    report.publish(args.out / "matrices-balance", title, balance())
    matrices = hidden(SHAPES[args.shapes])[: args.matrices]
    title = (
        f"One step on {len(matrices)} hidden matrices of {args.shapes}, {args.threads} thread(s)\n"
        + timing.hardware(args.device)
    )
    rows = measure(matrices, args.device, args.rounds)
    report.publish(args.out / f"matrices-{args.shapes}-{args.device}", title, rows)
