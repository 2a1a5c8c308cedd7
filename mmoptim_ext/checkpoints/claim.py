"""Keeps two live runs out of one work dir."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from ..checks import ConfigError

if os.name == 'posix':
    import fcntl

_claimed: set[Path] = set()  # the system's locks do not keep a process from itself


@contextlib.contextmanager
def claim(work_dir: str, *, probe: bool = False) -> Iterator[None]:
    """Hold the work dir, or with `probe` only see that it is free.

    The lock ends with the process, however that dies, and data workers do not inherit it.
    """
    path = Path(work_dir, '.lock').resolve()
    if path in _claimed:
        raise _in_use(work_dir, 'this process')
    if os.name != 'posix' or (probe and not path.exists()):
        yield
        return
    with open(path, 'a+') as file:
        try:
            fcntl.lockf(file, (fcntl.LOCK_SH if probe else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:  # any other error: this file system has no locks
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _in_use(work_dir, path.read_text()) from None
        if not probe:
            file.truncate(0)
            print(f'process {os.getpid()} on {socket.gethostname()}', end='', file=file, flush=True)
        _claimed.add(path)
        try:
            yield
        finally:
            _claimed.remove(path)


def refuse_if_claimed(work_dir: str) -> None:
    with claim(work_dir, probe=True):
        pass


def _in_use(work_dir: str, holder: str) -> ConfigError:
    return ConfigError(
        f'Another run is training in {work_dir} ({holder}). Stop it, or choose another --work-dir.'
    )
