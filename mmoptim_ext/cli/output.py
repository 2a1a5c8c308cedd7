"""Where the commands' output goes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..checks import ConfigError


@contextlib.contextmanager
def reserving_stdout(prints_to: TextIO) -> Iterator[None]:
    """Keep standard output for the answer, though MMEngine, models and gloo all print there."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)  # for extensions and child processes, which know nothing of sys.stdout
    try:
        with contextlib.redirect_stdout(prints_to):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and report a failure to write as a mistake."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ConfigError(f'Cannot write {path}: {error.strerror or error}.') from None


@contextlib.contextmanager
def ignoring_broken_pipe() -> Iterator[None]:
    """End quietly if the reader leaves early, as `| head` does."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # Python flushes again as it exits, which must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
