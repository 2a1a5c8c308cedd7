"""Reads a config as people really save it."""

import argparse
import json
import os
import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from mmengine.config import Config, ConfigDict, DictAction
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS

from ..checks import ConfigError, nearest, read_numbers, suggest, unknown
from ..compat.config_files import read_config
from ..registry import names_in
from .imports import import_modules
from .keys import check_keys, refuse_unread
from .mistakes import as_config_errors, describe


class _Options(DictAction):
    """Names the option that MMEngine's parser cannot read, or would take for text."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        for option in values:
            key, _, value = option.partition('=')
            if re.search(r'\bdict\(', value):
                message = f'{key} cannot be given a dict. Set each key by itself: {key}.KEY=VALUE.'
                raise argparse.ArgumentError(self, message)
            try:
                super().__call__(parser, namespace, [option], option_string)
            except (AssertionError, RecursionError, ValueError):
                message = f'cannot read {option!r}. Write KEY=VALUE, or KEY=[A,B] for a list.'
                raise argparse.ArgumentError(self, message) from None


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help='a Python, YAML or JSON config')
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=_Options,
        metavar='KEY=VALUE',
        help='override settings, as in optim_wrapper.paramwise_cfg.rules.0.lr_mult=5',
    )


def _why_unreadable(error: Exception) -> str:
    if isinstance(error, SyntaxError) and error.lineno:
        return f'line {error.lineno}: {error.msg}: {(error.text or "").strip()}'
    if isinstance(error, json.JSONDecodeError | yaml.YAMLError):
        return ' '.join(str(error).split())
    lines = [f for f in traceback.extract_tb(error.__traceback__) if f.name == '<module>']
    if lines and not isinstance(error, ImportError):
        return f'{lines[-1].filename}:{lines[-1].lineno}: {type(error).__name__}: {error}'
    return describe(error)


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
        raise ConfigError(f'Cannot read {path}: {_why_unreadable(error)}') from error


def _tuples_to_lists(node: Config | dict) -> None:
    """--cfg-options can index a list of dicts, but not a tuple of them."""
    for key, value in list(node.items()):
        if isinstance(value, tuple) and value and all(isinstance(v, dict) for v in value):
            node[key] = list(value)
        elif isinstance(value, dict):
            _tuples_to_lists(value)


def _is_constructor(name: Any) -> bool:
    if not isinstance(name, str):
        return isinstance(name, type) and hasattr(name, 'add_params')
    constructors = names_in(OPTIM_WRAPPER_CONSTRUCTORS)
    return nearest(name, names_in(OPTIM_WRAPPERS) | constructors) in constructors


def _normalize_constructor(wrapper: ConfigDict) -> None:
    """Accept `type='MAR...'` and `constructor=dict(type='MAR...')` beside MMEngine's spelling."""
    # dict's own methods keep lazy imports lazy. A config that held a class could not be dumped.
    if isinstance(wrapper.get('constructor'), Mapping):
        arguments = dict(dict.items(wrapper['constructor']))
        if 'type' not in arguments:
            raise ConfigError("optim_wrapper.constructor must be a name, or have a 'type'.")
        wrapper['constructor'] = arguments.pop('type')
        wrapper.update(arguments.pop('optim_wrapper_cfg', {}), **arguments)
    if _is_constructor(wrapper.get('type')):
        wrapper['constructor'] = dict.pop(wrapper, 'type')
    for key in wrapper:
        if 'optimizer' not in wrapper and nearest(key, ['optimizer'], cutoff=0.8):
            raise unknown('optim_wrapper key', key, ['optimizer'])


def load_config(
    path: str, cfg_options: Mapping[str, Any] | None = None, for_training: bool = True
) -> Config:
    cfg = _read(path)
    import_modules(cfg)
    with as_config_errors():
        if path.endswith(('.yaml', '.yml')):
            for key in cfg:
                cfg[key] = read_numbers(cfg[key], key)
        refuse_unread(cfg, cfg_options or {}, for_training)
        if cfg_options:
            _tuples_to_lists(cfg)
            cfg.merge_from_dict(dict(cfg_options))
            if any(key.startswith('custom_imports') for key in cfg_options):
                import_modules(cfg)
        check_keys(cfg)
        if isinstance(cfg.get('optim_wrapper'), Mapping):
            _normalize_constructor(cfg.optim_wrapper)
    if 'model' not in cfg:
        raise ConfigError(f"{path} has no 'model'.")
    return cfg
