"""Reads configs through MMEngine, which takes no encoding (read in 0.10.7)."""

from typing import IO

from mmengine.config import Config, config


def _open(path: str, mode: str = 'r', encoding: str | None = None) -> IO:
    return open(path, mode, encoding='utf-8-sig' if mode == 'r' else encoding)


def read_config(path: str) -> Config:
    """`Config.fromfile`, for a config and bases that may start with a byte-order mark."""
    config.open = _open
    try:
        return Config.fromfile(path)
    finally:
        del config.open
