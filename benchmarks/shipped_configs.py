"""Compares our constructors with OpenMMLab's on the configs that its packages ship.

Needs mmpretrain, mmdet and mmsegmentation. Models are built on the meta device, and nothing is
downloaded. Run `python benchmarks/shipped_configs.py [PACKAGE ...]`; the exit status is 1 if any
tensor differs or any config is refused.
"""

import argparse
import contextlib
import copy
import importlib
import io
import logging
import math
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from mmengine import Config, DefaultScope
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS
from torch import nn

from mmoptim_ext import GroupedOptimWrapperConstructor

PACKAGES = ('mmpretrain', 'mmdet', 'mmseg')
STOCK = 'DefaultOptimWrapperConstructor'
LAYER_DECAY = (
    'LearningRateDecayOptimWrapperConstructor',
    'LearningRateDecayOptimizerConstructor',
    'LayerDecayOptimizerConstructor',
)
# Records of how a value came about, and the choice of kernel.
_NOT_SETTINGS = {'params', 'param_names', 'lr_mult', 'decay_mult', 'lr_scale', 'weight_decay_scale'}
_NOT_SETTINGS |= {'fused', 'foreach'}


def config_folder(package: str) -> Path:
    return Path(importlib.import_module(package).__path__[0]) / '.mim' / 'configs'


@contextlib.contextmanager
def _weightless() -> Iterator[None]:
    linspace = torch.linspace  # models read their drop-path rates out of it

    def on_cpu(*args: Any, **kwargs: Any) -> torch.Tensor:
        return linspace(*args, **{**kwargs, 'device': 'cpu'})

    offline = OSError('this model downloads weights when it is built')
    with (
        mock.patch('socket.getaddrinfo', side_effect=offline),
        mock.patch('socket.socket.connect', side_effect=offline),
        mock.patch('torch.linspace', on_cpu),
        torch.device('meta'),
    ):
        yield


@contextlib.contextmanager
def in_scope(package: str) -> Iterator[None]:
    """Build from the package's registries, without its log line for every tensor."""
    for part in ('models', 'engine'):
        importlib.import_module(f'{package}.{part}')
    logging.disable(logging.WARNING)
    try:
        with DefaultScope.overwrite_default_scope(package), warnings.catch_warnings():
            warnings.simplefilter('ignore')
            yield
    finally:
        logging.disable(logging.NOTSET)


def build_model(cfg: Config) -> nn.Module:
    with _weightless():
        return MODELS.build(copy.deepcopy(cfg.model))


def settings(model: nn.Module, cfg: dict, constructor: str) -> dict[str, dict[str, Any]]:
    """Return what the named constructor gives each trainable tensor."""
    # The plain wrapper, because the mixed-precision one needs a GPU.
    cfg = {key: cfg[key] for key in ('optimizer', 'paramwise_cfg') if key in cfg}
    with contextlib.redirect_stdout(io.StringIO()):  # mmseg prints every tensor
        wrapper = build_optim_wrapper(model, {**copy.deepcopy(cfg), 'constructor': constructor})
    names = {id(param): name for name, param in model.named_parameters()}
    return {
        names[id(param)]: {key: v for key, v in group.items() if key not in _NOT_SETTINGS}
        for group in wrapper.optimizer.param_groups
        for param in group['params']
        if param.requires_grad
    }


def differences(cfg: Config, model: nn.Module) -> list[str]:
    """Swap only the constructor's name, and list the tensors whose settings change."""
    theirs_name = cfg.optim_wrapper.get('constructor', STOCK)
    ours_name = 'Grouped' if theirs_name == STOCK else 'LayerDecay'
    theirs = settings(model, cfg.optim_wrapper, theirs_name)
    ours = settings(model, cfg.optim_wrapper, f'{ours_name}OptimWrapperConstructor')

    def same(name: str) -> bool:
        if name not in theirs or name not in ours:
            return False
        if theirs_name == STOCK:
            return theirs[name] == ours[name]
        return math.isclose(theirs[name]['lr'], ours[name]['lr'], rel_tol=1e-12)

    return [f'{n}: {theirs.get(n)} became {ours.get(n)}' for n in theirs | ours if not same(n)]


def _training_configs(package: str) -> Iterator[tuple[str, Config]]:
    folder = config_folder(package)
    for path in sorted(folder.rglob('*.py')):
        if '_base_' not in path.parts:
            with contextlib.suppress(Exception):  # it needs a package that is not installed
                cfg = Config.fromfile(path, import_custom_modules=False)
                if cfg.get('model') and 'optimizer' in (cfg.get('optim_wrapper') or {}):
                    yield str(path.relative_to(folder)), cfg


def _outcome(cfg: Config, seen: set[str]) -> tuple[str, str]:
    wrapper = cfg.optim_wrapper
    constructor, paramwise = wrapper.get('constructor', STOCK), wrapper.get('paramwise_cfg')
    if constructor not in (STOCK, *LAYER_DECAY):
        return 'has a constructor of its own', constructor
    try:
        GroupedOptimWrapperConstructor({'optimizer': wrapper.optimizer}, paramwise)
    except ValueError as error:
        return 'REFUSED', str(error)
    backbone = (cfg.model.get('backbone') or {}).get('type')
    key = repr((constructor, paramwise, wrapper.optimizer.type, cfg.model.type, backbone))
    if not paramwise or key in seen:
        return 'accepted; no paramwise_cfg, or like an earlier one', ''
    try:
        model = build_model(cfg)
    except Exception as error:
        return 'model does not build here', f'{type(error).__name__}: {error}'
    seen.add(key)
    try:
        changed = differences(cfg, model)
    except Exception as error:
        return 'FAILED', f'{type(error).__name__}: {error}'
    if changed:
        return 'DIFFERENT', f'{len(changed)} tensors, such as {changed[0]}'
    return 'same settings' if constructor == STOCK else 'same lr under layer decay', ''


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('packages', nargs='*', default=PACKAGES)
    failed = False
    for package in parser.parse_args().packages:
        counts: Counter[str] = Counter()
        seen: set[str] = set()
        with in_scope(package):
            for name, cfg in _training_configs(package):
                outcome, detail = _outcome(cfg, seen)
                counts[outcome] += 1
                if detail:
                    print(f'{package}/{name}: {outcome}: {detail.splitlines()[0][:400]}')
        print(f'{package}: {counts.total()} configs', flush=True)
        for outcome, number in counts.most_common():
            print(f'{number:>6} {outcome}', flush=True)
        failed |= any(outcome.isupper() for outcome in counts)
    return int(failed)


if __name__ == '__main__':
    sys.exit(main())
