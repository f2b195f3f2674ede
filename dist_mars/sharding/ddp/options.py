"""The arguments of register_ddp."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class HookOptions:
    step_in_backward: bool = False
    reduce_dtype: torch.dtype | None = None
    shard_grads: bool = True
    overlap_gather: bool = False
    compress: bool = False
    shard_size: int | None = None

    def __post_init__(self) -> None:
        if self.reduce_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"Invalid reduce_dtype: {self.reduce_dtype!r}")
        for name, flag in vars(self).items():
            if name not in ("reduce_dtype", "shard_size") and flag not in (True, False, None):
                raise ValueError(f"Invalid {name} value: {flag!r} (must be True or False)")
        if self.shard_size is not None and (
            type(self.shard_size) is not int or self.shard_size < 1
        ):
            raise ValueError(f"Invalid shard_size: {self.shard_size!r} (must be 1 or more)")
        if self.compress and self.reduce_dtype is not None:
            raise ValueError("compress=True sends gradients in 8 bits; leave out reduce_dtype")
