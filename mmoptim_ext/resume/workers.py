"""Inside a data worker: its random state comes in at the start, and goes out with each batch."""

import contextlib
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ..compat.data import seed_worker
from . import random_state

#: SIGTERM and Ctrl-C stop a run, and SIGUSR1 has it save.
SIGNALS = [getattr(signal, n) for n in ('SIGTERM', 'SIGINT', 'SIGUSR1') if hasattr(signal, n)]
_CAN_SHIELD = hasattr(signal, 'sigwaitinfo')


class Tagged(NamedTuple):
    batch: Any
    worker: int
    state: bytes  # pickled, as a tensor would need a block of shared memory


@dataclass
class Collate:
    """An empty batch of indices is padding, which brings the next batch to the right worker."""

    collate: Callable

    def __call__(self, samples: Any) -> Any:
        if isinstance(samples, list) and not samples:
            return None
        batch, info = self.collate(samples), get_worker_info()
        if info is None:
            return batch
        return Tagged(batch, info.id, pickle.dumps(random_state.capture(device=False)))


@dataclass
class InitWorker:
    init: Callable[[int], None] | None
    seed: int | None
    states: dict[int, bytes]
    shielded_by: int | None  # the id of the process that trains

    def __call__(self, worker: int) -> None:
        if self.shielded_by and _CAN_SHIELD:
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            threading.Thread(target=self._obey_only_the_trainer, daemon=True).start()
        if self.seed is not None:
            seed_worker(self.seed, worker)
        if self.init is not None:
            self.init(worker)
        if worker in self.states:
            random_state.restore(pickle.loads(self.states[worker]))

    def _obey_only_the_trainer(self) -> None:
        """A cluster signals every process of a job, and a dead worker would crash the run."""
        while True:
            info = signal.sigwaitinfo(SIGNALS)
            if (info.si_signo, info.si_pid) == (signal.SIGTERM, self.shielded_by):
                os._exit(0)  # as torch's own handler does


@contextlib.contextmanager
def signals_held(is_wanted: bool) -> Iterator[None]:
    """Workers that start in this block inherit the hold, so they are safe from the first moment."""
    before = (
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS) if is_wanted and _CAN_SHIELD else None
    )
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
