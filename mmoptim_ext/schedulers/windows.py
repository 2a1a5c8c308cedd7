"""Decides which schedule sets which group when, and refuses two that would fight."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from mmengine.logging import MessageHub

from ..checks import ConfigError
from ..wrappers import run_length


def _is_ours(scheduler: Any) -> bool:
    return hasattr(scheduler, 'ceded')


def _window(scheduler: Any, epoch_length: float) -> tuple[float, float]:
    """Return the first iteration that a scheduler sets, and the one after its last."""
    scale = epoch_length if scheduler.by_epoch else getattr(scheduler, 'calls_per_step', 1)
    span = scheduler.span if _is_ours(scheduler) else scheduler.end - scheduler.begin
    return scheduler.begin * scale, (scheduler.begin + span) * scale


def _epoch_length(wrapper: Any) -> float | None:
    hub = MessageHub.get_current_instance()
    iterations, epochs = hub.get_info('max_iters'), hub.get_info('max_epochs')
    started = hub.get_info('loop_stage') == 'train' and run_length(wrapper) in (iterations, None)
    return iterations / epochs if started and iterations and epochs else None


def _describe(scheduler: Any) -> str:
    unit = 'epochs' if scheduler.by_epoch else 'steps'
    return f'{type(scheduler).__name__} ({unit} {scheduler.begin} to {scheduler.end})'


def _settle_pair(ours: Any, other: Any) -> None:
    theirs = getattr(other, 'groups', ()) if _is_ours(other) else ()
    if ours.groups and theirs and not {*ours.groups} & {*theirs}:
        return
    epoch_length = _epoch_length(ours.optimizer) if ours.by_epoch != other.by_epoch else 1
    if epoch_length is None and (ours.begin or other.begin):
        # Epochs against iterations, before the run has started. This is asked again then.
        ours.has_successor |= other.begin > 0
        return
    (begin, end), (other_begin, other_end) = (_window(s, epoch_length or 1) for s in (ours, other))
    if other_begin >= end or begin >= other_end:
        ours.has_successor |= other_begin >= end
        return
    if _is_ours(other) and bool(ours.groups) != bool(theirs):
        if ours.groups:
            return  # settled from the other side
        lasts = min(end, run_length(ours.optimizer) or math.inf) <= other_end
        same_end = (other.end, other.by_epoch) == (ours.end, ours.by_epoch)
        if other_begin <= begin and (lasts or same_end or epoch_length is None):
            ours.ceded.update(theirs)
            return
    raise ConfigError(
        f'{_describe(ours)} and {_describe(other)} would both set the {ours.param_name} of one '
        'group at one time. Drop one, or give them windows (begin, end) that do not overlap. A '
        'schedule for named groups replaces a general one only if it covers all of its window. '
        'In a plain loop, `del` an old scheduler before you build the next.'
    )


def settle(schedulers: Sequence[Any]) -> None:
    """Check the schedulers of one optimizer. Stock ones may overlap each other: they compound."""
    for ours in filter(_is_ours, schedulers):
        ours.ceded, ours.has_successor = set(), False
    for ours, other in itertools.permutations(schedulers, 2):
        if _is_ours(ours) and ours.param_name == other.param_name:
            _settle_pair(ours, other)


def ends_early(ours: Any) -> bool:
    """Does the run go on after this schedule, with no other to take over?"""
    epoch_length, iterations = _epoch_length(ours.optimizer), run_length(ours.optimizer)
    if ours.has_successor or iterations is None or epoch_length is None:
        return False
    return _window(ours, epoch_length)[1] < iterations


def is_one_epoch(wrapper: Any) -> bool:
    """The iteration loop counts its whole run as one epoch."""
    return _epoch_length(wrapper) == run_length(wrapper)


def ends_after_one_epoch(name: str) -> str:
    return (
        f'{name} ends after one pass over the data: with convert_to_iter_based, the iteration loop '
        'fills in end=1. Give it an end in epochs, or count iterations with by_epoch=False.'
    )
