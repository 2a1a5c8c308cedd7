"""Reads configs through MMEngine, which takes no encoding or YAML loader (read in 0.10.7)."""

from typing import IO

import yaml
from mmengine.config import Config, config
from mmengine.fileio import load

from ..checks import SCIENTIFIC
from .runners import replaced


class _Loader(yaml.Loader):
    """Reads a bare `1e-4` as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver('tag:yaml.org,2002:float', SCIENTIFIC, None)


def _load(path: str) -> object:
    return load(path) if path.endswith('.json') else load(path, Loader=_Loader)


def _open(path: str, mode: str = 'r', encoding: str | None = None) -> IO:
    return open(path, mode, encoding='utf-8-sig' if mode == 'r' else encoding)


def read_config(path: str) -> Config:
    """Read a config and its bases, past any byte-order mark. `custom_imports` is not acted on."""
    with replaced(config, 'open', _open), replaced(config, 'load', _load):
        return Config.fromfile(path, import_custom_modules=False)
