"""Whether tensors are laid out as a fused kernel assumes, and a quick way to ask again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

PLAIN_TYPES = (torch.nn.Parameter, Tensor)  # a subclass may not own the memory that it shows

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def alike(tensors: Sequence[Any]) -> bool:
    """Say whether all are dense tensors of one shape, dtype, device and order in memory."""
    if not all(type(t) in PLAIN_TYPES and t.layout is torch.strided for t in tensors):
        return False
    return len({(t.shape, t.dtype, t.device) for t in tensors}) == 1 and any(
        all(t.is_contiguous(memory_format=order) for t in tensors) for order in _FORMATS
    )


def restride(tensor: Tensor, like: Tensor) -> Tensor:
    """View `tensor` with the strides of `like`, to which it is alike.

    They can differ in a dimension of size 1. That moves no element, but up to torch 2.4 CUDA's
    kernels refuse it.
    """
    return tensor.as_strided(like.shape, like.stride())


def snapshot(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a test of whether its arguments have the layouts that `tensors` have now.

    It covers type, shape, strides, dtype and device, holds no tensor, and is many times as fast as
    `alike`. It is the private guard of torch.compile; without that, the test always says no.
    """
    return _guard(tensors) if _guard_works() else lambda *_: False


def _guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    guards: Any = torch._C._dynamo.guards
    check = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    length = len(tensors)
    return lambda *others: len(others) == length and check(*others)


@functools.cache
def _guard_works() -> bool:
    square = torch.zeros(2, 2, dtype=torch.float32, device='cpu')
    changed = [square.t(), square[:1], square.double(), square.to('meta'), square.to_sparse(), None]
    try:
        same = _guard([square])
        return same(square.clone()) and not any(map(same, changed))
    except (AttributeError, RuntimeError, TypeError):
        return False
