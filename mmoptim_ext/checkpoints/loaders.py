"""Installs the restricted loader in MMEngine for as long as a run is being set up."""

import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine.runner.checkpoint import CheckpointLoader

from ..compat.runners import calling_runner, registered_loader
from .unpickling import load_checkpoint

_PREFIXES = ('', 'http://', 'https://')
_installed: list['Loader'] = []
_displaced: dict[str, Callable] = {}


class Loader:
    """One hook's share in MMEngine's table of loaders, which is global to the process."""

    def __init__(self, trust: bool) -> None:
        self.trust = trust

    def install(self) -> None:
        if not _installed:
            _displaced.update({prefix: registered_loader(prefix) for prefix in _PREFIXES})
            CheckpointLoader.register_scheme(_PREFIXES, load_from_restricted, force=True)
        if self not in _installed:
            _installed.append(self)

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
            for prefix, loader in () if _installed else _displaced.items():
                CheckpointLoader.register_scheme(prefix, loader, force=True)


def _is_trusted() -> bool:
    """Go by the hook of the runner that is loading; with no such hook, by the newest."""
    hooks = getattr(calling_runner(), 'hooks', ())
    own = [hook.loader for hook in hooks if isinstance(getattr(hook, 'loader', None), Loader)]
    return (own or _installed)[-1].trust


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
    return load_checkpoint(path, map_location, trust=_is_trusted())
