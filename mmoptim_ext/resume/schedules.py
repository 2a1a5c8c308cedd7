"""Lets the config's schedulers win over their saved settings.

A stock scheduler loads its settings along with its progress, and computes each value from the one
before. So where the settings have changed, it is started afresh and replayed up to the present.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ..checks import ConfigError
from ..logs import log, warn
from ..schedulers.base import ClosedFormScheduler
from ..schedulers.kinds import kind_of_state, mismatch
from ..schedulers.replay import iterate, waits_for_validation
from ..wrappers import fire_first_use, real_groups

_PROGRESS = {'last_step', '_global_step', '_last_value', 'verbose', 'base_values', 'min_values'}
_PROGRESS |= {'best', 'num_bad_epochs', 'cooldown_counter', 'rule_worse'}  # ReduceOnPlateau's
_PROGRESS |= {'step', 'settings', 'version'}  # ours


def _changes(saved: Mapping[str, Any], fresh: Mapping[str, Any]) -> list[str]:
    before, now = ({**state, **state.get('settings', {})} for state in (saved, fresh))
    return [
        f'{kind_of_state(fresh)} {key} {before[key]} -> {value}'
        for key, value in now.items()
        if key in before and key not in _PROGRESS and not callable(value) and before[key] != value
    ]


def _starts(groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key.startswith(('initial_', 'param_names'))}
        for group in groups
    ]


class ScheduleResumption:
    """Made before one wrapper's state is loaded, and finished once the run is known to resume.

    `changes` are the differences from the saved run that the caller already knows of.
    """

    def __init__(
        self,
        wrapper: Any,
        schedulers: Sequence[Any],
        saved: Sequence[Mapping],
        saved_groups: Sequence[Mapping],
        changes: Sequence[str],
        new_schedule: bool,
    ) -> None:
        self.wrapper, self.schedulers = wrapper, schedulers
        fresh = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        pairs = list(zip(saved, fresh))
        kinds = [(kind_of_state(before), kind_of_state(now)) for before, now in pairs]
        self.foreign = None if new_schedule else next((k for k in kinds if k[0] != k[1]), None)
        self.changes = [*changes, *(change for pair in pairs for change in _changes(*pair))]
        if len(saved) != len(fresh):
            self.changes.append(f'{len(saved)} -> {len(fresh)} schedulers')
        if _starts(saved_groups) != _starts(real_groups(wrapper)):
            self.changes.append('the groups or their start values')
        if new_schedule:
            self.changes = ['a new schedule was asked for']
        self.replays = bool(self.changes or self.foreign)
        self.depends_on_metrics = any(map(waits_for_validation, schedulers))
        if self.depends_on_metrics and not (new_schedule or self.foreign):
            self.replays = False
        #: What the Runner should load in place of `saved`.
        self.states = fresh if self.replays else list(saved)
        self.start_values = [
            {key: value for key, value in group.items() if self._is_scheduled(key, group)}
            for group in wrapper.param_groups
        ]

    @staticmethod
    def _is_scheduled(key: str, group: Mapping[str, Any]) -> bool:
        return key.startswith('initial_') or key == 'betas' or f'initial_{key}' in group

    def finish(self, iteration: int, epoch_length: int | None) -> None:
        if self.foreign:
            raise ConfigError(mismatch(*self.foreign))
        if self.changes and not self.replays:
            warn(
                'ReduceOnPlateau cannot be replayed, so the schedulers keep their saved settings, '
                f"not the config's: {'; '.join(self.changes)}. --new-schedule starts them afresh."
            )
        if not self.replays:
            return
        log(f"Resuming on the config's schedule, which differs: {'; '.join(self.changes)}.")
        fire_first_use(self.wrapper)
        for group, values in zip(self.wrapper.param_groups, self.start_values):
            group.update(values)
        if all(isinstance(s, ClosedFormScheduler) and not s.has_successor for s in self.schedulers):
            epochs = iteration // epoch_length if epoch_length else 0
            for scheduler in self.schedulers:  # no value depends on the one before
                scheduler.seek(epochs if scheduler.by_epoch else iteration)
        else:
            for _ in iterate(self.schedulers, iteration, epoch_length):
                pass
