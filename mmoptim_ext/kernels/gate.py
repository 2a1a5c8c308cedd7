"""Clipping and skipping, decided by a norm that the host has not read yet."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

LARGEST = torch.finfo(torch.float32).max


class Gate:
    """Tells a step what to do about the norm of its gradients.

    Kernels on a device take `norm` as it is. Only `value` and the methods that use it wait for it.

    Attributes:
        max_norm: The gradients count as if they had been clipped to this norm.
        limit: The step is skipped unless the norm is at most this. None never skips.
    """

    def __init__(self, norm: Tensor, max_norm: float = math.inf) -> None:
        self.norm, self.max_norm = norm, max_norm
        self.limit: float | None = None

    def skip_above(self, limit: float) -> None:
        # Rounded as a kernel rounds it, so that the host and the device decide alike.
        self.limit = torch.tensor(min(limit, LARGEST), dtype=torch.float32, device='cpu').item()

    @functools.cached_property
    def value(self) -> float:
        return float(self.norm)

    def skips(self) -> bool:
        return self.limit is not None and not self.value <= self.limit

    def clips(self) -> bool:
        return self.max_norm < math.inf and self.value + 1e-6 > self.max_norm

    def clip(self, grads: Sequence[Tensor]) -> None:
        """Clip in place. The gradients share a device."""
        if grads and self.clips():
            factor = self.max_norm / (self.norm.to(grads[0].device) + 1e-6)
            for grad in (grad for grad in grads if grad.is_sparse):
                grad.mul_(factor)
            if dense := [grad for grad in grads if grad.numel() and not grad.is_sparse]:
                torch._foreach_mul_(dense, factor)

    def for_fused(self, device: torch.device) -> dict[str, Tensor]:
        """Return the arguments by which torch's fused optimizers clip and skip on `device`."""
        arguments = {}
        if self.clips() if device.type == 'cpu' else self.max_norm < math.inf:
            arguments['grad_scale'] = ((self.norm + 1e-6) / self.max_norm).clamp(min=1)
        if self.limit is not None and device.type != 'cpu':
            arguments['found_inf'] = ~(self.norm <= self.limit)
        return {key: value.to(device, torch.float32) for key, value in arguments.items()}


#: Neither clips nor skips.
OPEN = Gate(torch.zeros((), dtype=torch.float32, device='cpu'))
