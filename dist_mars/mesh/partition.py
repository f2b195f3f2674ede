"""Assigns matrices to ranks, so that Newton-Schulz takes about as long on each."""

import functools
import heapq
from collections import Counter
from itertools import accumulate


def matrix_cost(rows: int, cols: int) -> int:
    """Counts the multiplications in one Newton-Schulz step."""
    short, long = sorted((rows, cols))
    return short * short * (2 * long + short)


@functools.lru_cache(maxsize=8)
def assign(batches: tuple[tuple[int, int], ...], ranks: int) -> list[dict[int, slice]]:
    """Returns each rank's slice of each batch, given its number of matrices and the cost of one.

    The costliest go first, each to the rank with the least so far.
    """
    loads = [(0, rank) for rank in range(ranks)]
    shares: list[dict[int, slice]] = [{} for _ in batches]
    for batch in sorted(range(len(batches)), key=lambda batch: -batches[batch][1]):
        matrices, cost = batches[batch]
        taken = Counter(
            heapq.heapreplace(loads, (loads[0][0] + cost, loads[0][1]))[1] for _ in range(matrices)
        )
        for (owner, count), end in zip(taken.items(), accumulate(taken.values())):
            shares[batch][owner] = slice(end - count, end)
    return shares
