"""Follows the passes over a DataLoader, so that a checkpoint can hold the position in one."""

import contextlib
import itertools
import pickle
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...checkpoints.declared import Snapshot, snapshot
from ...compat import data
from ...compat.runners import replaced
from . import random_state
from .workers import Tagged, Worker, unpickled


@dataclass
class Pass:
    """How a pass over a loader was opened, and how far it has come.

    Attributes:
        random: The main process's generators when it was opened. A sampler may draw from them.
        first_read: The iteration loop opens its first pass long before it reads it. This is
            `drawn` and those generators at the time of that first read.
        samplers: The declared state of the sampler and the batch sampler when it was opened.
        draws_seed: Does opening it take a seed for the workers from those generators?
        seed: That seed.
        batches: Batches that the loop has been given.
        samples: Samples in them, and in those that a run with another batch size had.
        offset: The samples that this other run had.
        drawn: Batches of indices taken from the sampler. Workers prefetch, so this is more.
        digest: A checksum of those indices, or None if the saved run kept none.
        ahead: The prefetched batches of indices, which the loop has not been given yet.
        is_drained: The sampler has come to its end.
        workers: Each worker's generators after the last batch that it delivered, if it has drawn.
        datasets: Likewise, the declared state of each worker's copy of the data set.
        next_worker: The worker that delivers the next batch.
        ended: Workers whose share of a stream has come to its end.
    """

    random: dict | None = None
    first_read: tuple[int, dict] | None = None
    samplers: list[Snapshot] = field(default_factory=list)
    draws_seed: bool = True
    seed: int | None = None
    batches: int = 0
    samples: int = 0
    offset: int = 0
    drawn: int = 0
    digest: int | None = 0
    ahead: list = field(default_factory=list)
    is_drained: bool = False
    workers: dict[int, Any] = field(default_factory=dict)
    datasets: dict[int, Any] = field(default_factory=dict)
    next_worker: int = 0
    ended: list[int] = field(default_factory=list)

    def at_start(self) -> 'Pass':
        """Return this pass as it was when it was opened."""
        return Pass(self.random, self.first_read, self.samplers, self.draws_seed, self.seed)

    def on_same_workers(self) -> 'Pass':
        """Return the pass after this one, where its workers persist."""
        workers, datasets = dict(self.workers), dict(self.datasets)
        return Pass(draws_seed=False, seed=self.seed, workers=workers, datasets=datasets)

    def for_saving(self, dataset: Any) -> dict[str, Any]:
        """Return a copy as plain data. Until now the workers' state has stayed pickled."""
        workers = {i: pickle.loads(s) if type(s) is bytes else s for i, s in self.workers.items()}
        datasets = {
            worker: snapshot(dataset, partial(unpickled, state)) if type(state) is bytes else state
            for worker, state in self.datasets.items()
        }
        lists = dict(ahead=list(self.ahead), ended=list(self.ended))
        return vars(self) | dict(workers=workers, datasets=datasets) | lists


class Indices:
    """The batches of indices that torch reads in one pass. Each is noted in the pass.

    Attributes:
        is_held: Yield no indices while seeking, to stop prefetching.
        again: Batches that the saved run had prefetched. They are yielded first.
    """

    def __init__(self, source: Iterator, now: Pass, is_held: bool) -> None:
        self.source, self.now, self.is_held = source, now, is_held
        self.again: list = []

    def __iter__(self) -> 'Indices':
        return self

    def __next__(self) -> Any:
        if self.is_held:
            raise StopIteration
        indices = self.again.pop(0) if self.again else self.draw()
        self.now.ahead.append(indices)
        return indices

    def draw(self) -> Any:
        now = self.now
        try:
            indices = next(self.source)
        except StopIteration:
            now.is_drained = True
            raise
        now.drawn += 1
        if now.digest is not None:
            now.digest = zlib.crc32(repr(indices).encode(), now.digest)
        return indices


