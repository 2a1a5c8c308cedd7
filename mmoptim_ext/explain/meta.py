"""Builds models with shapes and no weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _LinspaceOnCpu(TorchFunctionMode):
    """Nearly every backbone reads its drop-path rates out of a `torch.linspace`."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        on_cpu = {'device': 'cpu'} if func is torch.linspace else {}
        return func(*args, **{**(kwargs or {}), **on_cpu})


@contextlib.contextmanager
def no_weights() -> Iterator[None]:
    with torch.device('meta'), _LinspaceOnCpu():
        yield


def wants_weights(error: BaseException) -> bool:
    """Tell whether real weights might cure an error. A typo is not worth allocating 7B for."""
    from_torch = isinstance(error, RuntimeError) or 'meta' in str(error).lower()
    return from_torch or (error.__cause__ is not None and wants_weights(error.__cause__))
