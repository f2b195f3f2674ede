"""Turns the momentum into an update direction, for the matrix types. Scriptable.

The kernels compute an elementwise type's direction, as update.py does. For a matrix type they
update only the momentum, which is then turned into a direction here, in place and in bf16.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dist_mars.algorithm.newton_schulz import batch_size, orthogonalize
from dist_mars.options import Options
from dist_mars.primitives.blocks import numel


class Preconditioner(NamedTuple):
    """The options that a matrix type reads."""

    kind: str
    stacked: bool
    split_sizes: int | list[int] | None
    split_dim: int
    transposed: bool
    ns_steps: int
    ns_coefficients: tuple[float, float, float]
    beta2: float
    eps: float


def make_preconditioner(o: Options) -> Preconditioner:
    return Preconditioner(
        o.mars_type, o.stacked, o.split_sizes, o.split_dim, o.transposed, o.ns_steps,
        o.ns_coefficients, o.betas[1], o.eps,
    )  # fmt: skip


def is_elementwise(kind: str) -> bool:
    return kind in ["adamw", "lion", "adamax"]


class Part(NamedTuple):
    """One of the submatrices that split_sizes cuts each matrix of a tensor into."""

    start: int  # along split_dim
    rows: int
    cols: int
    first_neuron: int  # in the matrix's row_sq
    neurons: int  # its rows, or if it is transposed its columns


def num_batch_dims(p: Preconditioner, shape: list[int]) -> int:
    """Returns how many of a tensor's leading dimensions are batch dimensions."""
    return len(shape) - 2 if p.stacked else 0


def matrix_shape(p: Preconditioner, shape: list[int]) -> list[int]:
    first = num_batch_dims(p, shape)
    return [shape[first], numel(shape[first + 1 :])]


def split_parts(p: Preconditioner, shape: list[int]) -> list[Part]:
    rows, cols = matrix_shape(p, shape)
    length, given = cols if p.split_dim == 1 else rows, p.split_sizes
    sizes = [length]
    if isinstance(given, list):
        sizes = given
    elif isinstance(given, int) and length > 0:
        sizes = [min(given, length - start) for start in range(0, length, given)]
    if sum(sizes) != length:
        raise ValueError(
            f"split_sizes={sizes} add up to {sum(sizes)}, but a tensor of shape {_text(shape)} "
            f"has matrices of {length} along split_dim={p.split_dim}"
        )
    parts: list[Part] = []
    start = 0
    for i, size in enumerate(sizes):
        sides = [rows, size] if p.split_dim == 1 else [size, cols]
        neurons = sides[int(p.transposed)]
        first = start if p.split_dim == int(p.transposed) else i * neurons
        parts.append(Part(start, sides[0], sides[1], first, neurons))
        start += size
    return parts


def _text(shape: list[int]) -> str:
    return "(" + ", ".join([str(size) for size in shape]) + ")"


def row_sq_shape(p: Preconditioner, shape: list[int]) -> list[int]:
    """Returns the shape of NorMuon's row_sq. A split along the inputs needs a copy per part."""
    sizes, parts = shape[: num_batch_dims(p, shape)], len(split_parts(p, shape))
    if p.split_dim != int(p.transposed) and parts > 1:
        sizes.append(parts)
    sizes.append(matrix_shape(p, shape)[int(p.transposed)])
    return sizes


def gain(p: Preconditioner, part: Part) -> float:
    """Returns the factor on a part's direction. The kernels apply the first part's, in fp32."""
    if p.kind == "shampoo":
        return math.sqrt(max(1.0, part.neurons / max(part.rows + part.cols - part.neurons, 1)))
    return 0.2 * math.sqrt(max(part.rows, part.cols))


def norm_floor(active: Tensor) -> Tensor:
    """Returns the least norm to divide each matrix by, given whether its gradient is not all zero.

    Without a floor, an idle expert would move at full speed for as long as any momentum is left.
    With one for every matrix, a gradient that is merely tiny would lose its step.
    """
    return torch.where(active > 0, 2.0**-118, 1e-6).reshape(-1)


def precondition(p: Preconditioner, momenta: Tensor, row_sq: Tensor | None, active: Tensor) -> None:
    """Turns a contiguous batch of full tensors' momenta into directions, in place."""
    if momenta.numel() == 0:
        return
    shape = list(momenta.shape[1:])
    rows, cols = matrix_shape(p, shape)
    matrices, parts = momenta.view(-1, rows, cols), split_parts(p, shape)
    for part in parts:
        length = part.cols if p.split_dim == 1 else part.rows
        own: Tensor | None = None
        if row_sq is not None:
            own = row_sq.view(len(matrices), -1).narrow(1, part.first_neuron, part.neurons)
        some = matrices.narrow(1 + p.split_dim, part.start, length)
        precondition_matrices(p, some, own, active, gain(p, part) / gain(p, parts[0]))


def precondition_matrices(
    p: Preconditioner, matrices: Tensor, row_sq: Tensor | None, active: Tensor, extra: float
) -> None:
    """Orthogonalises full matrices in place, and multiplies the result by `extra`."""
    floor, size = norm_floor(active), batch_size(matrices)
    for start in range(0, len(matrices), size):
        batch, end = matrices[start : start + size], start + size
        given = batch.clone() if batch.requires_grad else batch  # autograd needs what we overwrite
        u = orthogonalize(given, p.ns_steps, p.ns_coefficients, floor[start:end])
        if row_sq is not None:
            u = _normalize_rows(p, u, row_sq[start:end])
        batch.copy_(u if extra == 1.0 else u.float() * extra)


def _normalize_rows(p: Preconditioner, o: Tensor, row_sq: Tensor) -> Tensor:
    """Divides each neuron's row by its running RMS, then restores the matrix's norm (NorMuon)."""
    inputs, o = 1 if p.transposed else 2, o.to(row_sq.dtype)
    # A CPU is slow to take the norms of columns.
    norms = torch.linalg.vector_norm(o.mT.contiguous() if p.transposed else o, dim=[2])
    r = p.beta2 * row_sq.clone() + (1 - p.beta2) * norms.square() / o.size(inputs)
    row_sq.copy_(r)
    # The floors keep a row or a matrix of zeros at zero, also with eps=0.
    denom = (r.sqrt() + p.eps).clamp(min=1e-30)
    before = torch.linalg.vector_norm(norms, dim=[1], keepdim=True)
    after = torch.linalg.vector_norm(norms / denom, dim=[1], keepdim=True).clamp(min=1e-30)
    return o * (before / after / denom).unsqueeze(inputs)
