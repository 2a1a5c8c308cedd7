"""Compares our constructors with OpenMMLab's on the configs that its packages ship.

Needs the environment of scripts/test_classic.sh. Models are built on the meta device, and nothing
is downloaded. Run `python benchmarks/shipped_configs.py [PACKAGE ...]`; the exit status is 1 if any
tensor differs or any config is refused. It takes about 5 minutes of CPU.

One config is compared for each combination of constructor, `paramwise_cfg`, optimizer type and kind
of model. The others, and those with MMEngine's constructor and no `paramwise_cfg`, are only checked
for errors. The packages are mmpretrain 1.2.0, mmdet 3.3.0, mmsegmentation 1.2.2, mmpose 1.3.2,
mmyolo 0.6.0, mmaction2 1.2.0 and mmagic 1.2.0.
"""

import argparse
import contextlib
import copy
import importlib.util
import io
import logging
import math
import re
import sys
import types
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from mmengine import Config, DefaultScope
from mmengine.registry import MODELS, OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

import mmoptim_ext
from mmoptim_ext.grouping.groups import FACTOR_KEYS, KERNEL_KEYS, LABEL_KEYS, NAME_KEYS
from mmoptim_ext.registry import lookup

PACKAGES = ('mmpretrain', 'mmdet', 'mmseg', 'mmpose', 'mmyolo', 'mmaction', 'mmagic')
STOCK = 'DefaultOptimWrapperConstructor'
#: Our constructor for each of theirs. PGGAN's and SinGAN's do more than group tensors.
OURS = {
    STOCK: 'Grouped',
    'ForceDefaultOptimWrapperConstructor': 'Grouped',
    'MultiOptimWrapperConstructor': 'Grouped',
    'SwinOptimWrapperConstructor': 'Grouped',
    'TSMOptimWrapperConstructor': 'Grouped',
    'LearningRateDecayOptimWrapperConstructor': 'Grouped',
    'LearningRateDecayOptimizerConstructor': 'LayerDecay',
    'LayerDecayOptimizerConstructor': 'LayerDecay',
    'LayerDecayOptimWrapperConstructor': 'LayerDecay',
    'YOLOv5OptimizerConstructor': 'YOLO',
    'YOLOv7OptimWrapperConstructor': 'YOLO',
}
_NOT_SETTINGS = NAME_KEYS | FACTOR_KEYS | LABEL_KEYS | KERNEL_KEYS
# mmaction2's wheel lacks one of its own folders. mmagic's diffusion models are not built here.
_ABSENT = {
    'mmaction': ('mmaction.models.localizers.drn',),
    'mmagic': (
        *('diffusers', 'transformers', 'controlnet_aux', 'clip', 'open_clip', 'mediapipe'),
        *('xformers', 'accelerate', 'pandas', 'skimage', 'pymatting', 'albumentations'),
        *('imageio', 'av', 'lmdb', 'lpips', 'face_alignment', 'facexlib', 'resize_right'),
    ),
}


def config_folder(package: str) -> Path:
    return Path(importlib.util.find_spec(package).origin).parent / '.mim' / 'configs'


class _Empty(types.ModuleType):
    """A module in which every name is a class that cannot be built."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__'):
            raise AttributeError(name)
        return mock.MagicMock() if name.islower() else type(name, (), {'__init__': None})


class _EmptyFinder:
    """Last on the meta path, it answers for those of the named modules that are missing."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.prefixes = tuple(f'{name}.' for name in names)

    def find_spec(self, name: str, *_: Any) -> Any:
        if f'{name}.'.startswith(self.prefixes):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec: Any) -> _Empty:
        return _Empty(spec.name)

    def exec_module(self, module: _Empty) -> None:
        pass


