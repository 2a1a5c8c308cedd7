"""Lets the config's stock schedulers win over their saved settings.

A stock scheduler loads its settings along with its progress, and computes each value from the one
before. So where the settings have changed, it is started afresh and replayed up to the present.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ..checks import ConfigError
from ..wrappers import fire_first_use, log, warn
from .kinds import kind_of_state, mismatch
from .replay import iterate

_PROGRESS = {'last_step', '_global_step', '_last_value', 'verbose', 'base_values', 'min_values'}
_PROGRESS |= {'best', 'num_bad_epochs', 'cooldown_counter', 'rule_worse'}


def _changes(saved: Mapping[str, Any], fresh: Mapping[str, Any]) -> list[str]:
    if 'kind' in fresh:  # ours follow the config by themselves
        return []
    changes = [
        f'{key} {saved[key]} -> {value}'
        for key, value in fresh.items()
        if key in saved and key not in _PROGRESS and not callable(value) and saved[key] != value
    ]
    if set(saved.get('base_values', ())) != set(fresh.get('base_values', ())):
        changes.append('start values')
    return [f'{kind_of_state(fresh)} {change}' for change in changes]


class ScheduleResumption:
    """Made before one wrapper's state is loaded, and finished once the run is known to resume."""

    def __init__(
        self, wrapper: Any, schedulers: Sequence[Any], saved: Sequence[Mapping], new_schedule: bool
    ) -> None:
        self.wrapper, self.schedulers = wrapper, schedulers
        fresh = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        pairs = list(zip(saved, fresh))
        kinds = [(kind_of_state(before), kind_of_state(now)) for before, now in pairs]
        self.foreign = None if new_schedule else next((k for k in kinds if k[0] != k[1]), None)
        self.changes = [change for pair in pairs for change in _changes(*pair)]
        if len(saved) != len(fresh):
            self.changes.append(f'{len(saved)} -> {len(fresh)} schedulers')
        if new_schedule:
            self.changes = ['a new schedule was asked for']
        self.replays = bool(self.changes or self.foreign)
        self.depends_on_metrics = any(getattr(s, 'need_val_args', False) for s in schedulers)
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
        for _ in iterate(self.schedulers, iteration, epoch_length):
            pass
