"""Newton-Schulz on sharded matrices: each goes to one rank, and its result comes back in shards."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from dist_mars.mesh.blocks import balance, block
from dist_mars.mesh.share import MeshShare
from dist_mars.peers import orthogonalize_all
from dist_mars.share import Share


def orthogonalize_shares(shares: Sequence[Share], shards: Sequence[Tensor]) -> list[Tensor]:
    results = list(shards)
    whole: list[int] = []
    split_once: dict[dist.ProcessGroup, list[tuple[int, int]]] = {}
    for i, share in enumerate(shares):
        if not isinstance(share, MeshShare) or not share.splits():
            whole.append(i)
            continue
        (mesh_dim, dim), *more = share.splits().items()
        if more or type(share.placements[mesh_dim]) is not Shard:
            results[i] = _gathered(share, shards[i])
        else:
            split_once.setdefault(share.mesh.get_group(mesh_dim), []).append((i, dim))
    for i, result in zip(whole, orthogonalize_all([shards[i] for i in whole])):
        results[i] = result
    for group, entries in split_once.items():
        members, dims = zip(*entries)
        shapes = [shares[i].param.shape for i in members]
        for i, result in zip(
            members, _on_owners([shards[i] for i in members], shapes, dims, group)
        ):
            results[i] = result
    return results


def _gathered(share: MeshShare, shard: Tensor) -> Tensor:
    """For a matrix split in two ways at once: every rank does the whole of it."""
    spread = share.wrap(shard)
    assert isinstance(spread, DTensor)
    return share.part_of(orthogonalize_all([spread.full_tensor()])[0]).to(shard.device)


def _cost(shape: Sequence[int]) -> int:
    short, long = sorted((shape[0], math.prod(shape[1:])))
    return short * short * (2 * long + short)


def _on_owners(
    shards: Sequence[Tensor],
    shapes: Sequence[Sequence[int]],
    dims: Sequence[int],
    group: dist.ProcessGroup,
) -> list[Tensor]:
    ranks, me = group.size(), group.rank()
    owners = balance([_cost(shape) for shape in shapes], ranks)
    by_owner: list[list[int]] = [[] for _ in range(ranks)]
    for i, owner in enumerate(owners):
        by_owner[owner].append(i)
    mine = [shards[0].new_empty(shapes[i]) for i in by_owner[me]]

    def blocks(matrices: Sequence[Tensor]) -> list[list[Tensor]]:
        return [
            [
                matrix.narrow(dims[i], *block(shapes[i][dims[i]], ranks, rank))
                for i, matrix in zip(by_owner[me], matrices)
            ]
            for rank in range(ranks)
        ]

    # Once sent, a shard is overwritten with its result.
    results = [shard.clone() for shard in shards]
    held = [[results[i] for i in members] for members in by_owner]
    _exchange(held, blocks(mine), shards[0], group)
    _exchange(blocks(orthogonalize_all(mine)), held, shards[0], group)
    return results


def _exchange(
    sent: list[list[Tensor]], received: list[list[Tensor]], like: Tensor, group: dist.ProcessGroup
) -> None:
    """One all-to-all. Both lists have a list of tensors for each rank."""
    sizes_out, sizes_in = ([sum(t.numel() for t in ts) for ts in side] for side in (sent, received))
    source = torch.cat([like.new_empty(0), *(t.flatten() for ts in sent for t in ts)])
    if dist.get_backend(group) == "nccl" and not source.is_cuda:
        source = source.cuda()  # FSDP2 has offloaded the state
    arrived = source.new_empty(sum(sizes_in))
    dist.all_to_all_single(arrived, source, sizes_in, sizes_out, group=group)
    targets = [t for ts in received for t in ts]
    if targets:
        for target, values in zip(targets, arrived.split([t.numel() for t in targets])):
            target.copy_(values.view(target.shape))
