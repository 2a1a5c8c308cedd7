"""Reopens a saved pass at its position, and checks that the sampler repeats its indices."""

import collections
import contextlib
import copy
import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from rich.progress import track
from torch.utils.data import BatchSampler, DataLoader

from ...checkpoints import declared
from ...compat import data
from . import random_state
from .passes import Indices, Pass, Passes


def seek(passes: Passes, saved: Pass, states: list[declared.Snapshot]) -> bool:
    """Make a saved pass the loop's next one, without loading a batch that it has had.

    Args:
        passes: Those of a loader that `is_plain`.
        saved: The pass.
        states: The declared state of the sampler and the batch sampler at the save.

    Returns:
        False if the sampler now gives other indices than it gave the saved run.
    """
    now = copy.copy(saved)
    now.drawn, now.ahead, now.is_drained = 0, [], False
    now.digest = None if saved.digest is None else 0
    _restore_samplers(passes, saved.samplers)
    data.drop_workers(passes.loader)
    batches = passes.open(now, is_held=True)
    indices, is_same = passes.indices, True
    if passes.is_stream:  # its data set knows the position, and its indices mean nothing
        now.digest = None
        if saved.ended and not passes.loader.num_workers:
            batches = iter(())
    else:
        if now.offset:
            indices.source = _past_samples(passes.loader, indices.source, now.offset)
        indices.again = _draw_again(indices, saved)
        is_same = now.digest == saved.digest or _resume_as_declared(passes, saved, states)
    # A hook may have told a sampler something that takes effect only in the next pass.
    present = [declared.snapshot(sampler) for sampler in passes.samplers()]
    if pickle.dumps(present) != pickle.dumps(states):
        _restore_samplers(passes, states)
    indices.is_held = False
    if passes.loader.num_workers:
        data.start_fetching(batches, now.next_worker, now.ended)
    passes.current, passes.upcoming = now, passes.follow(batches, now)
    return is_same


def _restore_samplers(passes: Passes, states: list[declared.Snapshot]) -> None:
    for sampler, state in zip(passes.samplers(), states):
        declared.restore(sampler, state)


def _draw_again(indices: Indices, saved: Pass) -> list:
    """Draw as often as the saved run did. Return the batches that it had prefetched."""
    latest: collections.deque = collections.deque(maxlen=len(saved.ahead))
    early, random = saved.first_read or (None, {})
    with contextlib.suppress(StopIteration):
        for count in range(saved.drawn + saved.is_drained):
            if count == early:
                random_state.restore(random)
            latest.append(indices.draw())
    return list(latest)


def _resume_as_declared(passes: Passes, saved: Pass, states: list[declared.Snapshot]) -> bool:
    """Resume samplers from their declared state, as torchdata does. Return whether they can."""
    is_stock = type(passes.loader.batch_sampler) in (BatchSampler, type(None))
    needed = states[:1] if is_stock else states
    if not needed or not all('state' in state for state in needed):
        return False
    if not saved.is_drained and not _knows_its_position(passes, states, saved.drawn):
        return False
    _restore_samplers(passes, states)
    indices, now = passes.indices, passes.indices.now
    indices.source = iter(() if saved.is_drained else passes.index_source())
    indices.again = list(saved.ahead)
    now.drawn, now.digest, now.is_drained = saved.drawn, saved.digest, saved.is_drained
    return True


def _knows_its_position(passes: Passes, states: list[declared.Snapshot], drawn: int) -> bool:
    """From its state, a sampler must give just the rest of the pass, or have no end."""
    try:
        length = len(passes)
    except TypeError:
        return True
    _restore_samplers(passes, states)
    with random_state.preserved():
        count = sum(1 for _ in itertools.islice(passes.index_source(), length + 1))
    return count in (length - drawn, length + 1)


def _past_samples(loader: DataLoader, batches: Iterator, count: int) -> Iterator:
    """Leave out the first samples. Only torch's own batch sampler can start a batch anywhere."""
    sampler: Any = loader.batch_sampler
    if type(sampler) is BatchSampler:
        rest = itertools.islice(itertools.chain.from_iterable(batches), count, None)
        yield from BatchSampler(rest, sampler.batch_size, sampler.drop_last)
        return
    for indices in batches:
        count -= 1 if sampler is None else len(indices)
        if count < 0:
            yield indices


def batches_before(loader: DataLoader, samples: int) -> int:
    """Return how many batches of a pass count as done, if it resumes after this many samples."""
    sampler: Any = loader.batch_sampler
    if type(sampler) is not BatchSampler or not hasattr(sampler.sampler, '__len__'):
        return min(samples // (loader.batch_size or batch_size(loader) or 1), len(loader))
    rest = range(samples, len(sampler.sampler))  # type: ignore[arg-type]
    return len(loader) - len(BatchSampler(rest, sampler.batch_size, sampler.drop_last))


def batch_size(loader: DataLoader) -> int | None:
    return getattr(loader.batch_sampler, 'batch_size', None)


def read_past(batches: Iterable, count: int) -> None:
    """Load batches and drop them, which may take long."""
    for _ in track(itertools.islice(batches, count), 'Reading up to the checkpoint', count):
        pass
