"""Lends MMEngine the restricted loader for as long as a run is being set up."""

import functools
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine.runner.checkpoint import CheckpointLoader, load_from_http, load_from_local

from .unpickling import load_checkpoint

_STOCK = {'': load_from_local, 'http://': load_from_http, 'https://': load_from_http}
_loans: list[tuple[object, bool]] = []
_displaced: dict[str, Callable] = {}


def _download(url: str) -> str:
    """Fetch into the folder that MMEngine's own loader uses."""
    path = os.path.join(torch.hub.get_dir(), 'checkpoints', os.path.basename(urlparse(url).path))
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        torch.hub.download_url_to_file(url, path, progress=False)  # atomic, so ranks may race
    return path


def load_from_restricted(filename: str, map_location: Any = None) -> Any:
    filename = str(filename)
    path = _download(filename) if filename.startswith(('http://', 'https://')) else filename
    return load_checkpoint(path, map_location, trust=_loans[-1][1])


def lend_loader(trust: bool) -> Callable[[], None]:
    """Make MMEngine load files and URLs our way. Return the function that ends the loan."""
    if not _loans:
        registered = getattr(CheckpointLoader, '_schemes', _STOCK)
        _displaced.update({prefix: registered[prefix] for prefix in _STOCK})
        CheckpointLoader.register_scheme(list(_STOCK), load_from_restricted, force=True)
    _loans.append(loan := (object(), trust))
    return functools.partial(_end, loan)


def _end(loan: tuple[object, bool]) -> None:
    _loans.remove(loan)
    if not _loans:
        for prefix, loader in _displaced.items():
            CheckpointLoader.register_scheme(prefix, loader, force=True)
