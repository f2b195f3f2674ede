"""Refuses a model that sees the tokens it has to predict, as an encoder such as BERT does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dist_mars.train.errors import TrainError


def probe_tokens(vocab_size: int, length: int, device: torch.device) -> Tensor:
    """Returns three sequences. Two are equal, and the third shares only their first token."""
    token = vocab_size // 2  # special tokens are at the ends
    rows = [[token] + [token - shift] * (length - 1) for shift in (1, 1, 2)]
    return torch.tensor(rows, device=device) % vocab_size


def check_causal(logits: Tensor, what: str) -> None:
    """Raises if the first logits of `probe_tokens` depend on the later tokens."""
    one, same, other = logits[:, 0]
    # A mixture of experts rounds differently when a later token goes to another expert.
    rounding = max(1e-4, torch.finfo(one.dtype).eps) * one.abs().max()
    noise = 10 * (one - same).abs().max()  # some models draw random numbers even in eval mode
    if (one - other).abs().max() > rounding + noise:
        raise TrainError(f"{what} is not causal: it sees the tokens that it has to predict")


@contextmanager
def randomize_zeros(model: nn.Module) -> Iterator[None]:
    """Fills all-zero parameters with noise for a while, since they hide the layers behind them."""
    shards = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    zeros = [x.detach() for x in shards if x.is_floating_point() and not x.any()]
    for zero in zeros:
        zero.normal_(std=0.1)
    yield
    for zero in zeros:
        zero.zero_()
