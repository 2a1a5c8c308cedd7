"""The float32 value behind a half-precision weight.

It is kept as a remainder in the optimizer's state. For bfloat16 that is the 16 bits which rounding
took off, as int16. For float16 it is the difference, as float32. A remainder never changes what its
weight rounds to, so a weight that other code has set wins over the old value.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .layouts import copy_all, dense_strides

REMAINDER = 'weight_remainder'
#: The dtypes of half-precision weights, each with that of its remainder.
HALVES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}


def joined(
    tensors: Sequence[Tensor], like: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """Copy into one flat tensor. Return it, and its pieces laid out as `like`."""
    sizes = [tensor.numel() for tensor in like]
    flat = torch.empty(sum(sizes), dtype=dtype, device=like[0].device)
    pieces = [p.as_strided(t.shape, dense_strides(t)) for p, t in zip(flat.split(sizes), like)]
    copy_all(pieces, [t.to_dense() if t.is_sparse else t for t in tensors])
    return flat, pieces


class Masters:
    """Float32 copies of half-precision weights, with their remainders if they have any."""

    def __init__(self, weights: Sequence[Tensor], remainders: Sequence[Tensor] | None) -> None:
        self._weights, self._remainders = weights, remainders
        self._flat, self.values = flat, _ = joined(weights, weights, torch.float32)
        if remainders is None:
            return
        self._low, self._lows = low, _ = joined(remainders, weights, remainders[0].dtype)
        if low.dtype is torch.int16:
            # Beside a weight that was set to zero, a negative remainder would give NaN's bits.
            flat.view(torch.int32).add_(low.mul_(flat.bool()))
        else:
            flat.copy_((flat + low).where((flat + low).half() == flat, flat))

    def store(self) -> None:
        """Write the values back into the weights and the remainders."""
        flat = self._flat
        if self._remainders is not None:
            if self._low.dtype is torch.int16:
                # CUDA's NaN has all its low bits set, and rounding them up would give -0.
                bits = flat.nan_to_num_(math.nan, math.inf, -math.inf).view(torch.int32)
                bits.sub_(self._low.copy_(bits))
            else:
                torch.sub(flat, flat.half(), out=self._low)
            copy_all(self._remainders, self._lows)
        copy_all(self._weights, self.values)


@contextlib.contextmanager
def unrounded_loading(optimizer: Optimizer) -> Iterator[None]:
    """Keep `load_state_dict` from casting the state to the dtype of half-precision weights."""
    loaded: dict[str, Any] = {}

    def restore(_: Optimizer) -> None:
        for group, saved_group in zip(optimizer.param_groups, loaded['param_groups']):
            for param, index in zip(group['params'], saved_group['params']):
                for key, value in loaded['state'].get(index, {}).items():
                    if param.dtype in HALVES and torch.is_tensor(value) and key != 'step':
                        optimizer.state[param][key] = value.to(param.device, copy=True)

    # Other pre-hooks may reorder the state. Ours is registered last, so it sees their result.
    with (
        optimizer.register_load_state_dict_pre_hook(lambda _, final: loaded.update(final)),
        optimizer.register_load_state_dict_post_hook(restore, prepend=True),
    ):
        yield
