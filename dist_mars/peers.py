"""What a step needs from the holders of the other shards. This class is for when there are none."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dist_mars.kernels.newton_schulz import orthogonalize

# Bounds the temporaries of one stack of equal matrices.
STACK_ELEMENTS = 1 << 25


class Peers:
    def start_reduce(self, sums: Tensor, first: int, last: int) -> Callable[[], None]:
        """Starts to add up columns `first` to `last` in place; call the result to wait."""
        return lambda: None

    def orthogonalize(self, rows: Sequence[int], shards: Sequence[Tensor]) -> list[Tensor]:
        """Newton-Schulz on the whole tensors of `rows`, given and returned as shards."""
        return orthogonalize_all(shards)


ALONE = Peers()


def orthogonalize_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Whole tensors, each as a matrix of its first dimension by the rest, stacked by shape."""
    alike: dict[tuple, list[int]] = {}
    for i, tensor in enumerate(tensors):
        alike.setdefault((len(tensor), tensor.numel(), tensor.device), []).append(i)
    results = list(tensors)
    for (_, numel, _), members in alike.items():
        height = max(1, STACK_ELEMENTS // numel)
        for start in range(0, len(members), height):
            stacked = members[start : start + height]
            stack = orthogonalize(torch.stack([tensors[i].flatten(1) for i in stacked]))
            for i, matrix in zip(stacked, stack):
                results[i] = matrix.reshape(tensors[i].shape)
    return results
