"""Launches the Triton programs: four launches a step, three more with caution, two for matrices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dist_mars.algorithm.rule import Rule
from dist_mars.kernels import tables
from dist_mars.kernels import triton_programs as programs
from dist_mars.kernels.base import Kernel, Operands
from dist_mars.kernels.triton_tiles import CHUNK, INT8_REGISTERS
from dist_mars.primitives.library import DTYPE_IDS
from dist_mars.primitives.triton_memory import INT8, WARPS
from dist_mars.primitives.upload import Table, upload


class TritonKernel(Kernel):
    name = "fused-triton"

    def __init__(self, tensors: Sequence[Operands]) -> None:
        super().__init__(tensors)
        self._weights_dtype, self._moments_dtype = tables.dtype_ids(tensors)
        table, self._chunks = tables.tensor_table(tensors, CHUNK.value)
        self._tensors = upload(table, torch.int64, self.device)
        first_chunks = self._tensors.view(len(tensors), -1)[:, -1].contiguous()
        chunks = torch.arange(self._chunks, device=self.device)
        self._owners = torch.searchsorted(first_chunks, chunks, right=True, out_int32=True) - 1
        self._partials = self._tensors.new_zeros(max(self._chunks, 1), 3, dtype=torch.float64)
        self._factors = self._partials.new_zeros(len(tensors), programs.FACTORS_WIDTH.value)
        self._grad_table = Table(torch.int64, self.device)
        self._rule_table = Table(torch.float64, self.device)
        self._direction_table = Table(torch.int64, self.device)
        self._gain_table = Table(torch.float64, self.device)
        quantized = self._moments_dtype == INT8.value
        self._compiler_options = {
            "enable_fp_fusion": True,  # the default, until Triton 3.10
            "maxnreg": INT8_REGISTERS if quantized else None,
        }
        self._launchers: dict[tuple, Any] = {}

    def bind(self, grads: Sequence[Tensor | None], rules: Sequence[Rule], guarded: bool) -> None:
        grads, addresses, dtype = tables.prepare_grads(grads, self.tensors[0].weight)
        super().bind(grads, rules, guarded)
        self._dtypes = self._weights_dtype, DTYPE_IDS[dtype], self._moments_dtype
        self._grads = self._grad_table.of(addresses)
        # A learning rate on the GPU is copied on the device, so a CUDA graph sees it change.
        on_device = {i: r.lr for i, r in enumerate(rules) if not getattr(r.lr, "is_cpu", True)}
        on_host = [r._replace(lr=0.0) if i in on_device else r for i, r in enumerate(rules)]
        self._rules = self._rule_table.of(tables.rule_table(on_host))
        if on_device:
            self._rules = self._rules.view(len(rules), -1).clone()
        for i, lr in on_device.items():
            self._rules[i, programs.LR.value] = lr

    def measure(self) -> Tensor:
        sums = self.new_sums()
        self._per_chunk(programs.measure, self._partials, *self._dtypes[1:])
        self._per_tensor(programs.add_up, self._partials, sums, False)
        return sums

    def count(self, sums: Tensor) -> None:
        self._per_tensor(programs.prepare, self._rules, sums, self._factors, False)
        self._per_chunk(programs.count, self._rules, self._factors, self._partials, *self._dtypes)
        self._per_tensor(programs.add_up, self._partials, sums, True)

    def apply(self, sums: Tensor) -> None:
        self._per_tensor(programs.prepare, self._rules, sums, self._factors, True)
        self._per_chunk(programs.apply, self._rules, self._factors, *self._dtypes)

    def write_momenta(self, targets: Sequence[Tensor | None], sums: Tensor) -> None:
        table = self._direction_table.of(tables.addresses_of(targets))
        self._per_chunk(programs.write_momenta, self._rules, table, sums, *self._dtypes[1:])

    def move(self, directions: Sequence[Tensor | None], gains: list[float], sums: Tensor) -> None:
        table = self._direction_table.of(tables.addresses_of(directions))
        factors = self._gain_table.of(gains)
        self._per_chunk(programs.move, self._rules, table, factors, sums, self._dtypes[0])

    def _per_chunk(self, program: Any, *args: Any) -> None:
        if self._chunks:
            self._launch(program, self._chunks, WARPS, self._owners, *args)

    def _per_tensor(self, program: Any, *args: Any) -> None:
        # One warp: with more, one could write the step counter before another has read it.
        self._launch(program, len(self.tensors), 1, *args)

    def _launch(self, program: Any, size: int, warps: int, *args: Any) -> None:
        args = self._tensors, self._grads, *args
        key = program.fn, *(arg for arg in args if not isinstance(arg, Tensor))
        with torch.cuda.device_of(self._tensors):  # Triton launches on the current GPU
            if key in self._launchers:
                self._launchers[key](*args)
            elif compiled := program[(size,)](*args, num_warps=warps, **self._compiler_options):
                # Looking a program up takes longer than launching it. Caching is safe: each
                # argument starts an allocation, so the alignment compiled for cannot change.
                self._launchers[key] = compiled[(size, 1, 1)]
