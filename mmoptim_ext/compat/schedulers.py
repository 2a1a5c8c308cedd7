"""The base class of MMEngine's schedulers, and their private state. Read in 0.10.6 to 0.11."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from mmengine.optim import _ParamScheduler as ParamScheduler

__all__ = ['PROGRESS_KEYS', 'ParamScheduler', 'after_construction', 'show_progress', 'stepped']

#: The keys in the state of MMEngine's own schedulers that are not arguments.
PROGRESS_KEYS = frozenset(
    {'last_step', '_global_step', '_last_value', 'base_values'}
    | {'best', 'num_bad_epochs', 'cooldown_counter', 'rule_worse'}
)


def stepped(state: Mapping[str, Any]) -> bool:
    """Was this state of a stock scheduler saved after its first step?"""
    return state.get('_global_step', 0) > 0


def show_progress(scheduler: ParamScheduler, step: int, values: list[float]) -> None:
    """Keep up what `get_last_value` and other people's hooks read."""
    scheduler._global_step, scheduler._last_value = step, values


@functools.cache  # so that no class is wrapped twice
def after_construction(cls: Any, callback: Callable[[Any], None]) -> None:
    """From now on, pass each new instance of a scheduler class to `callback`.

    A scheduler knows its optimizer but not the reverse, and neither library has a hook for this.
    """
    stock = cls.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        callback(self)

    cls.__init__ = init
