"""Loads the compiled C++ library, and numbers the dtypes as it and the Triton programs do."""

import ctypes
import functools
import importlib.util

import torch

DTYPE_IDS = {
    torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3, torch.int8: 4,
}  # fmt: skip


@functools.cache
def load(instruction_set: str | None = None) -> ctypes.CDLL:
    """Loads the build for `instruction_set`: by default, the one that torch uses on this CPU."""
    name = instruction_set or torch.backends.cpu.get_cpu_capability().lower()
    name = name if name in ("avx2", "avx512") else "default"
    spec = importlib.util.find_spec(f"dist_mars.kernels._cpu_{name}")
    if spec is None:
        raise OSError("it was not built; reinstall dist-mars with a C++ compiler on the PATH")
    library = ctypes.CDLL(spec.origin)
    library.mars_run.restype = None
    library.mars_run.argtypes = [ctypes.c_void_p] * 7 + [ctypes.c_int64] * 8
    return library
