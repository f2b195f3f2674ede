"""Estimates a model's memory and FLOPs, and knows the peak speed of common GPUs."""

import math
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dist_mars.compat import private
from dist_mars.train.errors import LESS_MEMORY, TrainError
from dist_mars.train.settings.schema import Config

# The makers' dense bf16 TFLOP/s, by words of the device's name. The first match counts.
PEAK_TFLOPS = {
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "MI300X": 1307,
}


def peak_flops(device: torch.device) -> float | None:
    """Returns the device's peak bf16 FLOP/s, or None if it is unknown."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    words = set(name.replace("-", " ").split())
    if "MIG" in words:  # only a part of the card
        return None
    return next((peak * 1e12 for key, peak in PEAK_TFLOPS.items() if {*key.split()} <= words), None)


@torch.no_grad()
def flops_per_token(model: nn.Module, cfg: Config, device: torch.device) -> float:
    """Returns the FLOPs a token: forward's, and twice that for backward. Call it on all ranks."""

    def grouped(rows: Any, experts: Any, *args: Any, **options: Any) -> int:
        return 2 * math.prod(rows) * experts[-1]

    counter = FlopCounterMode(display=False, custom_mapping={private.grouped_mm(): grouped})
    model.eval()
    with counter, torch.autocast(device.type, torch.bfloat16, enabled=bool(cfg.autocast)):
        model(torch.zeros(1, cfg.model.seq_len, dtype=torch.int64, device=device))
    model.train()
    return 3 * counter.get_total_flops() / cfg.model.seq_len


def check_fits(
    model: nn.Module, vocab_size: int, cfg: Config, device: torch.device, ranks: int
) -> None:
    """Refuses what cannot possibly fit. Linux would grant the memory, and kill the rank later."""
    weights = sum(p.numel() * 4 * (1 + p.requires_grad) for p in model.parameters())
    if cfg.strategy.name == "fsdp2":
        weights = weights * cfg.strategy.replicas // ranks
    sequences = math.ceil(cfg.batch_size / ranks)
    at_once = min(sequences, cfg.micro_batch_size or sequences)
    logits = at_once * cfg.model.seq_len * vocab_size * 4
    host = sequences * cfg.model.seq_len * 8
    if device.type == "cuda":
        capacity = torch.cuda.get_device_properties(device).total_memory
        _check_capacity(logits + weights * (not cfg.strategy.cpu_offload), capacity, "its GPU")
        host += weights * cfg.strategy.cpu_offload
    else:
        host += weights + logits
    capacity = psutil.virtual_memory().total + psutil.swap_memory().total
    _check_capacity(host, capacity // (cfg.nproc or 1), "its share of the machine")


def _check_capacity(needed: int, capacity: int, where: str) -> None:
    if needed > capacity:
        raise TrainError(
            f"out of memory: a rank's weights, gradients, batch and logits take "
            f"{needed / 2**30:,.1f} GiB, and {where} has {capacity / 2**30:,.1f} GiB; {LESS_MEMORY}"
        )
