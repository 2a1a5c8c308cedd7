"""The insides of DataLoader and of the iteration loop. Read in torch 2.1 and 2.13, and in
mmengine 0.10.6 to 0.11 and onedl-mmengine 0.10.12."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace

import numpy as np
import torch
from mmengine.runner import IterBasedTrainLoop
from torch.utils.data import DataLoader
from torch.utils.data._utils.worker import _generate_state

_MARKER = SimpleNamespace(_shutdown_workers=lambda: None)


@contextlib.contextmanager
def intercept(
    loader: DataLoader, open_pass: Callable[[Callable[[], Iterator]], Iterator], indices: Iterable
) -> Iterator[None]:
    """Send `iter(loader)` to `open_pass`, which is given the real one, and let it read `indices`.

    Hooks reach into the loader, so it must stay the same object. Only its class is changed.
    """
    cls = type(loader)
    overrides = {'__iter__': lambda self: open_pass(lambda: cls.__iter__(self))}
    if loader.batch_sampler is not None:
        overrides['_index_sampler'] = indices  # type: ignore[assignment]
    loader.__class__ = type(cls.__name__, (cls,), overrides)
    try:
        yield
    finally:
        loader.__class__ = cls
        drop_workers(loader)


def keeps_workers(loader: DataLoader) -> bool:
    """Will the next pass go to persistent workers that are already running?"""
    return loader._iterator not in (None, _MARKER)


def mark_workers(loader: DataLoader) -> None:
    """Leave a mark in the place of persistent workers. A hook that restarts them removes it."""
    loader._iterator = _MARKER  # type: ignore[assignment]


def drop_workers(loader: DataLoader) -> bool:
    """End the persistent workers. Return whether the mark was there."""
    was_marked, loader._iterator = loader._iterator is _MARKER, None
    return was_marked


def base_seed(iterator: Iterator | None) -> int | None:
    return getattr(iterator, '_base_seed', None)


def seed_worker(seed: int, worker: int) -> None:
    """Seed as torch does in a new worker whose iterator has this base seed."""
    random.seed(seed + worker)
    torch.manual_seed(seed + worker)
    np.random.seed(_generate_state(seed, worker))


def has_stock_iterator(loop: IterBasedTrainLoop) -> bool:
    return type(loop.dataloader_iterator).__name__ == '_InfiniteDataloaderIterator'


def early_iterator(loop: IterBasedTrainLoop) -> Iterator | None:
    """Return the pass that the loop opened when it was built. onedl-mmengine opens none."""
    return loop.dataloader_iterator._iterator