def import_package(package: str) -> None:
    if package == 'mmyolo':
        with mock.patch('mmcv.__version__', '2.0.1'):  # its cap is just below our 2.1.0
            importlib.import_module(package)
    with contextlib.ExitStack() as stack:
        sys.meta_path.append(finder := _EmptyFinder(_ABSENT.get(package, ())))
        stack.callback(sys.meta_path.remove, finder)
        # mmpose replaces one of our constructors.
        stack.enter_context(mock.patch.dict(OPTIM_WRAPPER_CONSTRUCTORS.module_dict))
        for part in ('models', 'engine'):
            importlib.import_module(f'{package}.{part}')


@contextlib.contextmanager
def _weightless() -> Iterator[None]:
    linspace = torch.linspace  # models read their drop-path rates out of it

    def on_cpu(*args: Any, **kwargs: Any) -> torch.Tensor:
        return linspace(*args, **{**kwargs, 'device': 'cpu'})

    with mock.patch('torch.linspace', on_cpu), torch.device('meta'):
        yield


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    error = OSError('this model downloads weights when it is built')
    with (
        mock.patch('socket.getaddrinfo', side_effect=error),
        mock.patch('socket.socket.connect', side_effect=error),
    ):
        yield


@contextlib.contextmanager
def in_scope(package: str) -> Iterator[None]:
    """Build from the package's registries, without its log line for every tensor."""
    import_package(package)
    logging.disable(logging.WARNING)
    try:
        with DefaultScope.overwrite_default_scope(package), warnings.catch_warnings():
            warnings.simplefilter('ignore')
            yield
    finally:
        logging.disable(logging.NOTSET)


def build_model(cfg: Config) -> nn.Module:
    model = copy.deepcopy(cfg.model)
    if 'pretrained' in (model.get('backbone') or {}):
        model.backbone.pretrained = None
    try:
        with _offline(), _weightless():
            return MODELS.build(copy.deepcopy(model))
    except NotImplementedError:  # it reads a tensor's value while it is built
        with _offline():
            return MODELS.build(model)


def theirs(cfg: dict) -> type:
    name = cfg.get('constructor', STOCK)
    if name == 'LayerDecayOptimWrapperConstructor':
        module = 'mmpose.engine.optim_wrappers.layer_decay_optim_wrapper'
        return getattr(importlib.import_module(module), name)
    return lookup(OPTIM_WRAPPER_CONSTRUCTORS, name)


def translate(cfg: dict, model: nn.Module | None = None) -> dict:
    """Return the config with our constructor, and the recipe from docs/recipes.md if it has one."""
    name, paramwise = cfg.get('constructor', STOCK), cfg.get('paramwise_cfg')
    name = getattr(name, '__name__', name)
    if name.startswith('TSM'):
        rules = [dict(match='fc_cls', lr_mult=5)] * paramwise['fc_lr5']
        paramwise = dict(norm_decay_mult=0, bias_decay_mult=0, bias_lr_mult=2, rules=rules)
    elif name.startswith('Swin'):
        no_decay = ['relative_position_bias_table', 'norm']
        paramwise = dict(no_decay_keywords=no_decay, rules=[dict(match='backbone', lr_mult=0.1)])
    elif (
        name.startswith('YOLO') and model and any(n.endswith('.alpha') for n in model.state_dict())
    ):
        paramwise = dict(paramwise or {}, rules=[dict(match='alpha', freeze=True)])
    ours = getattr(mmoptim_ext, f'{OURS[name]}OptimWrapperConstructor')
    return {**cfg, 'constructor': ours, 'paramwise_cfg': paramwise}


def _plain(cfg: dict) -> dict:
    """Keep what decides the groups: the mixed-precision wrapper needs a GPU."""
    if 'optimizer' in cfg:
        kept = {
            key: copy.deepcopy(cfg[key]) for key in ('optimizer', 'paramwise_cfg') if key in cfg
        }
        return {'type': 'OptimWrapper', **kept}
    return {key: _plain(v) for key, v in cfg.items() if isinstance(v, dict) and 'optimizer' in v}


def _constructor(cfg: dict) -> Any:
    plain = _plain(cfg)
    paramwise = plain.pop('paramwise_cfg', None)
    return theirs(cfg)(plain, paramwise)


