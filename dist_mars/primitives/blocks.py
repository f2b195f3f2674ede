"""Divides a tensor into the blocks that share a scale when it is quantized. Scriptable."""


def block_size() -> int:
    return 128


def row_dim(shape: list[int]) -> int:
    """Returns the dimension where a row starts: the last, or an earlier one if rows are short."""
    dim, length = len(shape) - 1, shape[-1]
    while dim > 1 and length < block_size() // 2:
        dim -= 1
        length *= shape[dim]
    return dim


def numel(sizes: list[int]) -> int:
    product = 1
    for size in sizes:
        product *= size
    return product


def is_worth_quantizing(shape: list[int]) -> bool:
    return len(shape) >= 2 and numel(shape) >= 4096 and numel(shape[1:]) >= 8


def scales_shape(shape: list[int]) -> list[int]:
    dim = row_dim(shape)
    sizes = shape[:dim]
    sizes.append((numel(shape[dim:]) + block_size() - 1) // block_size())
    return sizes


def splits_a_block(shape: list[int], dim: int, pieces: int) -> bool:
    """Returns whether `pieces` shards along `dim` would split a block between two ranks."""
    if pieces == 1 or dim < row_dim(shape):
        return False
    even = dim == row_dim(shape) and shape[dim] % pieces == 0
    return not (even and numel(shape[dim:]) // pieces % block_size() == 0)
