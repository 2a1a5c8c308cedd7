"""Ways to set up an optimizer. All of them give each tensor the same lr and weight decay."""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmengine.optim import CosineAnnealingLR, DefaultOptimWrapperConstructor, OptimWrapper
from mmengine.registry import OPTIMIZERS
from torch import Tensor, nn

from mmoptim_ext import GroupedOptimWrapperConstructor, WarmupAnnealingLR

OPTIONS: dict[str, dict[str, Any]] = {
    'AdamW': dict(type='AdamW', lr=1e-5, weight_decay=0.05),
    'SGD': dict(type='SGD', lr=1e-5, weight_decay=0.05, momentum=0.9, nesterov=True),
    'LAMB': dict(type='FastLamb', lr=1e-5, weight_decay=0.05),
}
#: Words read and written for each element: the weight, its gradient and its moments.
WORDS = {'AdamW': 7, 'SGD': 5, 'LAMB': 7}


@functools.cache
def from_timm(name: str) -> Any:
    """Return an optimizer of timm's, if that is installed, without importing torchvision."""
    spec = importlib.util.find_spec('timm')
    if spec is None or spec.origin is None:
        return None
    package = sys.modules['timm_optim'] = types.ModuleType('timm_optim')
    package.__path__ = [str(Path(spec.origin).parent / 'optim')]
    return getattr(importlib.import_module(f'timm_optim.{name.lower()}'), name)


def names(optimizer: str) -> list[str]:
    if optimizer == 'LAMB':
        return ['timm', 'ours'] if from_timm('Lamb') else ['ours']
    return ['stock', 'stock fused', 'merged fused', 'ours']


def _constructor(model: nn.Module, cfg: dict, layer_decay: bool) -> Any:
    paramwise: dict[str, Any] = dict(flat_decay_mult=0.0)
    if layer_decay:
        paramwise.update(layer_decay_rate=0.95, layer_map=model.layer_map)
    return GroupedOptimWrapperConstructor(cfg, paramwise)


def build(name: str, optimizer: str, model: nn.Module, layer_decay: bool) -> Any:
    """Return the wrapper of one contender. Its clipping is so tight that it always acts."""
    options = OPTIONS[optimizer] | ({'fused': True} if 'fused' in name else {})
    cfg = dict(type='OptimWrapper', optimizer=options, clip_grad=dict(max_norm=1e-3))
    if name == 'ours':
        return _constructor(model, cfg, layer_decay)(model)

    if name.startswith('stock'):
        wrapper = DefaultOptimWrapperConstructor(cfg, dict(flat_decay_mult=0.0))(model)
        if layer_decay:  # MMEngine has none of its own, so its groups are given the values
            lrs = {p: g['lr'] for g in _merged_groups(model, True) for p in g['params']}
            for group in wrapper.optimizer.param_groups:
                group['lr'] = lrs[group['params'][0]]
        return wrapper

    if name == 'timm':
        options |= dict(type=from_timm('Lamb'), max_grad_norm=None, always_adapt=True)
    built = OPTIMIZERS.build(options | {'params': _merged_groups(model, layer_decay)})
    return OptimWrapper(built, clip_grad=cfg['clip_grad'])


def _merged_groups(model: nn.Module, layer_decay: bool) -> list[dict]:
    """Return one group for each pair of lr and decay, as a careful user would write them."""
    plan = _constructor(model, dict(optimizer=OPTIONS['AdamW']), layer_decay).plan(model)
    return [{k: g[k] for k in ('params', 'lr', 'weight_decay')} for g in plan.param_groups()]


def bare_kernel(optimizer: str, weights: list[Tensor], grads: list[Tensor]) -> Callable[[], None]:
    """Return one call of torch's fused kernel, with no optimizer around it."""
    options = dict(lr=1e-5, weight_decay=0.05, maximize=False)

    def moments() -> list[Tensor]:
        return [torch.zeros_like(weight) for weight in weights]

    if optimizer == 'SGD':
        options |= dict(momentum=0.9, dampening=0, nesterov=True, is_first_step=False)
        return functools.partial(torch._fused_sgd_, weights, grads, moments(), **options)
    options |= dict(beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False)
    steps = [weights[0].new_tensor(10.0)] * len(weights)
    tensors = weights, grads, moments(), moments(), [], steps
    return functools.partial(torch._fused_adamw_, *tensors, **options)


def scheduler(name: str, wrapper: Any) -> Any:
    if name == 'ours':
        return WarmupAnnealingLR(wrapper, by_epoch=False, end=10_000)
    return CosineAnnealingLR(wrapper, by_epoch=False, end=10_000)
