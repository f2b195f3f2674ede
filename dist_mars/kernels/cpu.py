"""Calls the compiled kernel in cpu.cpp."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from dist_mars.algorithm.rule import Rule
from dist_mars.kernels import tables
from dist_mars.kernels.base import Kernel, Operands
from dist_mars.primitives import library

# Sums are added chunk by chunk, in order, so they do not depend on the number of threads.
CHUNK = 1 << 16
MEASURE, COUNT, APPLY, MEASURE_AND_APPLY, WRITE_MOMENTA, MOVE = range(6)


class CpuKernel(Kernel):
    name = "fused-cpu"

    def __init__(self, tensors: Sequence[Operands]) -> None:
        super().__init__(tensors)
        self._weights_dtype, self._moments_dtype = tables.dtype_ids(tensors)
        table, self._chunks = tables.tensor_table(tensors, CHUNK)
        self._tensors = array("q", table)
        self._partials = array("d", [0.0]) * (3 * self._chunks)
        self._directions, self._gains = array("q"), array("d")
        self._library = library.load()

    def bind(self, grads: Sequence[Tensor | None], rules: Sequence[Rule], guarded: bool) -> None:
        grads, addresses, dtype = tables.prepare_grads(grads, self.tensors[0].weight)
        super().bind(grads, rules, guarded)
        self._dtypes = self._weights_dtype, library.DTYPE_IDS[dtype], self._moments_dtype
        self._grads = array("q", addresses)
        self._rules = array("d", tables.rule_table(rules))

    def measure(self) -> Tensor:
        return self._run(MEASURE, self.new_sums())

    def count(self, sums: Tensor) -> None:
        self._run(COUNT, sums)

    def apply(self, sums: Tensor) -> None:
        self._run(APPLY, sums)

    def measure_and_apply(self) -> Tensor:
        return self._run(MEASURE_AND_APPLY, self.new_sums())

    def write_momenta(self, targets: Sequence[Tensor | None], sums: Tensor) -> None:
        self._directions = array("q", tables.addresses_of(targets))
        self._run(WRITE_MOMENTA, sums)

    def move(self, directions: Sequence[Tensor | None], gains: list[float], sums: Tensor) -> None:
        self._directions = array("q", tables.addresses_of(directions))
        self._gains = array("d", gains)
        self._run(MOVE, sums)

    def _run(self, phase: int, sums: Tensor) -> Tensor:
        inputs = self._tensors, self._grads, self._rules, self._directions, self._gains
        self._library.mars_run(
            *(values.buffer_info()[0] for values in (*inputs, self._partials)),
            sums.data_ptr(),
            len(self.tensors),
            self._chunks,
            CHUNK,
            *self._dtypes,
            phase,
            torch.get_num_threads(),
        )
        return sums
