"""Whether tensors are laid out as a kernel assumes, and a quick way to ask again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

PLAIN_TYPES = {torch.nn.Parameter, Tensor}  # a subclass may not own the memory that it shows


def in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def is_dense(tensor: Tensor) -> bool:
    """Do the elements fill one block of memory, in any order?"""
    return tensor.is_contiguous() or in_memory_order(tensor).is_contiguous()


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides for a copy of `tensor`: its own, unless it has gaps."""
    return (tensor if is_dense(tensor) else torch.empty_like(tensor, device='meta')).stride()


def alike(tensors: Sequence[Tensor]) -> bool:
    """Say whether all are dense tensors of one shape, device and order in memory."""
    if not all(type(t) in PLAIN_TYPES and t.layout is torch.strided for t in tensors):
        return False
    if len({(t.shape, t.device) for t in tensors}) > 1:
        return False
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    # The stride of a dimension of size 1 moves no element.
    orders = {tuple(s for s, size in zip(t.stride(), t.shape) if size > 1) for t in tensors}
    return len(orders) == 1 and is_dense(tensors[0])


def snapshot(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a test of whether its arguments have the layouts that `tensors` have now.

    It covers type, shape, strides, dtype and device, holds no tensor, and is many times as fast as
    `alike`. It is the private guard of torch.compile; without that, the test always says no.
    """
    is_strided = all(tensor.layout is torch.strided for tensor in tensors)
    return _guard(tensors) if is_strided and _guard_works() else lambda *_: False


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


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Send numbers to a device without waiting for it."""
    tensor = torch.from_numpy(np.asarray(values)).to(dtype)  # numpy reads a list faster
    return (tensor.pin_memory() if device.type == 'cuda' else tensor).to(device, non_blocking=True)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))
