"""The rule for resuming: the config wins only where the config has changed.

A checkpoint holds each group twice: its values as they were, and as the config then gave them.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..grouping.groups import KERNEL_KEYS, NAME_KEYS

Values = Mapping[str, Any]

#: These always stay as this run has them.
FIXED_KEYS = NAME_KEYS | KERNEL_KEYS
_ABSENT = object()


class SavedGroup(NamedTuple):
    values: Values
    configured: Values


def is_scheduler_key(key: str) -> bool:
    """Do schedulers put this key into groups when they are built?"""
    one_cycle = ('max_lr', 'min_lr', 'max_momentum', 'base_momentum')
    return key.startswith('initial_') or key in (*one_cycle, 'momentum')


def plain(value: Any) -> Any:
    """Return a value in a form that can be compared."""
    value = value.tolist() if isinstance(value, Tensor) else value
    return tuple(value) if isinstance(value, list) else value


def fit(group: dict[str, Any], now: Values, sources: Sequence[SavedGroup]) -> None:
    """Put the progress of `sources[0]` into a group, whose config is `now`.

    >>> group = dict(lr=0.01, eps=1e-6)
    >>> saved = SavedGroup(dict(lr=0.001, eps=1e-8, step=7), dict(lr=0.01, eps=1e-8))
    >>> fit(group, dict(group), [saved])
    >>> group
    {'lr': 0.001, 'eps': 1e-06, 'step': 7}
    """
    values, then = sources[0]
    # A scheduler that was built after training had begun is part of the config all the same.
    then = {key: values[key] for key in now if is_scheduler_key(key) and key in values} | dict(then)
    scheduled = {
        key.removeprefix('initial_') for key in (*then, *now) if key.startswith('initial_')
    }
    moving = scheduled | ({'betas'} if 'momentum' in scheduled else set())
    for key in values.keys() - FIXED_KEYS - moving:
        setting = key if key in then else key.removeprefix('initial_')
        if plain(then.get(setting, _ABSENT)) == plain(now.get(setting, _ABSENT)):
            group[key] = copy.deepcopy(values[key])
    for key in scheduled:
        if f'initial_{key}' in now:
            _keep_place(group, key, now[f'initial_{key}'], sources)


def _keep_place(group: dict[str, Any], key: str, start: Any, sources: Sequence[SavedGroup]) -> None:
    """Put a scheduled value as far from its start as it was.

    Stock schedulers compute the next value from the present one, so this is their progress. A
    group that started at 0 cannot tell how far that is, so the next one is asked.
    """
    for values, then in sources:
        before = then.get(f'initial_{key}', values.get(f'initial_{key}'))
        if before is not None and key in values and (before or not start):
            kept = copy.deepcopy(values[key])
            group[key] = kept if before == start else start and start * kept / before
            if key == 'momentum' and 'betas' in group:
                group['betas'] = (group[key], group['betas'][1])
            return
