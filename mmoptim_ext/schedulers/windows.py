"""Decides which schedule sets which group at which step, and refuses two that overlap."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ..compat.schedulers import ParamScheduler
from ..update.clock import Clock


def is_ours(scheduler: ParamScheduler) -> bool:
    return hasattr(scheduler, 'excluded_groups')


def window(scheduler: ParamScheduler, clock: Clock) -> tuple[int, int]:
    """Return the first iteration that a scheduler sets, and the one after its last."""
    if is_ours(scheduler):
        return scheduler.window()
    scale = (clock.epoch_length or 1) if scheduler.by_epoch else 1
    return scheduler.begin * scale, scheduler.end * scale


def _describe(scheduler: ParamScheduler) -> str:
    unit = 'epochs' if scheduler.by_epoch else 'steps'
    return f'{type(scheduler).__name__} ({unit} {scheduler.begin} to {scheduler.end})'


def _named_groups(scheduler: ParamScheduler) -> set[str]:
    return set(scheduler.groups) if is_ours(scheduler) else set()


def _takes_over(later: ParamScheduler, earlier: ParamScheduler, clock: Clock) -> bool:
    """A schedule with `from_present` ends the others of the same groups when it begins."""
    if not (is_ours(later) and later.from_present):
        return False
    if _named_groups(later) != _named_groups(earlier):
        return False
    (begin, end), (earlier_begin, _) = window(later, clock), window(earlier, clock)
    if is_ours(earlier) and earlier.from_present:
        return earlier_begin < begin
    # At step 0 of a new run, the earlier schedule would never act. That is a mistake.
    leaves_room = begin > 0 or clock.iteration > 0 or clock.update > 0
    return leaves_room and earlier_begin < end


def stop(scheduler: ParamScheduler) -> None:
    """Keep a scheduler from setting any more values."""
    if is_ours(scheduler):
        scheduler.is_taken_over = True
    else:
        scheduler.end = scheduler.begin


def _resolve_pair(ours: ParamScheduler, other: ParamScheduler, clock: Clock) -> Iterator[str]:
    """Record in `ours` whether `other` precedes it or takes groups from it.

    Yield a message if the two conflict.
    """
    if _takes_over(ours, other, clock):
        ours.predecessors.append(other)
        return
    if _takes_over(other, ours, clock):
        return
    theirs = _named_groups(other)
    if ours.groups and theirs and theirs.isdisjoint(ours.groups):
        return
    is_comparable = ours.by_epoch == other.by_epoch or clock.epoch_length
    if not is_comparable and (ours.begin or other.begin):
        # Epochs and iterations cannot be compared yet. This is checked again as the run starts.
        return
    (begin, end), (other_begin, other_end) = window(ours, clock), window(other, clock)
    if other_begin >= end or begin >= other_end:
        return
    if is_ours(other) and bool(ours.groups) != bool(theirs):
        # One schedule is general and one is for named groups. The general one leaves those out.
        if ours.groups:
            return  # the pair is visited again the other way round
        covers_end = min(end, clock.max_iters or math.inf) <= other_end
        same_end = (other.end, other.by_epoch) == (ours.end, ours.by_epoch)
        if other_begin <= begin and (covers_end or same_end or not is_comparable):
            ours.excluded_groups.update(theirs)
            return
    yield (
        f'{_describe(ours)} and {_describe(other)} would both set the {ours.param_name} of one '
        'group at one time. Drop one, or give them windows (begin, end) that do not overlap. A '
        'schedule for named groups replaces a general one only if it covers all of its window. '
        'In a plain loop, keep no reference to a scheduler that you have replaced.'
    )


def resolve_overlaps(schedulers: Sequence[ParamScheduler], clock: Clock) -> list[str]:
    """Tell our schedulers which groups to leave alone, and return a message for each conflict.

    Stock schedulers may overlap each other: they compound.
    """
    for ours in filter(is_ours, schedulers):
        ours.excluded_groups, ours.predecessors = set(), []
    return [
        message
        for ours, other in itertools.permutations(schedulers, 2)
        if is_ours(ours) and ours.param_name == getattr(other, 'param_name', None)
        for message in _resolve_pair(ours, other, clock)
    ]
