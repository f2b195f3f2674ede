"""Runs one training step, whose results stay on the device, or one validation."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from dist_mars.train.data.batches import MicroBatch
from dist_mars.train.errors import TrainError
from dist_mars.train.models.build import logits_and_aux_loss
from dist_mars.train.settings.schedule import learning_rate
from dist_mars.train.settings.schema import Config
from dist_mars.train.strategy import Strategy
from dist_mars.train.world import World


class Outcome(NamedTuple):
    """The results of one step, on the device. The losses are this rank's shares of the total."""

    loss: Tensor
    aux_loss: Tensor | None
    grad_norm: Tensor
    skipped: Tensor


def train_step(
    strategy: Strategy, batch: list[MicroBatch], cfg: Config, world: World, step: int
) -> Outcome:
    # Set the learning rate before backward, since the comm hook may step there.
    for optimizer in strategy.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(cfg, step)
    # Seeded afresh for each step, so that the seed and the step are all the random state there is.
    torch.manual_seed(np.random.SeedSequence([cfg.seed, step, world.rank, 1]).generate_state(1)[0])
    aux_losses: list[Tensor] = []

    def closure() -> Tensor:
        for optimizer in strategy.optimizers:
            optimizer.zero_grad()
        aux_losses.clear()
        total = torch.zeros((), device=world.device)
        for micro in batch:
            with strategy.accumulating(micro is not batch[-1]):
                loss, aux = _losses(strategy.wrapped, micro, cfg, world)
                total += loss.detach()
                if aux is not None:
                    aux_losses.append(aux.detach())
                    loss = loss + getattr(strategy.model, "aux_loss_weight", 1) * aux
                (loss * world.size).backward()  # the reduction divides by the number of ranks
        return total

    mars: Any = strategy.mars
    if mars is None:
        loss = closure()
        norm = _clip_and_step(strategy, cfg, world)
        skipped = ~norm.isfinite()
    elif getattr(cfg.optimizer, "exact", False):
        # grad_norm covers only the second of the two gradients, so count skips, at a device sync.
        before = mars.skipped_steps
        loss = mars.step(closure)
        norm, skipped = mars.grad_norm, torch.tensor(mars.skipped_steps > before)
    else:
        loss = closure()
        mars.step()
        norm, skipped = mars.grad_norm, ~mars.grad_norm.isfinite()
    aux_loss = torch.stack(aux_losses).sum() if aux_losses else None
    return Outcome(loss, aux_loss, norm, skipped & cfg.optimizer.skip_nonfinite)


def read_outcomes(outcomes: list[Outcome], world: World) -> list[dict[str, float]]:
    """Sums the outcomes over the ranks with one device sync, so that all ranks decide alike."""
    zero = torch.zeros((), device=world.device)
    parts = [zero if x is None else x.to(zero) for outcome in outcomes for x in outcome]
    table = torch.stack(parts).view(len(outcomes), -1)
    if world.rank > 0:
        table[:, Outcome._fields.index("grad_norm")] = 0  # it is global already: count it once
    dist.all_reduce(table)
    return [
        {key: total for key, own, total in zip(Outcome._fields, outcome, row) if own is not None}
        for outcome, row in zip(outcomes, table.tolist())
    ]


@torch.no_grad()
def validate(model: nn.Module, batches: Iterable[MicroBatch], cfg: Config, world: World) -> float:
    model.eval()
    total = torch.stack([_losses(model, micro, cfg, world)[0] for micro in batches]).sum()
    model.train()
    dist.all_reduce(total)
    return total.item()


def _clip_and_step(strategy: Strategy, cfg: Config, world: World) -> Tensor:
    """Clips and steps for optimizers that cannot clip by themselves. Returns the gradient norm."""
    params = [p for p in strategy.model.parameters() if p.grad is not None]
    grads: list[Any] = [p.grad for p in params]
    if cfg.strategy.cpu_offload:  # NCCL cannot add up what is on the CPU
        own = nn.utils.get_total_norm([grad.to_local() for grad in grads])
        square = own.square().to(world.device) / cfg.strategy.replicas
        dist.all_reduce(square)
        norm = square.sqrt().cpu()
    else:
        norm = nn.utils.get_total_norm(grads)
    if cfg.optimizer.max_grad_norm is not None:
        nn.utils.clip_grads_with_norm_(params, cfg.optimizer.max_grad_norm, norm)
    if isinstance(norm, DTensor):
        norm = norm.full_tensor()
    if cfg.optimizer.skip_nonfinite:
        if cfg.optimizer.kind == "muon" and not norm.isfinite():  # it ignores found_inf
            return norm
        for optimizer in strategy.local_optimizers:
            # Set found_inf as a GradScaler does, so that the step is skipped without a sync.
            optimizer.found_inf = (~norm.isfinite()).float()
    for optimizer in strategy.optimizers:
        optimizer.step()
    return norm


def _losses(
    model: nn.Module, micro: MicroBatch, cfg: Config, world: World
) -> tuple[Tensor, Tensor | None]:
    tokens = micro.tokens
    if world.device.type == "cuda":  # a copy from memory that is not pinned waits for the GPU
        tokens = tokens.pin_memory().to(world.device, non_blocking=True)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    with torch.autocast(world.device.type, torch.bfloat16, enabled=bool(cfg.autocast)):
        # A user's model may take a view of its input.
        logits, aux = logits_and_aux_loss(model(inputs.contiguous()), inputs)
        if logits.shape[-1] < getattr(cfg.model, "vocab_size", 0):
            raise TrainError(
                f"the model gives {logits.shape[-1]} logits a token, fewer than model.vocab_size"
            )
        if not cfg.autocast:
            logits = logits.float()  # strategy.param_dtype may have made them bf16
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return micro.share * loss, None if aux is None else micro.share * aux.float()
