"""Applies the rule for resuming to a Runner's schedulers.

A stock scheduler loads its settings along with its progress, and computes each value from the one
before. So where the config has changed, it is started afresh and replayed up to the present.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.optim import BaseOptimWrapper

from ..checks import ConfigError
from ..compat.schedulers import PROGRESS_KEYS, ParamScheduler
from ..logs import log, warn
from ..runtime.part import Part
from ..runtime.wrappers import real_groups
from ..schedulers.base import ClosedFormScheduler
from ..schedulers.kinds import kind_of_state, mismatch
from ..schedulers.replay import iterate, waits_for_validation

_NOT_SETTINGS = PROGRESS_KEYS | {'verbose', 'step', 'in_charge', 'settings', 'version'}


def describe(states: Sequence[Mapping], groups: Sequence[Mapping]) -> dict[str, list]:
    """Return the config of a schedule, from its schedulers' states and the groups.

    That is exact before the first step. Format 1 has only later states to go by.
    """
    starts = [{k: v for k, v in g.items() if k.startswith(('initial_', 'param_n'))} for g in groups]
    settings = [
        {k: v for k, v in (s | s.get('settings', {})).items() if k not in _NOT_SETTINGS}
        | {'kind': kind_of_state(s)}
        for s in map(dict, states)
    ]
    return copy.deepcopy(dict(schedulers=settings, groups=starts))


def _changes(then: Sequence[Mapping], now: Sequence[Mapping]) -> list[str]:
    counts = [f'{len(then)} -> {len(now)} schedulers'] * (len(then) != len(now))
    return counts + [
        f'{after["kind"]} {key} {before[key]} -> {value}'
        for before, after in zip(then, now)
        for key, value in after.items()
        if not callable(value) and repr(before.get(key, value)) != repr(value)
    ]


class Replay(Part):
    """Made before a wrapper's state is loaded, and added once the run is known to resume.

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
        kinds = zip(*([s['kind'] for s in side['schedulers']] for side in (then, now)))
        self.other_kind = None if new_schedule else next((k for k in kinds if k[0] != k[1]), None)
        self.changes = [*changes, *_changes(then['schedulers'], now['schedulers'])]
        if new_schedule:
            self.changes = ['a new schedule was asked for']
        # Under unchanged schedulers, a group that is as it was keeps its values.
        self.kept = [not self.changes and group in then['groups'] for group in now['groups']]
        if not new_schedule and then['groups'] != now['groups']:
            self.changes.append('the groups or their start values')
        is_stuck = any(map(waits_for_validation, schedulers)) and not new_schedule
        self.replays = bool(self.other_kind or (self.changes and not is_stuck))
        self.start_values = list(map(_scheduled_values, wrapper.param_groups))

    def on_start(self) -> None:
        self.controller.remove(self)
        changes = '; '.join(self.changes)
        if self.other_kind:
            raise ConfigError(mismatch(*self.other_kind))
        if self.replays:
            log(f"Resuming on the config's schedule, which differs: {changes}.")
            self._replay()
        elif changes:
            warn(
                'ReduceOnPlateau cannot be replayed, so the schedulers keep their saved settings, '
                f"not the config's: {changes}. --new-schedule starts them afresh."
            )

    def _replay(self) -> None:
        clock, groups = self.controller.clock, self.schedulers[0].optimizer.param_groups
        by_name = 'names' in self.controller.parts  # or the saved groups came in by position
        kept = [(g, _scheduled_values(g)) for g, keep in zip(groups, self.kept) if keep and by_name]
        for group, values in zip(groups, self.start_values):
            group.update(values)
        if all(isinstance(scheduler, ClosedFormScheduler) for scheduler in self.schedulers):
            epochs = clock.iteration // (clock.epoch_length or 1)
            for scheduler in sorted(self.schedulers, key=lambda s: s.window()):
                scheduler.seek(epochs if scheduler.by_epoch else clock.iteration)
        else:
            for _ in iterate(self.schedulers, clock.iteration, clock.epoch_length):
                pass
        for group, values in kept:
            group.update(values)


def _scheduled_values(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in group.items()
        if key.startswith('initial_') or key == 'betas' or f'initial_{key}' in group
    }
