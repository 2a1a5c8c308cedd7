"""The rule for resuming: an edited value comes from the config, all else from the checkpoint.

To tell what was edited, a checkpoint holds each group twice: its values at the time of the save,
and its values as the config gave them.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..grouping.groups import KERNEL_KEYS, NAME_KEYS

Values = Mapping[str, Any]

#: A checkpoint never overwrites these keys of a group.
FIXED_KEYS = NAME_KEYS | KERNEL_KEYS
_ABSENT = object()


class SavedGroup(NamedTuple):
    """A group at the time of the save, and as the saved run's config had built it."""

    values: Values
    configured: Values


def is_scheduler_key(key: str) -> bool:
    """Do schedulers put this key into groups when they are built?"""
    one_cycle = ('max_lr', 'min_lr', 'max_momentum', 'base_momentum')
    return key.startswith('initial_') or key in (*one_cycle, 'momentum')


def start_values(group: Values) -> dict[str, Any]:
    """Return `initial_lr` and the like, which schedulers record when they are built."""
    return {key: value for key, value in group.items() if key.startswith('initial_')}


def comparable(value: Any) -> Any:
    """Return a value in a form in which a tensor equals a number, and a list a tuple."""
    value = value.tolist() if isinstance(value, Tensor) else value
    return tuple(value) if isinstance(value, list) else value


def fit(
    group: dict[str, Any],
    now: Values,
    sources: Sequence[SavedGroup],
    momentum_is_beta: bool = False,
) -> None:
    """Copy the saved values of `sources[0]` into `group`, except those edited in the config.

    `now` is the group as the present config builds it, and `then` as the saved run's config did.
    `momentum_is_beta` says that a momentum scheduler would set `betas[0]`, as it does for Adam.

    >>> group = dict(lr=0.01, eps=1e-6)
    >>> saved = SavedGroup(dict(lr=0.001, eps=1e-8, step=7), dict(lr=0.01, eps=1e-8))
    >>> fit(group, dict(group), [saved])
    >>> group
    {'lr': 0.001, 'eps': 1e-06, 'step': 7}
    """
    values, then = sources[0]
    # A scheduler that was built in mid-run added its keys late. They count as config too.
    added = {key: values[key] for key in now if is_scheduler_key(key) and key in values}
    then = added | dict(then)
    scheduled = {key.removeprefix('initial_') for key in start_values({**then, **now})}
    sets_beta = momentum_is_beta and 'momentum' in scheduled
    moving = scheduled | {'betas'} if sets_beta else scheduled
    for key in values.keys() - FIXED_KEYS - moving:
        setting = key if key in then else key.removeprefix('initial_')
        if comparable(then.get(setting, _ABSENT)) == comparable(now.get(setting, _ABSENT)):
            group[key] = copy.deepcopy(values[key])
    if 'lr_scale' in then and 'lr_scale' not in values:  # timm's scheduler would apply it again
        group.pop('lr_scale', None)
    for key in scheduled:
        if f'initial_{key}' in now:
            _keep_share(group, key, now, sources)
    if sets_beta and 'initial_momentum' in now:
        group['betas'] = (group['momentum'], group['betas'][1])


def _keep_share(
    group: dict[str, Any], key: str, now: Values, sources: Sequence[SavedGroup]
) -> None:
    """Keep a scheduled value at the same share of its start value.

    An lr that had fallen from 0.1 to 0.05 becomes 0.1 if the config now starts it at 0.2. Stock
    schedulers compute the next value from the present one, so this share is their progress.
    """
    start = now[f'initial_{key}']
    for values, then in sources:
        # A run that had no scheduler has no `initial_lr`, and started from the config's lr.
        old_start = then.get(f'initial_{key}', values.get(f'initial_{key}', then.get(key)))
        if old_start is None or key not in values:
            continue
        # OneCycleLR puts in a start value of its own, so dropping it is no edit of the config's.
        drops_one_cycle = key == 'lr' and 'max_lr' in values and 'max_lr' not in now
        if old_start == start or drops_one_cycle:
            group[key] = copy.deepcopy(values[key])
        elif old_start:
            group[key] = start * values[key] / old_start
        else:
            continue  # a start value of 0 gives no share, so try the next saved group
        return
