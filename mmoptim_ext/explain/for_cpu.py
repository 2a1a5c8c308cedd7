"""Swaps what needs a GPU or a process group for something that makes the same groups."""

from collections.abc import Mapping
from typing import Any

from mmengine.registry import OPTIM_WRAPPERS

from ..grouping.tensors import class_names
from ..registry import lookup

_GPU_WRAPPERS = {
    'AmpOptimWrapper',
    'ApexOptimWrapper',
    'ColossalAIOptimWrapper',
    'DeepSpeedOptimWrapper',
}
_WRAPPER_KEYS = ('constructor', 'optimizer', 'paramwise_cfg', 'accumulative_counts', '_scope_')
_NEED_HARDWARE = (
    *('fused', 'capturable'),
    *('process_group', 'parameters_as_bucket_view', 'overlap_with_ddp'),
)


def _needs_gpu(wrapper_type: Any) -> bool:
    if wrapper_type in _GPU_WRAPPERS:  # some are registered only beside their library
        return True
    cls = lookup(OPTIM_WRAPPERS, wrapper_type)
    return isinstance(cls, type) and bool(class_names(cls) & _GPU_WRAPPERS)


def _unsharded(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    cfg = {key: value for key, value in optimizer.items() if key not in _NEED_HARDWARE}
    if 'optimizer_type' in cfg:  # ZeRO passes its groups on to the optimizer that it shards
        cfg['type'] = cfg.pop('optimizer_type')
    return cfg


def for_cpu(cfg: Any) -> Any:
    """Return a copy of an `optim_wrapper` config that builds in one process with no GPU."""
    if not isinstance(cfg, Mapping):
        return cfg
    if not isinstance(cfg.get('optimizer'), Mapping):  # one config for each of several optimizers
        return type(cfg)({key: for_cpu(value) for key, value in cfg.items()})  # type: ignore[call-arg]
    keys = _WRAPPER_KEYS if _needs_gpu(cfg.get('type')) else list(cfg)
    kept = {key: cfg[key] for key in keys if key in cfg}
    return type(cfg)({**kept, 'optimizer': _unsharded(cfg['optimizer'])})  # type: ignore[call-arg]
