"""Newton-Schulz orthogonalisation, which the matrix types use. Scriptable."""

import torch
from torch import Tensor

from dist_mars.compat.private import cpu_multiplies_bf16


def orthogonalize(matrices: Tensor, steps: int, coefficients: tuple[float, float, float]) -> Tensor:
    """Runs Newton-Schulz steps in bf16 on a batch of matrices."""
    a, b, c = coefficients
    tall = matrices.size(1) > matrices.size(2)
    held = _type_for_products(matrices)
    x = _rounded(matrices.transpose(1, 2) if tall else matrices, held)
    if x.is_cpu and held == torch.bfloat16:
        x = x.contiguous()  # or each of the first products would copy it
    norm = torch.linalg.vector_norm(x, dim=[1, 2], keepdim=True, dtype=torch.float64)
    x = _rounded(x / _rounded(norm, held).clamp(min=1e-30), held)
    for _ in range(steps):
        gram = _rounded(_gram(x), held)
        polynomial = _rounded(_polynomial(gram, b, c), held)
        x = _rounded(torch.baddbmm(x, polynomial, x, beta=a), held)
    return (x.transpose(1, 2) if tall else x).to(torch.bfloat16)


def _gram(x: Tensor) -> Tensor:
    half = _half(x)
    if half == 0:
        return torch.bmm(x, x.transpose(1, 2))
    # Given a transposed slice, a CPU would copy it itself, and slowly.
    upper, lower = x[:, :half], x[:, half:].clone()
    return _mirrored(torch.bmm(upper, x.transpose(1, 2)), torch.bmm(lower, lower.transpose(1, 2)))


def _polynomial(gram: Tensor, b: float, c: float) -> Tensor:
    half = _half(gram)
    if half == 0:
        return torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    upper, lower = gram[:, :half], gram[:, half:].clone()
    corner = torch.baddbmm(lower[:, :, half:], lower, lower.transpose(1, 2), beta=b, alpha=c)
    return _mirrored(torch.baddbmm(upper, upper, gram, beta=b, alpha=c), corner)


def _half(x: Tensor) -> int:
    """Returns where to split a symmetric product to skip a quarter of it, or 0 if it is small."""
    return x.size(1) // 128 * 64 if x.size(1) >= (512 if x.is_cpu else 2048) else 0


def _mirrored(upper: Tensor, corner: Tensor) -> Tensor:
    beside = upper[:, :, upper.size(1) :].transpose(1, 2)
    return torch.cat([upper, torch.cat([beside, corner], dim=2)], dim=1)


def _type_for_products(matrices: Tensor) -> torch.dtype:
    """Returns the matmul dtype. On a CPU, bf16 pays only with native support and large matrices."""
    native = not matrices.is_cpu
    if not torch.jit.is_scripting():
        native = native or (min(matrices.shape[1:]) >= 256 and cpu_multiplies_bf16())
    return torch.bfloat16 if native else torch.float32


def _rounded(x: Tensor, held: torch.dtype) -> Tensor:
    return x.to(torch.bfloat16).to(held)
