"""Samples each rank's batches. The global batch depends on the seed and the step alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_mars.train.data.token_files import TokenStream
from dist_mars.train.settings.schema import Config
from dist_mars.train.world import World


@dataclass
class MicroBatch:
    tokens: Tensor  # (sequences, seq_len + 1): inputs and, one place on, targets
    share: float  # of the global batch; the shares of all ranks add up to 1


def train_batch(stream: TokenStream, cfg: Config, world: World, step: int) -> list[MicroBatch]:
    generator = np.random.default_rng([cfg.seed, step])
    starts = generator.integers(len(stream) - cfg.model.seq_len, size=cfg.batch_size)
    return list(_micro_batches(stream, starts, cfg, world))


def val_batches(stream: TokenStream, cfg: Config, world: World) -> Iterator[MicroBatch]:
    """Returns evenly spread windows that do not overlap, the same for every seed."""
    count = min(cfg.eval.sequences, (len(stream) - 1) // cfg.model.seq_len)
    starts = np.arange(count) * ((len(stream) - 1) // count)
    return _micro_batches(stream, starts, cfg, world)


def _micro_batches(
    stream: TokenStream, starts: np.ndarray, cfg: Config, world: World
) -> Iterator[MicroBatch]:
    # Every rank makes as many passes as the fullest, since under FSDP2 each pass communicates.
    limit = cfg.micro_batch_size or math.ceil(cfg.batch_size / world.size)
    passes = math.ceil(len(starts) / (world.size * limit))
    for piece in np.array_split(np.array_split(starts, world.size)[world.rank], passes):
        # A rank with no windows left runs a dummy one, whose share of the loss is 0.
        windows = [stream.read(start, cfg.model.seq_len + 1) for start in piece.tolist() or [0]]
        for window in windows:
            # A window inside a long document gets the BOS token too, as every prompt has it.
            if stream.bos is not None and stream.bos not in window[:-1]:
                window[0] = stream.bos
        tokens = torch.from_numpy(np.stack(windows))
        yield MicroBatch(tokens, len(piece) / len(starts))