class Passes:
    """Intercepts a data loader until `detach`, and records each pass that is opened.

    Attributes:
        is_plain: The loader has no `__iter__` of its own, so we can see its indices and workers.
        is_stream: Its data set is an IterableDataset.
        current: The loop's pass.
        is_expected: The next pass to be opened is the loop's. Hooks may open others.
        upcoming: If set, the loop's next pass: one to open, or the batches of one that is open.
        has_others: Hooks have opened passes of their own.
        is_interrupted: They have done so since the loop's pass was opened.
    """

    indices: Indices

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.is_plain = type(loader).__iter__ is DataLoader.__iter__
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.current = self._latest = Pass()
        self.is_expected = self._is_held = False
        self.upcoming: Pass | Iterator | None = None
        self.has_others = self.is_interrupted = False
        self._start, self.detach = data.intercept(loader, self._on_iter, self)

    def samplers(self) -> list[Any]:
        """With a batch sampler of its own, a loader's `sampler` is an unused default."""
        batch_sampler = self.loader.batch_sampler
        return [getattr(batch_sampler, 'sampler', self.loader.sampler), batch_sampler]

    def index_source(self) -> Iterable:
        """Return what torch would read the indices from."""
        loader = self.loader
        return loader.sampler if loader.batch_sampler is None else loader.batch_sampler

    def __len__(self) -> int:
        return len(self.index_source())  # type: ignore[arg-type]

    def __iter__(self) -> Iterator:
        if not self.is_plain:
            return iter(self.index_source())
        self.indices = Indices(iter(self.index_source()), self._latest, self._is_held)
        return self.indices

    def _on_iter(self) -> Iterator:
        is_loop_pass, self.is_expected = self.is_expected, False
        self.is_interrupted = not is_loop_pass
        self.has_others |= not is_loop_pass
        now = None
        if is_loop_pass:
            now, self.upcoming = self.upcoming, None
        if isinstance(now, Iterator):
            return now
        if now is None:
            now = self._latest.on_same_workers() if data.keeps_workers(self.loader) else Pass()
        if is_loop_pass:
            self.current = now
        return self.follow(self.open(now), now)

    def open(self, now: Pass, is_held: bool = False) -> Iterator:
        """Open a new pass, or a saved one as it was opened before. Return torch's iterator."""
        loader, self._latest, self._is_held = self.loader, now, is_held
        if now.random is None:
            now.random = random_state.capture(device=False)
            now.samplers = [snapshot(sampler) for sampler in self.samplers()]
        else:
            random_state.restore(now.random)
        with contextlib.ExitStack() as stack:
            if self.is_plain and not data.keeps_workers(loader):
                saved = now.for_saving(loader.dataset)
                states = saved['workers'], saved['datasets']
                worker = Worker(loader.worker_init_fn, loader.collate_fn, now.seed, *states)
                stack.enter_context(replaced(loader, 'worker_init_fn', worker.init))
                stack.enter_context(replaced(loader, 'collate_fn', worker.collate))
            if not now.draws_seed:
                stack.enter_context(replaced(loader, 'generator', torch.Generator()))
            batches = self._start()
        if now.seed is None:
            now.seed = data.base_seed(batches)
        return batches

    def follow(self, batches: Iterator, now: Pass) -> Iterator:
        """Return the batches of torch's iterator, and note each in the pass.

        This is no generator, since a loop may continue after a batch that could not be loaded.
        """
        return map(partial(self._next, batches), itertools.repeat(now))

    def _next(self, batches: Iterator, now: Pass) -> Any:
        try:
            batch = next(batches)
        except Exception:  # StopIteration too, which ends the map
            del now.ahead[:1]
            raise
        now.batches += 1
        if not self.is_plain:
            return batch
        tagged: Tagged = batch
        indices = now.ahead.pop(0) if now.ahead else None
        now.samples += len(indices) if isinstance(indices, list) else 1
        worker = tagged.worker or 0
        if self.is_stream and tagged.size < (self.loader.batch_size or 1):
            now.ended.append(worker)
        if tagged.worker is not None:
            now.next_worker = (worker + 1) % self.loader.num_workers
        if tagged.random is not None:
            now.workers[worker] = tagged.random
        if tagged.dataset is not None:
            now.datasets[worker] = tagged.dataset
        return tagged.batch


def set_epoch(loader: DataLoader, epoch: int) -> None:
    """Tell the sampler the epoch, as MMEngine's loops do."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, 'sampler', None)):
        if hasattr(sampler, 'set_epoch'):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
            return
