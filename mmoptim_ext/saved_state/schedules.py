"""Resumes schedulers so that they follow the config if it was edited.

A stock scheduler loads its settings along with its progress, and computes each value from the one
before. So where the config has changed, it is started afresh and replayed up to the present.
"""

import copy
import inspect
import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from mmengine.optim import BaseOptimWrapper

from ..checks import ConfigError
from ..compat.schedulers import PROGRESS_KEYS, ParamScheduler, stepped
from ..logs import log_resume
from ..schedulers.base import ClosedFormScheduler
from ..schedulers.stock import iterate, kind_of_state, mismatch, waits_for_validation
from ..update.controller import Controller
from ..update.wrappers import real_groups
from .by_name import saved_names
from .group_values import start_values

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


def _edited_settings(scheduler: ParamScheduler, then: Mapping, now: Mapping) -> dict[str, Any]:
    keys = then.keys() & now.keys()
    if then.get('has_stepped'):
        keys &= _arguments(scheduler) | {'kind'}
    settings = {key: value for key, value in now.items() if key in keys and not callable(value)}
    return {key: value for key, value in settings.items() if repr(then[key]) != repr(value)}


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


class Replay:
    """Compares the saved schedule with the config's. A call replays the config's if they differ.

    Make it before the wrapper's state is loaded.

    Args:
        wrapper: The wrapper, as the config has built it.
        schedulers: Its schedulers, likewise.
        saved: The checkpoint's states of the schedulers.
        then: What `describe` said of the saved run.
        change: A difference from the saved run that the caller already knows of.
        new_schedule: Follow the config whatever was saved.

    Attributes:
        states: What the Runner must load in place of `saved`.
    """

    def __init__(
        self,
        wrapper: BaseOptimWrapper,
        schedulers: Sequence[ParamScheduler],
        saved: Sequence[Mapping],
        then: Mapping[str, list],
        change: str | None,
        new_schedule: bool,
    ) -> None:
        self.controller, self.schedulers = Controller.of(wrapper), schedulers
        fresh = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        now = describe(fresh, real_groups(wrapper))
        self.has_cool_down = any(getattr(s, 'from_present', False) for s in schedulers)
        self.has_saved_lr = bool(then['groups'])
        self.changes, self.refusal = [change] if change else [], None
        pairs = list(zip(schedulers, then['schedulers'], now['schedulers']))
        edits = [_edited_settings(*pair) for pair in pairs]
        if has_other_count := len(then['schedulers']) != len(schedulers):
            self.changes.append(f'{len(then["schedulers"])} -> {len(schedulers)} schedulers')
        for (_, before, after), edit in zip(pairs, edits):
            self.changes += [f'{after["kind"]} {k} {before[k]} -> {after[k]}' for k in edit]
        other_kinds = [(a['kind'], b['kind']) for _, a, b in pairs if a['kind'] != b['kind']]
        # If only some groups were edited, the others keep their saved values through the replay.
        may_keep = not self.changes and not new_schedule
        self.is_unchanged = [may_keep and group in then['groups'] for group in now['groups']]
        if new_schedule:
            self.changes = ['a new schedule was asked for']
        elif not _same_starts(then['groups'], now['groups']):
            self.changes.append('the groups or their start values')
        # ReduceOnPlateau depends on past validations, so it takes its edits without a replay.
        has_plateau = any(map(waits_for_validation, schedulers)) and bool(saved)
        self.replays = bool(new_schedule or other_kinds or (self.changes and not has_plateau))
        self.states = fresh if self.replays else [{**s, **edit} for s, edit in zip(saved, edits)]
        self.fresh_values = list(map(_scheduled_values, wrapper.param_groups))
        if new_schedule or self.has_cool_down:  # a cool-down is meant to replace other schedulers
            return
        stepwise = (
            s for s in compress(schedulers, edits) if not isinstance(s, ClosedFormScheduler)
        )
        if other_kinds:
            self.refusal = mismatch(*other_kinds[0])
        elif has_plateau and (has_other_count or not all(map(waits_for_validation, stepwise))):
            self.refusal = (
                f'The schedule has changed ({"; ".join(self.changes)}), and cannot be replayed '
                'beside ReduceOnPlateau. Undo that, or pass --new-schedule to forget its cuts.'
            )

    def __call__(self) -> None:
        if self.refusal:
            raise ConfigError(self.refusal)
        if self.changes:
            log_resume(
                f"Resuming on the config's schedule, which differs: {'; '.join(self.changes)}."
            )
        if self.replays:
            self._replay()

    def _replay(self) -> None:
        clock, groups = self.controller.clock, self.schedulers[0].optimizer.param_groups
        kept = []
        if 'names' in self.controller.parts:  # else a group may hold another one's saved values
            kept = [(g, _scheduled_values(g)) for g in compress(groups, self.is_unchanged)]
        for group, values in zip(groups, self.fresh_values):
            group.update(values)
        is_closed_form = all(isinstance(s, ClosedFormScheduler) for s in self.schedulers)
        # Without a saved lr, a cool-down must pass through `begin` to learn where it started.
        if is_closed_form and (self.has_saved_lr or not self.has_cool_down):
            for scheduler in sorted(self.schedulers, key=lambda s: s.window()):
                scheduler.catch_up()
        else:
            with warnings.catch_warnings():  # MMEngine warns of a step before the first update
                warnings.simplefilter('ignore', UserWarning)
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
