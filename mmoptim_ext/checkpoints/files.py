"""Writes a checkpoint so that a kill cannot damage it."""

import contextlib
import errno
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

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


def step_of(path: Path) -> int:
    """Return the last number in a file's name, or 0."""
    return int(([0] + re.findall(r'\d+', path.stem))[-1])
