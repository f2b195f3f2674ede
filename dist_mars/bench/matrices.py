"""Times a step of the matrix types on a model's hidden matrices, against torch's Muon, and counts
how evenly their Newton-Schulz work is dealt to the ranks."""

from collections import Counter
from typing import Any

import torch

from dist_mars import Mars
from dist_mars.bench import report, timing
from dist_mars.bench.shapes import SHAPES, Shapes, llama_7b
from dist_mars.bench.step import weights_with_gradients
from dist_mars.mesh.partition import assign, matrix_cost

MUON = "torch Muon"


def hidden(model: Shapes) -> Shapes:
    """Returns the shapes that occur more than twice, unlike an embedding's or a head's."""
    counts = Counter(model)
    return [shape for shape in model if len(shape) == 2 and counts[shape] > 2]


def fullest_share(matrices: Shapes, ranks: int) -> float:
    """Returns the busiest rank's work over an even share."""
    batches = tuple((count, matrix_cost(*shape)) for shape, count in Counter(matrices).items())
    loads: Counter[int] = Counter()
    for (_, cost), shares in zip(batches, assign(batches, ranks)):
        loads.update({owner: cost * (share.stop - share.start) for owner, share in shares.items()})
    return max(loads.values()) * ranks / loads.total()


def balance() -> report.Rows:
    gpt2 = hidden(SHAPES["gpt2-small"])
    split = [s for shape in gpt2 for s in ([(768, 768)] * 3 if shape == (2304, 768) else [shape])]
    models = {"gpt2-small": gpt2, "gpt2-small, qkv split": split, "7b": hidden(llama_7b())}
    return [
        {"model": name, **{f"{n} ranks": fullest_share(matrices, n) for n in (8, 16, 64)}}
        for name, matrices in models.items()
    ]


def measure(matrices: Shapes, device: str, rounds: int) -> report.Rows:
    params = weights_with_gradients(matrices, device)
    optimizers: dict[str, Any] = {MUON: torch.optim.Muon(params, 1e-4, weight_decay=0.01)}
    for kind in "muon", "normuon":  # shampoo is muon with another factor
        optimizers[f"dist_mars, {kind}"] = Mars(params, 1e-4, weight_decay=0.01, mars_type=kind)
    settle = torch.cuda.synchronize if device == "cuda" else lambda: None
    seconds = timing.time_in_turn({n: o.step for n, o in optimizers.items()}, rounds, settle)
    return [timing.summary(seconds, name, [MUON]) for name in seconds]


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
