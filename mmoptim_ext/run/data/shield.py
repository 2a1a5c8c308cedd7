"""Lets data workers outlast a signal to the whole job, so that the trainer can still save."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from ...compat import data
from ...compat.runners import replaced

#: SIGTERM and Ctrl-C stop a run, and SIGUSR1 has it save.
SIGNALS = [getattr(signal, n) for n in ('SIGTERM', 'SIGINT', 'SIGUSR1') if hasattr(signal, n)]


@contextlib.contextmanager
def shielding_workers() -> Iterator[None]:
    """Shield the workers that any DataLoader starts in this block."""
    with (
        data.around_worker_start(_start_shielded) if os.name == 'posix' else contextlib.ExitStack()
    ):
        yield


def _start_shielded(loader: DataLoader, start: Callable[[], Any]) -> Any:
    # A new worker inherits the blocked signals, and so is safe until it has its handler.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        if (loader.multiprocessing_context or multiprocessing).get_start_method() != 'fork':
            resource_tracker.ensure_running()  # starting this process unblocks signals
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        init_fn = functools.partial(_shield, loader.worker_init_fn)
        with replaced(loader, 'worker_init_fn', init_fn), data.own_fork_server():
            batches = start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    data.let_trainer_end_workers(batches)
    return batches


def _shield(init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Use a handler, since a child process would inherit a signal that is blocked or ignored."""
    for number in SIGNALS:
        signal.signal(number, functools.partial(_ignore, os.getpid()))
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    threading.Thread(target=_end_with_trainer, args=(os.getppid(),), daemon=True).start()
    if init_fn is not None:
        init_fn(worker)


def _ignore(worker_pid: int, number: int, frame: FrameType | None) -> None:
    if os.getpid() != worker_pid:  # a fork of the worker has the handler too
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _end_with_trainer(parent_pid: int) -> None:
    """torch's own watchdog cannot end a worker that still has a batch to hand over."""
    trainer: Any = multiprocessing.parent_process()
    while os.getppid() == parent_pid and trainer.is_alive():
        time.sleep(0.5)
    os._exit(1)
