"""Stops a run whose every step is skipped, which would otherwise end with its first weights."""

import torch

from dist_mars.algorithm.clip import USED
from dist_mars.engine.step import Step
from dist_mars.primitives.readback import Readback
from dist_mars.primitives.upload import capturing


class SkipLimit:
    """Counts whole steps that were skipped in a row. A GPU's count is read one step late."""

    def __init__(self) -> None:
        self.limit = 100  # 0 for none
        self._count = torch.zeros((), dtype=torch.int64, device="cpu")
        self._unread: list[Readback] = []

    def count(self, step: Step) -> None:
        device = step.sums.device
        if not self.limit or step.has_skipped is None or step.sums.is_meta or capturing(device):
            return
        is_skipped = ~step.sums.detach()[:, USED].any() & step.has_skipped
        self._count = (self._count.to(device, non_blocking=step.sums.is_cuda) + 1) * is_skipped
        self._unread.append(Readback(self._count))

    def check(self) -> None:
        while len(self._unread) > self._count.is_cuda:
            if self._unread.pop(0).tolist() >= self.limit:
                self._count, self._unread = torch.zeros_like(self._count), []
                raise RuntimeError(
                    f"the last {self.limit} steps were all skipped, since each had an inf or a NaN "
                    "in its gradients. torch.autograd.detect_anomaly() can find where that arises."
                )
