"""CheckpointHook's file back ends. A remote store may offer little but `put` and `get`."""

from contextlib import suppress
from typing import Any

from mmengine.fileio import HardDiskBackend, LocalBackend
from mmengine.hooks import CheckpointHook

from ..checks import ConfigError
from .files import EXTRA_TEMPLATE, fits

_NOT_OFFERED = AttributeError, NotImplementedError


def is_local(hook: CheckpointHook) -> bool:
    backend = getattr(hook, 'file_backend', LocalBackend())  # it has none until `before_train`
    backend = getattr(backend, 'backend', backend)
    return isinstance(getattr(backend, 'client', backend), LocalBackend | HardDiskBackend)


def checkpoints(hook: CheckpointHook, pointer: str) -> list[str]:
    """List the hook's checkpoints. If the store cannot list, return only the pointer's file."""
    backend, folder = hook.file_backend, hook.out_dir
    templates = f'*{EXTRA_TEMPLATE}', f'*{hook.filename_tmpl}'  # best files too
    with suppress(*_NOT_OFFERED):
        names = backend.isdir(folder) and backend.list_dir_or_file(folder, False, recursive=True)
        ours = (name for name in names or () if any(fits(name, t) for t in templates))
        return [backend.join_path(folder, name) for name in ours]
    return [pointer] if pointer.startswith(f'{folder}/') and backend.exists(pointer) else []


def require_writable(hook: CheckpointHook) -> None:
    backend, folder = hook.file_backend, hook.out_dir
    try:
        backend.put(b'mmoptim_ext', probe := backend.join_path(folder, '.probe'))
    except Exception as error:  # each store has errors of its own
        raise ConfigError(f'Cannot write in {folder}: {error}. Choose another out_dir.') from None
    remove(backend, probe)


def remove(backend: Any, path: str) -> None:
    with suppress(*_NOT_OFFERED):
        if backend.exists(path):
            (backend.rmtree if backend.isdir(path) else backend.remove)(path)
