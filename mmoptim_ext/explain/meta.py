"""Builds models with shapes and no weights."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..compat import pretrained


class _LinspaceOnCpu(TorchFunctionMode):
    """Nearly every backbone reads its drop-path rates out of a `torch.linspace`."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        on_cpu = {'device': 'cpu'} if func is torch.linspace else {}
        return func(*args, **{**(kwargs or {}), **on_cpu})


def without_weights(build: Callable[[], nn.Module]) -> nn.Module:
    had_transformers = pretrained.MODULE in sys.modules
    try:
        with torch.device('meta'), _LinspaceOnCpu(), pretrained.no_pretrained_weights():
            return build()
    except Exception:
        if had_transformers or pretrained.MODULE not in sys.modules:
            raise
    return without_weights(build)  # the model has only now imported transformers


def may_need_weights(error: BaseException) -> bool:
    """Tell whether real weights might cure an error. For a typo they would only fill memory."""
    from_torch = isinstance(error, RuntimeError) or 'meta' in str(error).lower()
    return from_torch or (error.__cause__ is not None and may_need_weights(error.__cause__))
