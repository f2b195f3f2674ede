"""The hash behind all rounding noise. lanes.h and triton_memory.py have the same. Scriptable."""

from torch import Tensor


def hashed(x: Tensor) -> Tensor:
    """Hashes the low 32 bits of each int64 into 32 random bits."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)
