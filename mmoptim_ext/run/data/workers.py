"""Inside a data worker: its state comes in at the start, and goes out with each batch."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ...checkpoints.declared import declares_state
from ...compat.data import seed_worker
from . import random_state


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
            seed_worker(self.seed, worker)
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
    except Exception as error:  # training goes on, as it would without us
        return pickle.dumps(RuntimeError(str(error)))


def unpickled(state: bytes) -> Any:
    if isinstance(found := pickle.loads(state), RuntimeError):
        raise found
    return found
