"""Sweeps the rate of torch's AdamW and of Mars.for_model on a pretrained model. Needs peft.

The text is Python's own source, and the loss is that of files which training does not see. Both
optimizers get the same batches, schedule and clip, and no decay. Finished runs are kept in --out.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from dist_mars import Mars
from dist_mars.bench import report, timing
from dist_mars.train.data.sources import stdlib_files
from dist_mars.train.files import replace_file

# Each sweep starts at the rate that is usual for AdamW.
USUAL_RATES = {"LoRA": 2e-4, "all weights": 2e-5}
OPTIMIZERS = {"AdamW": "tab:gray", "for_model": "tab:red"}  # and their colours
FACTOR, MAX_RUNS = 3, 10
SETTINGS = ("model", "steps", "batch", "tokens", "held_out", "device", "fp32")


def sweep(loss_at: Callable[[float], float], start: float) -> dict[float, float]:
    """Returns the loss by rate, widening the sweep until the best rate lies inside it."""
    losses: dict[float, float] = {}
    low, high, power = 0, 0, 0
    while len(losses) < MAX_RUNS:
        rate = float(f"{start * FACTOR**power:.2g}")
        loss = loss_at(rate)
        losses[rate] = loss if math.isfinite(loss) else math.inf
        best = min(sorted(losses), key=losses.__getitem__)
        if best == max(losses):
            power = high = high + 1
        elif best == min(losses):
            power = low = low - 1
        else:
            return dict(sorted(losses.items()))
    raise SystemExit(f"error: the best of {MAX_RUNS} rates is still at the sweep's edge: {losses}")


def passages(files: list[Path], count: int, tokens: int, tokenizer: Any, seed: int) -> Tensor:
    """Returns `count` rows of tokens, each from a random place in a random file."""
    generator, span = torch.Generator().manual_seed(seed), 16 * tokens
    rows: list[list[int]] = []
    for _ in range(100 * count):
        file, place = torch.randint(2**31, (2,), generator=generator).tolist()
        text = files[file % len(files)].read_text("utf-8", "replace")
        start = place % max(1, len(text) - span)
        ids = tokenizer(text[start : start + span], max_length=tokens, truncation=True).input_ids
        if len(ids) == tokens:
            rows.append(ids)
        if len(rows) == count:
            return torch.tensor(rows)
    raise SystemExit(f"error: too few files have {tokens} tokens; lower --tokens")


def load(name: str, weights: str) -> nn.Module:
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False).float()
    if weights == "LoRA":
        transposed = any(isinstance(m, transformers.Conv1D) for m in model.modules())
        config = peft.LoraConfig(
            r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=transposed
        )
        model = peft.get_peft_model(model, config)
    return model.eval()  # no dropout, so that runs of one seed differ only in their optimizer


def fine_tune(args: argparse.Namespace, weights: str, name: str, seed: int, lr: float) -> float:
    """Returns the held-out loss after one run. At a rate of 0 it takes no step."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    seen, unseen = stdlib_files(0.05)
    train = passages(seen, args.steps * args.batch, args.tokens, tokenizer, seed)
    held_out = passages(unseen, args.held_out * args.batch, args.tokens, tokenizer, 0)
    torch.manual_seed(seed)
    model = load(args.model, weights).to(args.device)
    params = [param for param in model.parameters() if param.requires_grad]

    def loss_of(batch: Tensor) -> Tensor:
        batch = batch.to(args.device)
        with torch.autocast(args.device, torch.bfloat16, enabled=not args.fp32):
            return model(batch, labels=batch, use_cache=False).loss

    optimizer = (
        torch.optim.AdamW(params, lr, weight_decay=0.0, fused=True)
        if name == "AdamW"
        else Mars.for_model(model, lr, weight_decay=0.0, max_grad_norm=None)
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    for batch in train.split(args.batch) if lr else ():
        loss_of(batch).backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return torch.stack([loss_of(batch) for batch in held_out.split(args.batch)]).mean().item()


def kept_or_run(args: argparse.Namespace, weights: str, name: str, seed: int, lr: float) -> float:
    path = args.out / "fine-tuning-runs.json"
    runs = json.loads(path.read_text()) if path.exists() else {}
    key = json.dumps([*(getattr(args, setting) for setting in SETTINGS), weights, name, seed, lr])
    if key not in runs:
        runs[key] = fine_tune(args, weights, name, seed, lr)
        print(f"{weights}, {name}, seed {seed}, lr {lr:g}: {runs[key]:.3f}", flush=True)
        args.out.mkdir(parents=True, exist_ok=True)
        replace_file(path, json.dumps(runs, indent=1))
    return runs[key]


def plot(path: Path, title: str, rows: report.Rows) -> None:
    figure = Figure((8, 3.6), layout="constrained")
    for axes, weights in zip(figure.subplots(1, len(USUAL_RATES), sharey=True), USUAL_RATES):
        for name, colour in OPTIMIZERS.items():
            runs = [row for row in rows if (row["weights"], row["optimizer"]) == (weights, name)]
            rates, losses = [float(row["lr"]) for row in runs], [row["seed 0"] for row in runs]
            axes.semilogx(rates, losses, "o-", color=colour, label=name)
        axes.set(title=weights, xlabel="peak rate", ylabel="held-out loss")
        axes.label_outer()
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=100)


def main(argv: list[str]) -> None:
    parser = timing.parser_for("fine-tuning", __doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
    parser.add_argument("--steps", type=timing.positive, default=40)
    parser.add_argument("--batch", type=timing.positive, default=4, help="passages in a step")
    parser.add_argument("--tokens", type=timing.positive, default=64, help="in a passage")
    parser.add_argument("--held-out", type=timing.positive, default=16, help="batches")
    parser.add_argument("--seeds", type=timing.positive, default=2, help="runs at each best rate")
    parser.add_argument("--fp32", action="store_true", help="without bf16 autocast")
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[0])
    args = parser.parse_args(argv)

    before, rows = kept_or_run(args, "all weights", "AdamW", 0, 0.0), []
    for weights, name in product(USUAL_RATES, OPTIMIZERS):
        run = partial(kept_or_run, args, weights, name)
        losses = sweep(partial(run, 0), USUAL_RATES[weights])
        for lr, loss in losses.items():
            seeds = range(1, args.seeds if loss == min(losses.values()) else 1)
            found = {"seed 0": loss} | {f"seed {seed}": run(seed, lr) for seed in seeds}
            rows.append({"weights": weights, "optimizer": name, "lr": f"{lr:.1e}", **found})
    title = (
        f"Held-out loss of {args.model} after {args.steps} steps of {args.batch} x {args.tokens} "
        f"tokens, from {before:.3f}\n{timing.hardware(args.device)}"
    )
    report.publish(args.out / "fine-tuning", title, rows)
    plot(args.out / "fine-tuning.png", title, rows)
