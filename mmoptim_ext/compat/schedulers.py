"""The base class of MMEngine's schedulers, and their private state. Read in 0.10.6 to 0.11."""

import gc
from collections.abc import Mapping
from typing import Any

from mmengine.optim import _ParamScheduler as ParamScheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

__all__ = ['PROGRESS_KEYS', 'ParamScheduler', 'search_schedulers', 'show_progress', 'stepped']

#: The keys in the state of MMEngine's own schedulers that are not arguments.
PROGRESS_KEYS = frozenset(
    {'last_step', '_global_step', '_last_value', 'base_values', 'min_values'}
    | {'best', 'num_bad_epochs', 'cooldown_counter', 'rule_worse'}
)


def stepped(state: Mapping[str, Any]) -> bool:
    """Was this state of a stock scheduler saved after its first step?"""
    return state.get('_global_step', 0) > 0


def show_progress(scheduler: ParamScheduler, step: int, values: list[float]) -> None:
    """Keep up what `get_last_value` and other people's hooks read."""
    scheduler._global_step, scheduler._last_value = step, values


def search_schedulers(*optimizers: object) -> list:
    """Return the live schedulers, MMEngine's and torch's, of these optimizers or wrappers.

    A scheduler knows its optimizer but not the reverse, so the garbage collector is asked. That
    takes tens of milliseconds, and misses whatever `gc.freeze()` has put aside.
    """
    holders = gc.get_referrers(*optimizers)
    # Where an instance has a dict of its own, the dict is what refers to the optimizer.
    if attributes := [h for h in holders if type(h) is dict and 'optimizer' in h]:
        holders += gc.get_referrers(*attributes)
    kinds = ParamScheduler, LRScheduler, ReduceLROnPlateau
    found = {id(holder): holder for holder in holders if issubclass(type(holder), kinds)}
    holders.clear()  # it may hold this very frame, and that cycle would keep the schedulers alive
    return [s for s in found.values() if getattr(s, 'optimizer', None) in optimizers]
