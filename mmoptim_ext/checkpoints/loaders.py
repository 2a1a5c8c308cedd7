"""Installs careful loading in MMEngine for as long as a run is being set up."""

import contextlib
import os
import zipfile
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine.dist import is_main_process
from mmengine.runner.checkpoint import CheckpointLoader, find_latest_checkpoint

from ..compat.runners import (
    calling_runner,
    is_about_to_resume,
    is_sharding,
    registered_loader,
    replaced_function,
)
from .files import find_resumable
from .foresight import checkpoint_hooks
from .unpickling import load_checkpoint

_PREFIXES = ('', 'http://', 'https://')
_installed: list['Loader'] = []
_undo = contextlib.ExitStack()


class Loader:
    """One hook's share in MMEngine's table of loaders, which is global to the process."""

    def __init__(self, trust: bool) -> None:
        self.trust = trust

    def install(self) -> None:
        if not _installed:
            for prefix in _PREFIXES:
                _undo.callback(
                    CheckpointLoader.register_scheme, prefix, registered_loader(prefix), True
                )
            CheckpointLoader.register_scheme(_PREFIXES, load_from_restricted, force=True)
            _undo.enter_context(replaced_function('find_latest_checkpoint', _find_latest))
        if self not in _installed:
            _installed.append(self)

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
            if not _installed:
                _undo.close()


def _loader_of(runner: Any) -> Loader | None:
    loaders = (getattr(hook, 'loader', None) for hook in getattr(runner, 'hooks', ()))
    return next((loader for loader in loaders if isinstance(loader, Loader)), None)


def _find_latest(work_dir: str) -> str | None:
    """Serve `resume=True`."""
    runner = calling_runner()
    if _loader_of(runner) is None:
        return find_latest_checkpoint(work_dir)
    hook = next(iter(checkpoint_hooks(runner)), None)
    place = (hook.out_dir, hook.filename_tmpl) if hook else (None, None)
    return find_resumable(work_dir, *place)


def _download(url: str) -> str:
    """Fetch into the folder that MMEngine's own loader uses."""
    path = os.path.join(torch.hub.get_dir(), 'checkpoints', os.path.basename(urlparse(url).path))
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        torch.hub.download_url_to_file(url, path, progress=False)  # atomic, so ranks may race
    return path


def load_from_restricted(filename: str, map_location: Any = None) -> Any:
    """Trust as the hook of the runner that is loading does; with no such hook, as the newest."""
    filename, runner = str(filename), calling_runner()
    path = _download(filename) if filename.startswith(('http://', 'https://')) else filename
    loader = _loader_of(runner)
    # A Runner would put the state of all ranks on each device. Sharding copies out one's share.
    is_zero = runner is not None and 'ZeroSharded' in str(runner.cfg.get('optim_wrapper'))
    if loader is not None and (is_zero or is_about_to_resume(runner)):
        map_location = 'cpu'
    mmap = (is_sharding(runner) or (is_zero and not is_main_process())) and zipfile.is_zipfile(path)
    return load_checkpoint(path, map_location, trust=(loader or _installed[-1]).trust, mmap=mmap)
