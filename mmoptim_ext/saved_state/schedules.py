"""Resumes schedulers so that they follow the config if it was edited.

A stock scheduler loads its settings along with its progress, and computes each value from the one
before. So where the config has changed, it is started afresh and replayed up to the present.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

from mmengine.optim import BaseOptimWrapper

from ..checks import ConfigError
from ..compat.schedulers import PROGRESS_KEYS, ParamScheduler, stepped
from ..logs import log_resume, warn
from ..schedulers.base import ClosedFormScheduler
from ..schedulers.kinds import kind_of_state, mismatch
from ..schedulers.replay import iterate, waits_for_validation
from ..update.part import Part
from ..update.wrappers import real_groups
from .by_name import saved_names
from .rule import start_values

_NOT_SETTINGS = PROGRESS_KEYS | {'verbose', 'step', 'in_charge', 'settings', 'version'}


def describe(states: Sequence[Mapping], groups: Sequence[Mapping]) -> dict[str, list]:
    """Return the config of a schedule, from its schedulers' states and the groups.

    Before the first step, a state holds only settings. A stock checkpoint has only a later state,
    which mixes settings and progress, and is marked `has_stepped`.
    """
    names = [{key: g[key] for key in ('param_name', 'param_names') if key in g} for g in groups]
    starts = [start_values(group) | name for group, name in zip(groups, names)]
    schedulers = []
    for state in states:
        values = {**state, **state.get('settings', {}), 'kind': kind_of_state(state)}
        settings = {key: value for key, value in values.items() if key not in _NOT_SETTINGS}
        if stepped(state):
            settings['has_stepped'] = True
        schedulers.append(settings)
    return copy.deepcopy(dict(schedulers=schedulers, groups=starts))


def _arguments(scheduler: ParamScheduler) -> set[str]:
    """Return the names of the arguments that a scheduler's class and its bases declare."""
    constructors = [
        vars(cls)['__init__'] for cls in type(scheduler).mro() if '__init__' in vars(cls)
    ]
    return {name for init in constructors for name in inspect.signature(init).parameters}


def _changed_settings(scheduler: ParamScheduler, then: Mapping, now: Mapping) -> Iterator[str]:
    keys = then.keys() & now.keys()
    if then.get('has_stepped'):
        keys &= _arguments(scheduler) | {'kind'}
    for key, value in now.items():
        if key in keys and not callable(value) and repr(then[key]) != repr(value):
            yield f'{now["kind"]} {key} {then[key]} -> {value}'


def _same_starts(then: Sequence[Mapping], now: Sequence[Mapping]) -> bool:
    """Do the tensors have the same start values, however they are grouped?"""
    before, after = list(map(start_values, then)), list(map(start_values, now))
    if not all('param_names' in group for group in now):  # groups are then matched by position
        return before == after
    saved = {name: start_values(group) for group in then for name in saved_names(group)}
    for group, starts in zip(now, after):
        if any(saved.get(name, starts) != starts for name in group['param_names']):
            return False
    # Stock groups have no names, so all that can be compared is which values occur.
    return all(starts in before for starts in after) and all(starts in after for starts in before)


class Replay(Part):
    """Compares the saved schedule with the config's, and replays the config's if they differ.

    Make it before the wrapper's state is loaded. Add it to the controller if the run resumes.

    Args:
        wrapper: The wrapper, as the config has built it.
        schedulers: Its schedulers, likewise.
        then: What `describe` said of the saved run.
        changes: Differences from the saved run that the caller already knows of.
        new_schedule: Follow the config whatever was saved.

    Attributes:
        replays: If true, the Runner must load `fresh_states` in place of the saved ones.
    """

    name = 'replay'

    def __init__(
        self,
        wrapper: BaseOptimWrapper,
        schedulers: Sequence[ParamScheduler],
        then: Mapping[str, list],
        changes: Sequence[str],
        new_schedule: bool,
    ) -> None:
        self.schedulers = schedulers
        self.fresh_states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        now = describe(self.fresh_states, real_groups(wrapper))
        self.cool_downs = [s for s in schedulers if getattr(s, 'from_present', False)]
        self.has_saved_lr = bool(then['groups'])
        self.changes = list(changes)
        if len(then['schedulers']) != len(schedulers):
            self.changes.append(f'{len(then["schedulers"])} -> {len(schedulers)} schedulers')
        other_kinds = []
        for scheduler, before, after in zip(schedulers, then['schedulers'], now['schedulers']):
            self.changes += _changed_settings(scheduler, before, after)
            if before['kind'] != after['kind']:
                other_kinds.append((before['kind'], after['kind']))
        # A cool-down is meant to replace other schedulers, so it needs no --new-schedule.
        is_refused = other_kinds and not new_schedule and not self.cool_downs
        self.other_kind = other_kinds[0] if is_refused else None
        if new_schedule:
            self.changes = ['a new schedule was asked for']
        # If only some groups were edited, the others keep their saved values through the replay.
        self.is_unchanged = [not self.changes and g in then['groups'] for g in now['groups']]
        if not new_schedule and not _same_starts(then['groups'], now['groups']):
            self.changes.append('the groups or their start values')
        # ReduceOnPlateau depends on past validation results, which a replay does not have.
        can_replay = new_schedule or not any(map(waits_for_validation, schedulers))
        self.replays = bool(other_kinds or (self.changes and can_replay))
        self.fresh_values = list(map(_scheduled_values, wrapper.param_groups))

    def on_start(self) -> None:
        self.controller.remove(self)
        changes = '; '.join(self.changes)
        if self.other_kind:
            raise ConfigError(mismatch(*self.other_kind))
        if self.replays:
            log_resume(f"Resuming on the config's schedule, which differs: {changes}.")
            self._replay()
        elif changes and not self._is_cooling_down():
            warn(
                'ReduceOnPlateau cannot be replayed, so the schedulers keep their saved settings, '
                f"not the config's: {changes}. --new-schedule starts them afresh."
            )

    def _is_cooling_down(self) -> bool:
        return any(s.window()[0] <= self.controller.clock.iteration for s in self.cool_downs)

    def _replay(self) -> None:
        clock, groups = self.controller.clock, self.schedulers[0].optimizer.param_groups
        kept = []
        if 'names' in self.controller.parts:  # else a group may hold another one's saved values
            kept = [(g, _scheduled_values(g)) for g in compress(groups, self.is_unchanged)]
        for group, values in zip(groups, self.fresh_values):
            group.update(values)
        is_closed_form = all(isinstance(s, ClosedFormScheduler) for s in self.schedulers)
        # Without a saved lr, a cool-down must pass through `begin` to learn where it started.
        if is_closed_form and (self.has_saved_lr or not self.cool_downs):
            for scheduler in sorted(self.schedulers, key=lambda s: s.window()):
                scheduler.catch_up()
        else:
            for _ in iterate(self.schedulers, clock.iteration, clock.epoch_length):
                pass
        for group, values in kept:
            group.update(values)


def _scheduled_values(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that schedulers may have set in a group."""
    return {
        key: value
        for key, value in group.items()
        if key.startswith('initial_') or key == 'betas' or f'initial_{key}' in group
    }
