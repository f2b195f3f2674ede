"""The collectives of a step over shares on a mesh."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dist_mars.kernels.base import COLUMNS, USED
from dist_mars.kernels.upload import upload
from dist_mars.mesh.matrices import orthogonalize_shares
from dist_mars.mesh.share import MeshShare
from dist_mars.peers import ALONE, Peers
from dist_mars.share import Share


def peers_of(shares: Sequence[Share]) -> Peers:
    return MeshPeers(shares) if any(share.spread for share in shares) else ALONE


class Axis(NamedTuple):
    """One dimension of a mesh, and the rows of the table whose tensors live on it."""

    group: dist.ProcessGroup
    device_type: str
    rows: Tensor
    repeated: Tensor  # the entries that a lower rank also holds


class MeshPeers(Peers):
    """One all-reduce for each mesh dimension, however many tensors there are."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self._shares = shares
        found: dict[tuple[dist.ProcessGroup, str], list[tuple[int, bool]]] = {}
        for row, share in enumerate(shares):
            if isinstance(share, MeshShare):
                for dim, group in enumerate(share.mesh.get_all_groups()):
                    repeated = dim not in share.splits() and group.rank() > 0
                    found.setdefault((group, share.mesh.device_type), []).append((row, repeated))
        device = shares[0].weight.device
        self._axes = []
        for (group, device_type), entries in found.items():
            rows = upload([row for row, _ in entries], torch.int64, device)
            flags = [flag and column != USED for _, flag in entries for column in range(COLUMNS)]
            mask = upload(flags, torch.bool, device).view(-1, COLUMNS)
            self._axes.append(Axis(group, device_type, rows, mask))

    def start_reduce(self, sums: Tensor, first: int, last: int) -> Callable[[], None]:
        columns = slice(first, last + 1)

        def start(axis: Axis) -> Callable[[], None]:
            part = sums[axis.rows, columns].masked_fill_(axis.repeated[:, columns], 0)
            if part.device.type != axis.device_type:
                part = part.to(axis.device_type)
            work = dist.all_reduce(part, group=axis.group, async_op=True)

            def wait() -> None:
                work.wait()
                sums[axis.rows, columns] = part.to(sums.device)

            return wait

        for axis in self._axes[:-1]:
            start(axis)()
        return start(self._axes[-1])

    def orthogonalize(self, rows: Sequence[int], shards: Sequence[Tensor]) -> list[Tensor]:
        return orthogonalize_shares([self._shares[row] for row in rows], shards)
