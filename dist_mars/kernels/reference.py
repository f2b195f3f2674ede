"""Wraps algorithm/update.py as a kernel."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dist_mars.algorithm.clip import AGREE
from dist_mars.algorithm.quantization import dequantize
from dist_mars.algorithm.rule import Rule
from dist_mars.algorithm.update import apply, count, matrix_momentum, measure, move_along
from dist_mars.kernels.base import Kernel, Operands


class ReferenceKernel(Kernel):
    name = "reference"

    def measure(self) -> Tensor:
        sums = self.new_sums()
        for i, tensor, grad, _ in self.present():
            sums[i] = measure(grad, dequantize(tensor.state).get("last_grad"))
        return sums

    def count(self, sums: Tensor) -> None:
        with torch.no_grad():
            for i, tensor, grad, rule in self.present():
                if rule.caution:
                    numel = math.prod(tensor.shape)
                    sums[i, AGREE] = count(tensor.weight, grad, tensor.state, rule, sums[i], numel)

    def apply(self, sums: Tensor) -> None:
        for i, tensor, grad, rule in self.present():
            self.apply_one(tensor, grad, rule, sums[i])

    def apply_one(self, t: Operands, grad: Tensor, rule: Rule, sums: Tensor) -> None:
        apply(t.weight, grad, t.state, rule, sums, math.prod(t.shape), t.place, self.guarded)

    def write_momenta(self, targets: Sequence[Tensor | None], sums: Tensor) -> None:
        for i, tensor, grad, rule in self.present():
            if (target := targets[i]) is not None:
                target.copy_(matrix_momentum(tensor.state, grad, rule, sums[i]))

    def move(self, directions: Sequence[Tensor | None], gains: list[float], sums: Tensor) -> None:
        for i, tensor, _, rule in self.present():
            if (direction := directions[i]) is not None:
                move_along(tensor.weight, tensor.state, rule, direction, gains[i], sums[i])

    def present(self) -> Iterator[tuple[int, Operands, Tensor, Rule]]:
        for i, (tensor, grad) in enumerate(zip(self.tensors, self.grads)):
            if grad is not None:
                yield i, tensor, grad, self.rules[tensor.rule]