def settings(model: nn.Module, cfg: dict) -> dict[str, dict[str, Any]]:
    """Return what an `optim_wrapper` config gives each trainable tensor."""
    with contextlib.redirect_stdout(io.StringIO()):  # mmseg prints every tensor
        built = _constructor(cfg)(model)
    names = {id(param): name for name, param in model.named_parameters()}
    return {
        key + names[id(param)]: {k: v for k, v in group.items() if k not in _NOT_SETTINGS}
        for key, wrapper in ([('', built)] if 'optimizer' in cfg else built.items())
        for group in wrapper.optimizer.param_groups
        for param in group['params']
        if param.requires_grad
    }


def differences(model: nn.Module, their_cfg: dict, our_cfg: dict) -> list[str]:
    """List the settings that differ. Only the stock constructor's must agree to the last bit."""
    old, new = settings(model, their_cfg), settings(model, our_cfg)
    found = [f'{name} is in one optimizer only' for name in sorted(old.keys() ^ new.keys())]
    tolerance = 0 if their_cfg.get('constructor', STOCK) == STOCK else 1e-12
    for name in filter(new.__contains__, old):
        for key, value in old[name].items():
            ours = new[name].get(key)
            is_close = isinstance(value, float) and math.isclose(value, ours, rel_tol=tolerance)
            if not (is_close or value == ours):
                found.append(f'{name}: {key} {value} became {ours}')
    return found


def _training_configs(package: str, only: str) -> Iterator[tuple[str, Config]]:
    folder = config_folder(package)
    for path in sorted(folder.rglob('*.py')):
        name = str(path.relative_to(folder))
        if '_base_' not in path.parts and re.search(only, name):
            with contextlib.suppress(Exception):  # it needs a package that is not installed
                cfg = Config.fromfile(path, import_custom_modules=False)
                if cfg.get('model') and _plain(cfg.get('optim_wrapper') or {}):
                    yield name, cfg


def _outcome(cfg: Config, seen: set[str]) -> tuple[str, str]:
    wrapper = cfg.optim_wrapper
    constructor, paramwise = wrapper.get('constructor', STOCK), wrapper.get('paramwise_cfg')
    if constructor not in OURS:
        return 'has a constructor that does more than grouping', constructor
    if 'modules' in wrapper:
        return "picks tensors by mmagic's `modules`", ''
    ours = translate(wrapper)
    try:
        _constructor(ours)
    except ValueError as error:
        return 'REFUSED', str(error)
    # The stock constructor goes by a few classes of layer. The others may go by any part.
    parts = [cfg.model.type, (cfg.model.get('backbone') or {}).get('type')]
    if constructor != STOCK:
        parts = re.findall(r"'type': '(.*?)'", repr(cfg.model))
    optimizer = wrapper.optimizer.type if 'optimizer' in wrapper else list(wrapper)
    key = repr((constructor, paramwise, optimizer, parts))
    if (constructor == STOCK and not paramwise) or key in seen:
        return 'accepted; no paramwise_cfg, or like an earlier one', ''
    try:
        model = build_model(cfg)
        settings(model, wrapper)
    except Exception as error:
        return 'does not build here', f'{type(error).__name__}: {error}'
    seen.add(key)
    try:
        ours = translate(wrapper, model)
        changed = differences(model, wrapper, ours)
    except Exception as error:
        return 'FAILED', f'{type(error).__name__}: {error}'
    if changed:
        return 'DIFFERENT', f'{len(changed)} values, such as {"; ".join(changed[:3])}'
    how = 'one word' if ours['paramwise_cfg'] == paramwise else 'a recipe'
    return f'same values, by {how}', ''


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('packages', nargs='*', default=PACKAGES)
    parser.add_argument('--only', default='', help='a regex for the paths of the configs')
    args, failed = parser.parse_args(), False
    for package in args.packages:
        counts: Counter[str] = Counter()
        seen: set[str] = set()
        with in_scope(package):
            for name, cfg in _training_configs(package, args.only):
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
