"""Compares the step under compression, or 8-bit state, with the exact one, on real gradients.

The Hugging Face model stays as it is. Copies of some of its matrices are stepped on its gradients.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dist_mars import ShardedMars, param_groups, recipe
from dist_mars.bench import report, timing
from dist_mars.bench.ranks import on_new_ranks
from dist_mars.train.data.sources import stdlib_files

# The defaults, and what for_model gives a hidden matrix.
RULES: dict[str, dict] = {
    "adamw": {},
    "normuon": recipe.COMMON | recipe.MATRIX | dict(keep_last_grad=False, weight_decay=0.0),
}
LOSSY = ("compress", "8-bit state")


class Copies(nn.Module):
    """A module of copied matrices, whose gradients are the inputs of its forward."""

    def __init__(self, matrices: list[Tensor]) -> None:
        super().__init__()
        self.matrices = nn.ParameterList(matrix.detach().clone() for matrix in matrices)

    def forward(self, grads: list[Tensor]) -> Tensor:
        return torch.stack([(m * grad).sum() for m, grad in zip(self.matrices, grads)]).sum()


def last_step(
    matrices: list[Tensor],
    grads: list[list[Tensor]],
    rule: str,
    lossy: str | None,
    shard_size: int | None = None,
) -> list[Tensor]:
    ddp = nn.parallel.DistributedDataParallel(Copies(matrices))
    dtype = torch.int8 if lossy == "8-bit state" else None
    optimizer = ShardedMars(ddp.parameters(), mars_type=rule, state_dtype=dtype, **RULES[rule])
    optimizer.register_ddp(ddp, compress=lossy == "compress", shard_size=shard_size)
    for step in grads:
        before = [matrix.detach().clone() for matrix in ddp.parameters()]
        ddp(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [(new.detach() - old).flatten().double() for new, old in zip(ddp.parameters(), before)]


def compare(args: argparse.Namespace) -> report.Rows:
    import transformers

    options = {"trust_remote_code": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, **options).float().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, **options)
    groups = param_groups(model, "muon")
    hidden = [p for group in groups if group["mars_type"] == "muon" for p in group["params"]]
    generator = torch.Generator().manual_seed(0)
    matrices = [
        hidden[i] for i in torch.randperm(len(hidden), generator=generator)[: args.matrices]
    ]
    texts = [path for path in stdlib_files(0.05)[0] if path.stat().st_size > 16 * args.tokens]
    grads = []
    for step in range(args.steps):
        path: Path = texts[(step * args.ranks + dist.get_rank()) * 7 % len(texts)]
        ids = tokenizer(path.read_text("utf-8"), max_length=args.tokens, truncation=True).input_ids
        tokens = torch.tensor([ids])
        grads.append(list(torch.autograd.grad(model(tokens, labels=tokens).loss, matrices)))
    rows = []
    for rule in RULES:
        exact = last_step(matrices, grads, rule, None)
        for lossy in LOSSY:
            pairs = zip(exact, last_step(matrices, grads, rule, lossy, args.shard_size))
            cosines = torch.stack([torch.cosine_similarity(a, b, 0) for a, b in pairs])
            found = {"mean cosine": cosines.mean().item(), "worst": cosines.min().item()}
            rows.append({"mars_type": rule, "with": lossy, **found})
    return rows


def main(argv: list[str]) -> None:
    parser = timing.parser_for("cosine", __doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--ranks", type=timing.positive, default=2)
    parser.add_argument("--shard-size", type=timing.positive, help="1 makes each rank a replica")
    parser.add_argument("--steps", type=timing.positive, default=10, help="the last is compared")
    parser.add_argument("--tokens", type=timing.positive, default=192, help="on each rank")
    parser.add_argument("--matrices", type=timing.positive, default=28, help="hidden, at random")
    parser.set_defaults(device="cpu", threads=1)
    args = parser.parse_args(argv)
    title = (
        f"Step {args.steps} against the exact one, on {args.ranks} ranks, for up to "
        f"{args.matrices} matrices of {args.model}"
    )
    report.publish(args.out / "cosine", title, on_new_ranks(compare, args))
