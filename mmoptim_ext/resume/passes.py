"""Keeps track of a pass over a DataLoader, and opens one in the middle."""

import contextlib
import itertools
import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.progress import track
from torch.utils.data import DataLoader, IterableDataset

from ..compat import data
from ..compat.runners import replaced
from . import random_state
from .workers import Collate, InitWorker, Tagged, signals_held


@dataclass
class Pass:
    """All that is needed to open a pass again where it is.

    Attributes:
        batches: How many have been handed out.
        random: The main process's generators when it was opened. A sampler may draw from them.
        draws_seed: Does opening it take a seed for the workers from those generators?
        seed: That seed.
        workers: Each worker's generators, pickled, after the last batch that it has delivered.
        replays: Reach `batches` by loading them again.
    """

    batches: int = 0
    random: dict | None = None
    draws_seed: bool = True
    seed: int | None = None
    workers: dict[int, bytes] = field(default_factory=dict)
    replays: bool = False

    def on_same_workers(self) -> 'Pass':
        """Return the pass after this one, where its workers persist."""
        return Pass(draws_seed=False, seed=self.seed, workers=self.workers)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | dict(workers={i: pickle.loads(s) for i, s in self.workers.items()})

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> 'Pass':
        restored = cls(**state)
        restored.workers = {i: pickle.dumps(own) for i, own in state['workers'].items()}
        return restored


class Passes:
    """Sits in a loader while `attached`. It is also the batch sampler that the loader reads.

    Attributes:
        current: The training loop's pass. Hooks may open others.
        can_skip: Can batches be passed over by their indices alone?
        is_expected: The next pass to be opened is the training loop's.
        choose_next: If set, it returns the loop's next pass, in place of a new one.
    """

    def __init__(self, loader: DataLoader, shields_workers: bool) -> None:
        self.loader, self.shields_workers = loader, shields_workers
        is_indexed = not (
            loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset)
        )
        self.can_skip = is_indexed and type(loader).__iter__ is DataLoader.__iter__
        self.current = self._latest = Pass()
        self.is_expected = False
        self.choose_next: Callable[[], Pass] | None = None
        self._skip = self._padding = 0

    def attached(self) -> contextlib.AbstractContextManager:
        return data.intercept(self.loader, self._open, self)

    def __len__(self) -> int:
        return len(self.loader.batch_sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list]:
        batches = iter(self.loader.batch_sampler)  # type: ignore[arg-type]
        return self._skipping(batches) if self._skip else batches

    def _skipping(self, batches: Iterator[list]) -> Iterator[list]:
        padding: list[list] = [[]] * self._padding
        next(itertools.islice(batches, self._skip, self._skip), None)
        yield from itertools.chain(padding, batches)

    def _open(self, start: Callable[[], Iterator]) -> Iterator:
        if self.is_expected and self.choose_next is not None:
            now, self.choose_next = self.choose_next(), None
            data.drop_workers(self.loader)
        elif data.keeps_workers(self.loader):
            now = self._latest.on_same_workers()
        else:
            now = Pass()
            data.drop_workers(self.loader)
        self.current = now if self.is_expected else self.current
        self._latest, self.is_expected = now, False
        with random_state.preserved() if now.batches else contextlib.nullcontext():
            if now.random is not None:
                random_state.restore(now.random)
            now.random = random_state.capture(device=False)
            return self._untagged(self._start(start, now), now)

    def _start(self, start: Callable[[], Iterator], now: Pass) -> Iterator:
        loader = self.loader
        if now.batches and not now.replays:
            # Batch k goes to worker k mod W. With no workers, one read carries out the skipping.
            self._skip = now.batches
            self._padding = now.batches % loader.num_workers if loader.num_workers else 1
        trainer = os.getpid() if self.shields_workers else None
        init = InitWorker(loader.worker_init_fn, now.seed, dict(now.workers), trainer)
        collate = Collate(loader.collate_fn) if self.can_skip else loader.collate_fn
        generator = loader.generator if now.draws_seed else torch.Generator()
        with (
            replaced(loader, 'collate_fn', collate),
            replaced(loader, 'worker_init_fn', init),
            replaced(loader, 'generator', generator),
            signals_held(self.shields_workers),
        ):
            batches = start()
        if now.seed is None:
            now.seed = data.base_seed(batches)
        for _ in range(self._padding):
            next(batches)
        self._skip = self._padding = 0
        if now.replays:
            count, now.batches = now.batches, 0
            for _ in with_progress(self._untagged(batches, now), count):
                pass
            now.replays = False
        return batches

    @staticmethod
    def _untagged(batches: Iterator, now: Pass) -> Iterator:
        for batch in batches:
            if isinstance(batch, Tagged):
                now.workers[batch.worker] = batch.state
            now.batches += 1
            yield batch.batch if isinstance(batch, Tagged) else batch


def with_progress(batches: Iterator, count: int) -> Iterator:
    return iter(track(itertools.islice(batches, count), 'Reading up to the checkpoint', count))
