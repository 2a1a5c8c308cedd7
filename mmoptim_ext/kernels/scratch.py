"""Memory that is kept between steps: on a CPU, fresh pages cost more than arithmetic on them."""

import math

import torch
from torch import Tensor


class Scratch:
    """One block, which grows to the largest request. Each request overwrites the one before."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None
        self._views: dict[tuple, tuple[Tensor, tuple[Tensor, ...]]] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return Scratch, ()

    def take(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, strides: tuple = ()
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return an uninitialized tensor, and its slices along the first dimension.

        The slices have `strides` if those are given. Only a CPU's memory is kept, as a GPU's
        allocator does that itself.
        """
        key = shape, dtype, device, strides
        if key in self._views:
            return self._views[key]
        size, memory = math.prod(shape) * dtype.itemsize, self._memory
        if memory is None or len(memory) < size or memory.device != device:
            self._views, self._memory, memory = {}, None, None  # free it before taking more
            memory = torch.empty(size, dtype=torch.uint8, device=device)
        stacked = memory[:size].view(dtype).view(shape)
        if strides:
            stacked = stacked.as_strided(shape, (math.prod(shape[1:]), *strides))
        taken = stacked, stacked.unbind()
        if memory.is_cpu:
            self._memory, self._views[key] = memory, taken
        return taken
