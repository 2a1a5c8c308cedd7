"""Writes a checkpoint so that a kill cannot damage it, and finds the newest sound one again."""

import contextlib
import errno
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ..checks import ConfigError
from ..logs import warn
from .unpickling import DamagedCheckpoint, peek, verify
from .version import KEY

#: The name of a checkpoint that a signal or the timer has asked for.
EXTRA_TEMPLATE = 'resume_iter_{}.pth'
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


class DiskFull(OSError):
    """There was no room for a checkpoint."""


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Write beside `path`, and rename only what has reached the disk."""
    partial = path.with_name(f'.{path.name}.partial')
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, 'wb') as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:  # torch.save raises its own on top of the system's
        if {getattr(e, 'errno', 0) for e in (error, error.__context__)} & _NO_ROOM:
            raise DiskFull(
                f'No space is left for {path}. The earlier checkpoints are intact: free some '
                'space, and go on with --resume.'
            ) from None
        raise
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # some file systems cannot sync a folder
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def step_of(path: Path) -> int:
    return int(([0] + re.findall(r'\d+', path.stem))[-1])


def _pointer(work_dir: Path) -> str:
    with contextlib.suppress(FileNotFoundError):
        return (work_dir / 'last_checkpoint').read_text(errors='replace').strip()
    return ''


def list_checkpoints(
    work_dir: str, out_dir: str | None = None, filename_tmpl: str | None = None
) -> list[Path]:
    """Return a run's checkpoints, newest first as far as `last_checkpoint` and their dates tell.

    The last two arguments are CheckpointHook's.
    """
    folder = Path(work_dir)
    folders = [folder, Path(out_dir, folder.resolve().name)] if out_dir else [folder]
    templates = [
        EXTRA_TEMPLATE,
        *([filename_tmpl] if filename_tmpl else ['epoch_{}.pth', 'iter_{}.pth']),
    ]
    own_name = '|'.join(r'\d+'.join(map(re.escape, re.split('{.*?}', t))) for t in templates)
    saved = {path for f in folders for path in f.glob('*') if re.fullmatch(own_name, path.name)}
    # The pointer is absolute, and the folder may have been moved or copied since.
    pointed = Path(_pointer(folder))
    places = [*(f / pointed.name for f in folders), pointed] if pointed.name else []
    if last := next(filter(Path.exists, places), None):
        others = sorted(saved - {last}, key=lambda p: (step_of(p) < step_of(last), step_of(p)))
        return [last, *reversed(others)]
    return sorted(saved, key=lambda path: (path.stat().st_mtime, step_of(path)), reverse=True)


def _saved_at(path: Path, is_first: bool) -> float:
    """Return when a checkpoint says that it was written.

    Of those that do not say, the first in the list has its file's date, and the others come last.
    """
    checkpoint = peek(str(path))
    date = path.stat().st_mtime if is_first or checkpoint is None else 0
    return (checkpoint or {}).get(KEY, {}).get('saved_at', date)


def find_resumable(
    work_dir: str, out_dir: str | None = None, filename_tmpl: str | None = None
) -> str | None:
    """Return the newest sound checkpoint of a run, or None if it has not written one.

    A kill may come between a checkpoint and `last_checkpoint`, and copying changes dates. So the
    time inside each file counts first.
    """
    if '://' in (pointed := _pointer(Path(work_dir))):
        return pointed
    candidates = list_checkpoints(work_dir, out_dir, filename_tmpl)
    for path in sorted(candidates, key=lambda path: -_saved_at(path, path == candidates[0])):
        try:
            verify(str(path))
            return str(path)
        except DamagedCheckpoint as error:
            warn(f'{error} It is passed over.')
    if candidates:
        raise ConfigError(
            f'Every checkpoint in {work_dir} is damaged. To start again, run without --resume.'
        )
    return None
