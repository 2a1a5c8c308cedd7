"""Reads a config as people really save it."""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from mmengine.config import Config, DictAction
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS

from ..checks import ConfigError, nearest, read_numbers, suggest, unknown
from ..compat.config_files import read_config
from ..registry import names_in
from .mistakes import as_config_errors, describe

# What runners read. A config may hold any other variable, so only a near miss is a mistake.
_RUNNER_KEYS = (
    *(f'{s}_{part}' for s in ('train', 'val', 'test') for part in ('dataloader', 'cfg')),
    *('val_evaluator', 'test_evaluator', 'optim_wrapper', 'param_scheduler', 'auto_scale_lr'),
    *('default_hooks', 'custom_hooks', 'custom_imports', 'default_scope', 'data_preprocessor'),
    *('load_from', 'work_dir', 'log_processor', 'visualizer', 'randomness', 'runner_type'),
    *('model_wrapper_cfg', 'find_unused_parameters', 'env_cfg', 'log_level', 'strategy'),
)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help='a Python, YAML or JSON config')
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        metavar='KEY=VALUE',
        help='override settings, as in optim_wrapper.paramwise_cfg.rules.0.lr_mult=5',
    )


def _read(path: str) -> Config:
    file = Path(path).expanduser()
    if not file.is_file():
        beside = [str(other) for other in file.parent.glob('*.*') if other.is_file()]
        raise ConfigError(f'There is no config file {path}.{suggest(path, beside)}')
    if not file.stat().st_size:
        raise ConfigError(f'{path} is empty.')
    if os.getcwd() not in sys.path:  # for custom_imports; an installed command does not add it
        sys.path.append(os.getcwd())
    try:
        return read_config(str(file))
    except UnicodeDecodeError:
        raise ConfigError(f'Cannot read {path}: it or a base is not saved as UTF-8.') from None
    except Exception as error:
        lines = [f for f in traceback.extract_tb(error.__traceback__) if f.name == '<module>']
        reason = describe(error)
        if isinstance(error, SyntaxError) and error.lineno:
            reason = f'line {error.lineno}: {error.msg}: {(error.text or "").strip()}'
        elif isinstance(error, json.JSONDecodeError | yaml.YAMLError):
            reason = ' '.join(str(error).split())
        elif lines and not isinstance(error, ImportError):
            reason = f'{lines[-1].filename}:{lines[-1].lineno}: {type(error).__name__}: {error}'
        raise ConfigError(f'Cannot read {path}: {reason}') from error


def _tuples_to_lists(node: Any) -> None:
    """--cfg-options can index a list of dicts, but not a tuple of them."""
    for key, value in list(node.items()):
        if isinstance(value, tuple) and value and all(isinstance(v, dict) for v in value):
            node[key] = list(value)
        elif isinstance(value, dict):
            _tuples_to_lists(value)


def _check_top_level(cfg: Config) -> None:
    wrapper = cfg.get('optim_wrapper') or {}
    if cfg.get('paramwise_cfg') and 'optimizer' in wrapper and 'paramwise_cfg' not in wrapper:
        raise ConfigError("Nothing reads a top-level 'paramwise_cfg'. Put it in optim_wrapper.")
    if cfg.get('lr_config') and not cfg.get('param_scheduler'):
        raise ConfigError("Nothing reads 'lr_config', which is MMCV 1's. Use param_scheduler.")
    for key in cfg:
        meant = nearest(key, _RUNNER_KEYS, cutoff=0.88) if key not in _RUNNER_KEYS else None
        # `val_dataloader_2` is a variable of the user's; `param_schedulers` is a slip.
        if meant and (meant not in key or key == f'{meant}s') and abs(len(key) - len(meant)) < 2:
            raise ConfigError(
                f'Nothing reads the config key {key!r}. Did you mean {meant!r}? If it is a '
                'variable of your own, give it a name that is less alike.'
            )


def _is_constructor(name: Any) -> bool:
    if not isinstance(name, str):
        return isinstance(name, type) and hasattr(name, 'add_params')
    constructors = names_in(OPTIM_WRAPPER_CONSTRUCTORS)
    return nearest(name, names_in(OPTIM_WRAPPERS) | constructors) in constructors


def _spell_constructor(wrapper: Any) -> None:
    """Accept `type='MAR...'` and `constructor=dict(type='MAR...')` beside MMEngine's spelling."""
    # dict's own methods leave lazy imports lazy; a config that holds a class cannot be dumped.
    if isinstance(wrapper.get('constructor'), Mapping):
        arguments = dict(dict.items(wrapper['constructor']))
        if 'type' not in arguments:
            raise ConfigError("optim_wrapper.constructor must be a name, or have a 'type'.")
        wrapper['constructor'] = arguments.pop('type')
        wrapper.update(arguments.pop('optim_wrapper_cfg', {}), **arguments)
    if _is_constructor(wrapper.get('type')):
        wrapper['constructor'] = dict.pop(wrapper, 'type')
    for key in wrapper if 'optimizer' not in wrapper else ():
        if nearest(key, ['optimizer'], cutoff=0.8):
            raise unknown('optim_wrapper key', key, ['optimizer'])


def load_config(path: str, cfg_options: Mapping[str, Any] | None = None) -> Config:
    cfg = _read(path)
    with as_config_errors():
        if path.endswith(('.yaml', '.yml')):
            cfg.update({key: read_numbers(cfg[key]) for key in cfg})
        if cfg_options:
            _tuples_to_lists(cfg)
            cfg.merge_from_dict(dict(cfg_options))
        _check_top_level(cfg)
        if isinstance(cfg.get('optim_wrapper'), Mapping):
            _spell_constructor(cfg.optim_wrapper)
    if 'model' not in cfg:
        raise ConfigError(f"{path} has no 'model'.")
    return cfg
