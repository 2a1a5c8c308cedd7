"""The base class of MMEngine's schedulers, and their private state. Read in 0.10.6 to 0.11."""

from collections.abc import Mapping
from typing import Any

from mmengine.optim import _ParamScheduler as ParamScheduler

__all__ = ['PROGRESS_KEYS', 'ParamScheduler', 'has_stock_scheduler', 'show_progress', 'stepped']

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


def has_stock_scheduler(optimizer: object) -> bool:
    """Was one of MMEngine's schedulers built on this optimizer or wrapper? Each leaves a count."""
    return hasattr(optimizer, '_global_step')
