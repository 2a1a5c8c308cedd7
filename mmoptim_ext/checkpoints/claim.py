"""Keeps two live runs out of one work dir."""

import contextlib
import errno
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..checks import ConfigError

_held: set[IO] = set()


def _close_in_child() -> None:
    """A forked process, such as a data worker, must not keep the lock after the trainer's death."""
    while _held:
        _held.pop().close()


if os.name == 'posix':
    import fcntl

    os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def claim(work_dir: str | Path, *, probe: bool = False) -> Iterator[None]:
    """Hold a work dir or out_dir, or with `probe` only see that it is free and can be written.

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
        _held.add(file)
        try:
            yield
        finally:
            _held.discard(file)
