"""Decides which schedule sets which group at which step, and refuses two that overlap."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ..checks import ConfigError
from ..compat.schedulers import ParamScheduler
from ..update.clock import Clock
from ..update.part import Part


class Overlaps(Part):
    """Checks the schedulers of one optimizer once all are built, and applies ours."""

    name = 'overlaps'

    def on_start(self) -> None:
        if not any(map(_is_ours, self.controller.schedulers())):
            return
        schedulers = self.controller.schedulers(search=True)
        conflicts = resolve_overlaps(schedulers, self.controller.clock)
        if conflicts:
            raise ConfigError(conflicts[0])
        for scheduler in sorted(filter(_is_ours, schedulers), key=lambda s: s.window()):
            scheduler.start()


def _is_ours(scheduler: ParamScheduler) -> bool:
    return hasattr(scheduler, 'excluded_groups')


def _window(scheduler: ParamScheduler, clock: Clock) -> tuple[int, int]:
    if _is_ours(scheduler):
        return scheduler.window()
    scale = (clock.epoch_length or 1) if scheduler.by_epoch else 1
    return scheduler.begin * scale, scheduler.end * scale


def _describe(scheduler: ParamScheduler) -> str:
    unit = 'epochs' if scheduler.by_epoch else 'steps'
    return f'{type(scheduler).__name__} ({unit} {scheduler.begin} to {scheduler.end})'


def _named_groups(scheduler: ParamScheduler) -> set[str]:
    return set(scheduler.groups) if _is_ours(scheduler) else set()


def _takes_over(later: ParamScheduler, earlier: ParamScheduler, clock: Clock) -> bool:
    """A schedule with `from_present` ends the others of the same groups when it begins."""
    if not (_is_ours(later) and later.from_present):
        return False
    if _named_groups(later) != _named_groups(earlier):
        return False
    (begin, end), (earlier_begin, _) = _window(later, clock), _window(earlier, clock)
    if _is_ours(earlier) and earlier.from_present:
        return earlier_begin < begin
    # At step 0 of a new run, the earlier schedule would never act. That is a mistake.
    leaves_room = begin > 0 or clock.iteration > 0 or clock.update > 0
    return leaves_room and earlier_begin < end


def stop(scheduler: ParamScheduler) -> None:
    """Keep a scheduler from setting any more values."""
    if _is_ours(scheduler):
        scheduler.is_taken_over = True
    else:
        scheduler.end = scheduler.begin


def _resolve_pair(ours: ParamScheduler, other: ParamScheduler, clock: Clock) -> Iterator[str]:
    """Record in `ours` whether `other` precedes it, follows it or takes groups from it.

    Yield a message if the two conflict.
    """
    if _takes_over(ours, other, clock):
        ours.predecessors.append(other)
        return
    if _takes_over(other, ours, clock):
        ours.has_successor = True
        return
    theirs = _named_groups(other)
    if ours.groups and theirs and theirs.isdisjoint(ours.groups):
        return
    is_comparable = ours.by_epoch == other.by_epoch or clock.epoch_length
    if not is_comparable and (ours.begin or other.begin):
        # Epochs and iterations cannot be compared yet. This is checked again as the run starts.
        ours.has_successor |= other.begin > 0
        return
    (begin, end), (other_begin, other_end) = _window(ours, clock), _window(other, clock)
    if other_begin >= end or begin >= other_end:
        ours.has_successor |= other_begin >= end
        return
    if _is_ours(other) and bool(ours.groups) != bool(theirs):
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
    for ours in filter(_is_ours, schedulers):
        ours.excluded_groups, ours.predecessors = set(), []
        ours.has_successor = False
    return [
        message
        for ours, other in itertools.permutations(schedulers, 2)
        if _is_ours(ours) and ours.param_name == getattr(other, 'param_name', None)
        for message in _resolve_pair(ours, other, clock)
    ]


def ends_after_one_epoch(name: str) -> str:
    return (
        f'{name} ends after one pass over the data: with convert_to_iter_based, the iteration loop '
        'fills in end=1. Give it an end in epochs, or count iterations with by_epoch=False.'
    )
