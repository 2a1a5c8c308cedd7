"""Lets a config build in one process on a CPU: a model without weights, a wrapper without AMP."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import nn
from torch.overrides import TorchFunctionMode

from ...compat import pretrained
from ...grouping.tensors import class_names
from ...registry import class_name, lookup

_GPU_WRAPPERS = {f'{name}OptimWrapper' for name in ('Amp', 'Apex', 'ColossalAI', 'DeepSpeed')}
_WRAPPER_KEYS = (
    'constructor',
    'optimizer',
    'paramwise_cfg',
    'accumulative_counts',
    'master_weights',
    '_scope_',
)
_GPU_OPTIONS = ('fused', 'capturable')
_ZERO_OPTIONS = ('process_group', 'parameters_as_bucket_view', 'overlap_with_ddp')


class _LinspaceOnCpu(TorchFunctionMode):
    """Nearly every backbone reads its drop-path rates out of a `torch.linspace`."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        on_cpu = {'device': 'cpu'} if func is torch.linspace else {}
        return func(*args, **{**(kwargs or {}), **on_cpu})


def without_weights(build: Callable[[], nn.Module]) -> nn.Module:
    """Build a model on the meta device, where tensors have shapes and take no memory."""
    had_transformers = pretrained.MODULE in sys.modules
    try:
        with torch.device('meta'), _LinspaceOnCpu(), pretrained.no_pretrained_weights():
            return build()
    except Exception:
        if had_transformers or pretrained.MODULE not in sys.modules:
            raise
    # The model imported transformers too late for `no_pretrained_weights` to act. Now it can.
    return without_weights(build)


def may_need_weights(error: BaseException) -> bool:
    """Might real weights cure this error? After a typo they would only fill the memory."""
    from_torch = isinstance(error, RuntimeError) or 'meta' in str(error).lower()
    return from_torch or (error.__cause__ is not None and may_need_weights(error.__cause__))


class _Engine(OptimWrapper):
    engine_name = 'this engine'  # it keeps float32 weights itself


def _needs_gpu(wrapper_type: Any) -> bool:
    if wrapper_type in _GPU_WRAPPERS:  # some are registered only if their library is installed
        return True
    cls = lookup(OPTIM_WRAPPERS, wrapper_type)
    return isinstance(cls, type) and bool(class_names(cls) & _GPU_WRAPPERS)


def for_cpu(cfg: Any) -> Any:
    """Return an `optim_wrapper` config that makes the same groups without a GPU or other ranks."""
    if not isinstance(cfg, Mapping):
        return cfg
    same_type: Any = type(cfg)
    if not isinstance(cfg.get('optimizer'), Mapping):  # one config for each of several optimizers
        return same_type({key: for_cpu(value) for key, value in cfg.items()})
    optimizer = {k: v for k, v in cfg['optimizer'].items() if k not in _GPU_OPTIONS + _ZERO_OPTIONS}
    if 'optimizer_type' in optimizer:  # ZeRO passes its groups on to the optimizer that it shards
        optimizer['type'] = optimizer.pop('optimizer_type')
    keys = _WRAPPER_KEYS if _needs_gpu(cfg.get('type')) else list(cfg)
    kept = {key: cfg[key] for key in keys if key in cfg} | {'optimizer': optimizer}
    is_engine = class_name(cfg.get('type', '')).startswith(('ColossalAI', 'DeepSpeed'))
    return same_type(kept | ({'type': _Engine} if is_engine else {}))
