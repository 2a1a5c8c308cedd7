"""Reads and sets the epoch, the seed and the start of a loader's samplers."""

import copy
import inspect
import itertools
import pickle
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from . import random_state


def sampler_of(loader: DataLoader) -> Any:
    """With a batch sampler of its own, a loader's `sampler` is an unused default."""
    return getattr(loader.batch_sampler, 'sampler', loader.sampler)


def set_epoch(loader: DataLoader, epoch: int) -> None:
    if hasattr(sampler := sampler_of(loader), 'set_epoch'):
        sampler.set_epoch(epoch)


def rewind(loader: DataLoader) -> bool:
    """Build the samplers again in place, from the arguments that they keep. Say if that could be.

    An `InfiniteSampler` is one long generator, which loses whatever workers have fetched ahead.
    """
    if isinstance(loader.dataset, IterableDataset):
        return True
    sampler = sampler_of(loader)
    if not (hasattr(sampler, 'seed') or isinstance(sampler, SequentialSampler)):
        return False  # its order came from the global generators, at a moment that has passed
    both = [item for item in (sampler, loader.batch_sampler) if item is not None]
    names = [inspect.signature(type(item)).parameters for item in both]
    if not all(hasattr(item, name) for item, own in zip(both, names) for name in own):
        return _starts_afresh(loader)
    for item, own in zip(both, names):
        type(item).__init__(item, **{name: getattr(item, name) for name in own})
    return True


def _starts_afresh(loader: DataLoader) -> bool:
    """Do two passes begin alike? Then there is nothing to rewind. This is tried on a copy."""
    try:
        batches = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
    except TypeError:  # it holds a running generator
        return False
    with random_state.preserved():
        first, second = (pickle.dumps([*itertools.islice(batches or (), 8)]) for _ in range(2))
    return batches is not None and first == second


def is_endless(loader: DataLoader) -> bool:
    """Read past the stated length to find out."""
    if not rewind(loader):
        return False
    beyond = itertools.islice(loader.batch_sampler or (), 2 * len(loader), None)
    found = next(beyond, None) is not None
    rewind(loader)
    return found


def seeds(loader: DataLoader) -> list[int | None]:
    """Return the seeds that a Runner gives to the sampler and to the workers."""
    init = getattr(loader.worker_init_fn, 'keywords', {})
    found = getattr(sampler_of(loader), 'seed', None), init.get('seed')
    return [None if seed is None else int(seed) for seed in found]


def set_seeds(loader: DataLoader, saved: list[int | None]) -> bool:
    """Say whether the sampler now goes by the saved seed."""
    now, sampler = seeds(loader), sampler_of(loader)
    if None not in (now[1], saved[1]):
        loader.worker_init_fn.keywords['seed'] = saved[1]  # type: ignore[union-attr]
    if None in (now[0], saved[0]) or now[0] == saved[0]:
        return True
    sampler.seed = saved[0]
    is_rewound = rewind(loader)  # it may have drawn from its seed when it was built
    sampler.seed = saved[0]  # its constructor may add the rank once more
    return is_rewound
