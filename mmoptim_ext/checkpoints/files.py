"""Writes a checkpoint so that a kill cannot damage it."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

#: The name of a checkpoint that a signal or the timer has asked for.
EXTRA_TEMPLATE = 'resume_iter_{}.pth'
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


class DiskFull(OSError):
    """There was no room for a checkpoint."""


class RuinedWeights(FloatingPointError):
    """The weights are no longer finite."""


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
                'space, and resume.'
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


def fits(name: str, template: str) -> bool:
    """Could a `filename_tmpl` have given this name? `*` in it stands for any text."""
    pattern = r'\d+'.join(map(re.escape, re.split('{.*?}', template)))
    return bool(re.fullmatch(pattern.replace(r'\*', '.*'), name))


def size_of(paths: Iterable[Path]) -> int:
    files = (file for path in paths for file in (path, *path.glob('**/*')) if file.is_file())
    return sum(file.stat().st_size for file in files)


def in_units(size: int) -> str:
    return f'{size / 1e6:,.1f} MB' if size >= 1e6 else f'{size / 1e3:.1f} kB'
