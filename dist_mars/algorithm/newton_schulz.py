"""Newton-Schulz orthogonalisation, which the matrix types use. Scriptable.

A step is X = (a I + Z) X, with Z = b R + c R R and the Gram matrix R = X X^T. For a long matrix, a
run of several steps works on the small R alone, and is then applied to X in one product. All other
products are symmetric, so only their upper blocks are computed.
"""

import torch
from torch import Tensor

from dist_mars.compat.private import cpu_multiplies_bf16


def orthogonalize(
    matrices: Tensor, steps: int, coefficients: tuple[float, float, float], floor: Tensor
) -> Tensor:
    """Runs the steps on a batch of bf16 matrices, each over its norm or, if larger, its `floor`."""
    (_, rows, cols), (a, b, c) = matrices.shape, coefficients
    is_bounded = _is_bounded(coefficients, steps)
    x, scale = _normalize(matrices, floor, product_dtype(matrices, is_bounded))
    if len(x) == 1:  # on a CPU, only the products of single matrices read a slice in place
        x = x[0]
    on_gram = is_bounded and 2 * max(rows, cols) >= 3 * min(rows, cols)
    runs = _runs(steps, on_gram, x.dtype)
    for i, count in enumerate(runs):
        wide = x.mT if rows > cols else x
        r = _symmetric(wide, wide, None, 0.0, scale * scale)
        z = _symmetric(r, r, r, b, c)
        # A single step adds a X in the product, where rounding cannot scale every singular value.
        q = z if count == 1 else _steps_on_gram(r, z, count, coefficients)
        left, right = (x, q) if rows > cols else (q, x)
        factor = scale if i == len(runs) - 1 else 1.0
        x = _product(left, right, x if count == 1 else None, factor * a, factor)
    return (x if steps > 0 else x * scale).to(torch.bfloat16).reshape(matrices.shape)


def _runs(steps: int, on_gram: bool, dtype: torch.dtype) -> list[int]:
    """Splits the steps into runs, each of which starts from a new Gram matrix.

    At low rank, the rounding errors of three steps can carry a singular value to where further
    steps diverge. So only the last run has three, and none has in bf16.
    """
    if not on_gram:
        return [1] * steps
    counts = [2] * (steps // 2)
    if steps % 2 == 1:
        counts.append(3 if steps > 1 and dtype != torch.bfloat16 else 1)
    return counts[1:] if sum(counts) > steps else counts


def _steps_on_gram(
    r: Tensor, z: Tensor, steps: int, coefficients: tuple[float, float, float]
) -> Tensor:
    """Returns the product of these steps' (a I + Z), given the first one's R and Z."""
    a, b, c = coefficients
    q = z.clone()
    q.diagonal(0, -2, -1).add_(a)
    for _ in range(steps - 1):
        half = _symmetric(z, r, r, a, 1.0)
        r = _symmetric(z, half, half, a, 1.0)
        z = _symmetric(r, r, r, b, c)
        q = _symmetric(z, q, q, a, 1.0)
    return q


def _symmetric(x: Tensor, y: Tensor, base: Tensor | None, beta: float, alpha: float) -> Tensor:
    """Returns `beta * base + alpha * x @ y^T`, which must be symmetric."""
    size, width = x.size(-2), _block_width(x.size(-2), x.is_cpu)
    if width >= size:
        return _product(x, y.mT, base, beta, alpha)
    result = x.new_empty([size, size] if x.dim() == 2 else [len(x), size, size])
    for start in range(0, size, width):
        end = min(start + width, size)
        own = None if base is None else base[..., start:end, start:]
        blocks = _product(x[..., start:end, :], y[..., start:, :].mT, own, beta, alpha)
        result[..., start:end, start:] = blocks
        result[..., end:, start:end] = blocks[..., end - start :].mT
    return result


def _product(x: Tensor, y: Tensor, base: Tensor | None, beta: float, alpha: float) -> Tensor:
    """Returns `beta * base + alpha * x @ y`, for matrices or for batches."""
    if base is None:
        if alpha == 1.0:
            return x @ y
        base, beta = x.new_zeros([1]) if x.is_cpu else x.new_empty([1]), 0.0
    if alpha == 0.0:  # a CPU's baddbmm would return garbage in bf16
        return base * beta
    if x.dim() == 2:
        return torch.addmm(base, x, y, beta=beta, alpha=alpha)
    return torch.baddbmm(base, x, y, beta=beta, alpha=alpha)


def _block_width(size: int, on_cpu: bool) -> int:
    """Returns the width of blocks that are large enough to multiply at full speed."""
    blocks = min(max(size // 1024, 1), 4)
    if on_cpu:
        blocks = min(size // 128, 8) if size >= 512 else 1
    return -(-size // (64 * blocks)) * 64


def _is_bounded(coefficients: tuple[float, float, float], steps: int) -> bool:
    """Returns whether no singular value grows beyond 2, so that fp16 cannot overflow."""
    (a, b, c), top = coefficients, 1.02
    for _ in range(steps):
        values = [top * i / 16 for i in range(1, 17)]
        top = max([abs(s * (a + s * s * (b + c * s * s))) for s in values])
        if top > 2:
            return False
    return True


def product_dtype(matrices: Tensor, is_bounded: bool) -> torch.dtype:
    """Returns the matmul dtype. On a CPU, bf16 pays only with native support and large matrices."""
    if not matrices.is_cpu:
        return torch.float16 if is_bounded else torch.bfloat16
    native = False
    if not torch.jit.is_scripting():
        native = min(matrices.shape[1:]) >= 256 and cpu_multiplies_bf16()
    return torch.bfloat16 if native else torch.float32


def batch_size(matrices: Tensor) -> int:
    """Returns how many to orthogonalise at once. A CPU gains only for those in its caches."""
    _, rows, cols = matrices.shape
    if matrices.is_cpu and min(rows, cols) >= 256:
        return 1
    return max(1, (1 << 21 if matrices.is_cpu else 1 << 26) // (rows * cols))


def _normalize(x: Tensor, floor: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """Returns matrices in `dtype` that have a norm of 1 once the number multiplies them."""
    norm = torch.linalg.vector_norm(x, dim=[1, 2], keepdim=True, dtype=torch.float64)
    norm = norm.maximum(floor.view(-1, 1, 1))
    if dtype == torch.bfloat16 and x.is_cpu and len(x) == 1 and not x.requires_grad:
        power = norm.log2().ceil().clamp(max=126.0).exp2()  # unlike the norm, it rounds nothing
        return x / power.to(dtype), float(power / norm)
    if dtype != torch.float16:
        return (x / norm.float()).to(dtype), 1.0
    return (x / (norm / 128).float()).to(dtype), 1 / 128  # or a quiet row would round to zero
