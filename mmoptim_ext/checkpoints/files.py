"""Keeps the last good checkpoint on disk at every moment, and finds it again."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..checks import ConfigError
from ..logs import warn
from .unpickling import is_whole


class DeferredRemoval:
    """Stands in for CheckpointHook's file back end, which deletes before it writes."""

    def __init__(self, backend: Any, pending_removals: list[str]) -> None:
        self.backend = backend
        self.remove = pending_removals.append

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)['backend'], name)


def atomic_saver(
    save: Callable[..., None], pending_removals: list[str], writes: bool
) -> Callable[..., None]:
    """Wrap `runner.save_checkpoint`: write beside the target, rename, and only then delete."""

    def save_atomically(out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if '://' in str(out_dir):  # an object store's put is atomic already
            return save(out_dir, filename, *args, **kwargs)
        target = Path(out_dir, filename)
        partial = target.with_name(f'.{target.name}.partial')
        try:
            save(out_dir, os.path.relpath(partial, out_dir), *args, **kwargs)
            if writes:
                with open(partial, 'rb+') as file:
                    os.fsync(file.fileno())
                os.replace(partial, target)
        finally:
            if writes:
                partial.unlink(missing_ok=True)
        while pending_removals:
            if (old := Path(pending_removals.pop())) != target:
                old.unlink(missing_ok=True)
        return None

    return save_atomically


def _step(path: Path) -> int:
    return int(([0] + re.findall(r'\d+', path.stem))[-1])


def find_resumable(
    work_dir: str, out_dir: str | None = None, filename_tmpl: str | None = None
) -> str | None:
    """Return the latest whole checkpoint of a run, or None if it has not written one.

    The last two arguments are CheckpointHook's.
    """
    folder, pointed = Path(work_dir), None
    with contextlib.suppress(FileNotFoundError):
        if text := (folder / 'last_checkpoint').read_text(errors='replace').strip():
            # The pointer is absolute, and the folder may have been moved or copied since.
            here = folder / Path(text).name
            pointed = here if here.exists() else Path(text)
            if '://' in text:
                return text
    folders = [folder, Path(out_dir, folder.resolve().name)] if out_dir else [folder]
    templates = [filename_tmpl] if filename_tmpl else ['epoch_{}.pth', 'iter_{}.pth']
    own_name = '|'.join(r'\d+'.join(map(re.escape, re.split('{.*?}', t))) for t in templates)
    saved = {path for f in folders for path in f.glob('*') if re.fullmatch(own_name, path.name)}
    if pointed and pointed.exists():
        earlier = (path for path in saved if _step(path) < _step(pointed))
        candidates = [pointed, *sorted(earlier, key=_step, reverse=True)]
    else:
        candidates = sorted(saved, key=lambda p: (p.stat().st_mtime, _step(p)), reverse=True)
    for path in candidates:
        if is_whole(str(path)):
            return str(path)
        warn(f'{path} is cut short, so it is passed over.')
    if candidates:
        raise ConfigError(
            f'Every checkpoint in {work_dir} is cut short. To start again, run without --resume.'
        )
    return None
