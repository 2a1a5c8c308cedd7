"""Inside a data worker: it sends its state with each batch, and it survives the job's signals."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import resource_tracker
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

from ...checkpoints.declared import declares_state
from ...compat import data
from ...compat.runners import replaced
from . import random_state

#: SIGTERM and Ctrl-C stop a run, and SIGUSR1 has it save.
SIGNALS = [getattr(signal, n) for n in ('SIGTERM', 'SIGINT', 'SIGUSR1') if hasattr(signal, n)]


class Tagged(NamedTuple):
    """A batch, and what its worker's state was after it.

    The state is pickled, since each tensor in it would need a block of shared memory.
    """

    batch: Any
    size: int
    worker: int | None = None
    random: bytes | None = None  # None while the worker has drawn no random number
    dataset: bytes | None = None


@dataclass
class Worker:
    """Wraps a loader's `worker_init_fn` and `collate_fn`. The dicts are keyed by worker id."""

    init_fn: Callable[[int], None] | None
    collate_fn: Callable
    seed: int | None
    random: dict[int, dict]
    datasets: dict[int, dict]
    _first_random: bytes = b''

    def init(self, worker: int) -> None:
        if self.seed is not None:
            data.seed_worker(self.seed, worker)
        if self.init_fn is not None:
            self.init_fn(worker)
        if 'state' in self.datasets.get(worker, {}):
            info: Any = get_worker_info()
            info.dataset.load_state_dict(self.datasets[worker]['state'])
        if worker in self.random:
            random_state.restore(self.random[worker])
        self._first_random = pickle.dumps(random_state.capture(device=False))

    def collate(self, samples: Any) -> Tagged:
        size = len(samples) if isinstance(samples, list) else 1
        batch, info = self.collate_fn(samples), get_worker_info()
        if info is None:
            return Tagged(batch, size)
        random = pickle.dumps(random_state.capture(device=False))
        has_drawn = random != self._first_random
        return Tagged(batch, size, info.id, random if has_drawn else None, _pickled(info.dataset))


def _pickled(dataset: Any) -> bytes | None:
    """Return a data set's state, or the error that the next save will report."""
    if not declares_state(dataset):
        return None
    try:
        return pickle.dumps(dataset.state_dict())
    except Exception as error:  # training continues, as it would without us
        return pickle.dumps(RuntimeError(str(error)))


def unpickled(state: bytes) -> Any:
    if isinstance(found := pickle.loads(state), RuntimeError):
        raise found
    return found


def shielding_workers() -> contextlib.AbstractContextManager:
    """Workers that start in this block ignore the signals, so that the trainer can still save."""
    is_posix = os.name == 'posix'
    return data.around_worker_start(_start_shielded) if is_posix else contextlib.nullcontext()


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
    """torch's own watchdog cannot end a worker that still has a batch to deliver."""
    trainer: Any = multiprocessing.parent_process()
    while os.getppid() == parent_pid and trainer.is_alive():
        time.sleep(0.5)
    os._exit(1)
