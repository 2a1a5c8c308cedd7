"""Checkpoint files on a local disk: their names, atomic writing, and the lock on a folder."""

import contextlib
import errno
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, BinaryIO

from ..checks import ConfigError

#: The name of a checkpoint that a signal or the timer has asked for.
EXTRA_TEMPLATE = 'resume_iter_{}.pth'
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_locks: set[IO] = set()


class DiskFull(OSError):
    """There was no room for a checkpoint."""


class RuinedWeights(FloatingPointError):
    """The weights are no longer finite."""


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Write a temporary file, and rename it once it is on the disk. A kill damages nothing."""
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


def _close_in_child() -> None:
    """A forked process, such as a data worker, must not keep the lock after the trainer's death."""
    while _locks:
        _locks.pop().close()


if os.name == 'posix':
    import fcntl

    os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def claim(work_dir: str | Path, *, probe: bool = False) -> Iterator[None]:
    """Lock a work dir or out_dir. With `probe`, only check that it is free and can be written.

    The lock ends with the process, however that dies. It is a `flock`, because a POSIX lock would
    also end when a hook opens and closes the file, as a copy of the work dir does.
    """
    path = Path(work_dir, '.lock')
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=work_dir).close()
        file = open(path, 'a+')  # noqa: SIM115
    except OSError as error:
        raise ConfigError(
            f'Cannot write in {work_dir}: {error.strerror}. Choose another work dir or out_dir.'
        ) from None
    with file:
        try:
            if os.name == 'posix':
                fcntl.flock(file, (fcntl.LOCK_SH if probe else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:  # any other error: this file system has no locks
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise ConfigError(
                    f'Another run is training in {work_dir} ({path.read_text()}). Stop it, or '
                    f'choose another --work-dir. If its node has died, delete {path}.'
                ) from None
        if not probe:
            file.truncate(0)
            print(f'process {os.getpid()} on {socket.gethostname()}', end='', file=file, flush=True)
        _locks.add(file)
        try:
            yield
        finally:
            _locks.discard(file)
