"""Memory that is kept between steps: on a CPU, fresh pages cost more than arithmetic on them."""

import math

import torch
from torch import Tensor


class Scratch:
    """One block, which grows to the largest request. Each request overwrites the one before."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._memory: Tensor | None = None
        self._views: dict[tuple, tuple[Tensor, tuple[Tensor, ...]]] = {}

    def trim(self, limit: int) -> None:
        """Give up the block if it has more than `limit` bytes."""
        if self._memory is not None and len(self._memory) > limit:
            self.clear()

    def take(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return an uninitialized tensor, and its slices along the first dimension."""
        key = shape, dtype, device
        if key not in self._views:
            size = math.prod(shape) * dtype.itemsize
            if self._memory is None or len(self._memory) < size or self._memory.device != device:
                self.clear()
                self._memory = torch.empty(size, dtype=torch.uint8, device=device)
            stacked = self._memory[:size].view(dtype).view(shape)
            self._views[key] = stacked, stacked.unbind()
        return self._views[key]
