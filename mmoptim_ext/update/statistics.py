"""The running statistics of norm layers, which a bad batch spoils in its forward pass."""

import operator
from collections import defaultdict

import torch
from torch import Tensor, nn

from ..compat.averaging import own_buffers
from ..kernels.layouts import copy_all


class Statistics:
    """Keeps a copy of them from the last good update."""

    def __init__(self, model: nn.Module) -> None:
        self.norms = [m for m in model.modules() if getattr(m, 'track_running_stats', False)]
        self.copy: list[Tensor] = []
        self._seen: list[Tensor | None] = []
        self._alike: list[list[Tensor]] = []

    def __getstate__(self) -> dict:
        return vars(self) | dict(_seen=[])  # a pickle would part the views from their buffers

    def _buffers(self) -> list[list[Tensor]]:
        """Return the buffers as vectors, in lists that can each be copied with one call."""
        buffers = own_buffers(self.norms)
        if len(buffers) != len(self._seen) or any(map(operator.is_not, buffers, self._seen)):
            ready = [b for b in buffers if b is not None and not nn.parameter.is_lazy(b)]
            alike = defaultdict(list)
            for buffer in ready:
                vector = buffer if buffer.ndim == 1 else buffer.view(-1)
                alike[buffer.device, buffer.dtype, buffer.ndim].append(vector)
            self._alike = list(alike.values())
            self._seen = [None if nn.parameter.is_lazy(b) else b for b in buffers]
        return self._alike

    def take(self) -> list[Tensor]:
        return [torch.cat(same) for same in self._buffers()]

    def restore(self, values: list[Tensor]) -> None:
        for same, joined in zip(self._buffers(), values):
            parts = joined.to(same[0].device).split([len(buffer) for buffer in same])
            copy_all(same, parts)

    def repair(self) -> None:
        """Put the copy back wherever a statistic is not finite, without waiting for the device."""
        pairs = zip(self.take(), self.copy)
        self.restore([now.where(now.isfinite(), old.to(now.device)) for now, old in pairs])
