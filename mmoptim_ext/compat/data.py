"""The insides of DataLoader and of the iteration loop. Read in torch 2.1 and 2.13, and in
mmengine 0.10.6 to 0.11 and onedl-mmengine 0.10.12."""

import contextlib
import functools
import random
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import forkserver
from typing import Any

import numpy as np
import torch
from mmengine.runner import loops
from mmengine.runner.loops import _InfiniteDataloaderIterator as StockBatches
from torch.utils.data import DataLoader
from torch.utils.data._utils.signal_handling import _remove_worker_pids
from torch.utils.data._utils.worker import _generate_state

from .runners import replaced

_fork_server = forkserver.ForkServer()


def intercept(
    loader: DataLoader, on_iter: Callable[[], Iterator], indices: Iterable
) -> tuple[Callable[[], Iterator], Callable[[], None]]:
    """Send `iter(loader)` to `on_iter`, and have torch read `indices` in place of the sampler.

    Hooks reach into the loader, so it must stay the same object. Only its class is changed.

    Returns:
        The loader's own `__iter__`, and a function that undoes all this.
    """
    cls = type(loader)
    stock_indices: Any = cls._index_sampler
    overrides = {  # a copy of the loader has this class too, and must work as it always did
        '__iter__': lambda self: on_iter() if self is loader else cls.__iter__(self),
        '_index_sampler': property(
            lambda self: indices if self is loader else stock_indices.fget(self)
        ),
    }
    loader.__class__ = type(cls.__name__, (cls,), overrides)

    def undo() -> None:
        loader.__class__ = cls
        drop_workers(loader)

    return functools.partial(cls.__iter__, loader), undo


def start_fetching(iterator: Any, first_worker: int, ended: Iterable[int]) -> None:
    """Start the prefetching that was held back when the pass was opened."""
    for worker in ended:
        if iterator._persistent_workers:
            iterator._workers_status[worker] = False
        else:
            iterator._mark_worker_as_unavailable(worker)
    for _ in range(first_worker):
        next(iterator._worker_queue_idx_cycle)
    for _ in range(iterator._prefetch_factor * iterator._num_workers):
        iterator._try_put_index()


def around_worker_start(
    wrapper: Callable[[DataLoader, Callable[[], Any]], Any],
) -> contextlib.AbstractContextManager:
    """Have every DataLoader start its workers through `wrapper(loader, start)`."""
    stock = DataLoader._get_iterator

    def get_iterator(loader: DataLoader) -> Any:
        start = functools.partial(stock, loader)
        return wrapper(loader, start) if loader.num_workers else start()

    return replaced(DataLoader, '_get_iterator', get_iterator)


def own_fork_server() -> contextlib.AbstractContextManager:
    """A fork server passes its blocked signals to all its children, so workers get their own."""
    _fork_server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return replaced(forkserver, 'connect_to_new_process', _fork_server.connect_to_new_process)


def let_trainer_end_workers(iterator: Any) -> None:
    """torch and multiprocessing end a worker with SIGTERM, which a shielded one ignores."""
    iterator_id = id(iterator)

    def kill(process: Any) -> None:
        with contextlib.suppress(ValueError):  # else torch would report the death as a crash
            _remove_worker_pids(iterator_id)
        process.kill()

    for worker in iterator._workers:
        worker._popen.terminate = functools.partial(kill, weakref.proxy(worker._popen))


def keeps_workers(loader: DataLoader) -> bool:
    """Will the next pass go to persistent workers that are already running?"""
    return loader._iterator is not None


def drop_workers(loader: DataLoader) -> None:
    """End the persistent workers."""
    loader._iterator = None


def base_seed(iterator: Iterator | None) -> int | None:
    return getattr(iterator, '_base_seed', None)


def seed_worker(seed: int, worker: int) -> None:
    """Seed as torch does in a new worker whose iterator has this base seed."""
    random.seed(seed + worker)
    torch.manual_seed(seed + worker)
    np.random.seed(_generate_state(seed, worker))


def building_batches_with(build: Callable[[DataLoader], Any]) -> contextlib.AbstractContextManager:
    """Have an iteration loop that is built in this block get its endless iterator from `build`."""
    return replaced(loops, '_InfiniteDataloaderIterator', build)


class LoopBatches(StockBatches):
    """The iteration loop's endless iterator, with public names for its three attributes.

    Hooks reach into MMEngine's, so ours keeps them where they are.
    """

    def __init__(self, loader: DataLoader, opens_pass: bool) -> None:
        self._dataloader, self._iterator, self._epoch = loader, None, 0
        if opens_pass:
            super().__init__(loader)  # onedl-mmengine's opens none even so

    batches: Any = property(
        lambda self: self._iterator, lambda self, batches: setattr(self, '_iterator', batches)
    )
    pass_count: Any = property(
        lambda self: self._epoch, lambda self, count: setattr(self, '_epoch', count)
    )
