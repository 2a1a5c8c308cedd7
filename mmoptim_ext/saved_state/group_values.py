"""Resumes the values in an optimizer's groups: lr, weight decay and all other options.

A value that was edited in the config is used. All others come from the checkpoint.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from ..checks import ConfigError, some
from ..grouping.groups import FACTOR_KEYS, LABEL_KEYS
from ..logs import log
from ..schedulers.mistakes import REGISTER
from ..schedulers.owner import Schedules
from ..update.part import Part
from .by_name import StateByName
from .rule import FIXED_KEYS, SavedGroup, Values, comparable, fit, is_scheduler_key, start_values

# Stock schedulers save lists with a value for each group, and zip them with the present groups.
_START_LISTS = ('base_values', 'base_lrs')
_OTHER_LISTS = ('min_values', 'min_lrs', 'max_lrs', 'base_momentums', 'max_momentums')


def _snapshot(group: Values) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in group.items() if key not in FIXED_KEYS})


def _start_value(group: Values, key: str, momentum_is_beta: bool) -> Any:
    """Return a setting as it was before any scheduler moved it."""
    if key == 'betas' and momentum_is_beta and 'initial_momentum' in group:
        return group['initial_momentum'], group[key][1]
    return group.get(f'initial_{key}', group[key])


class GroupValues(Part):
    """Records what the config gives each group, so that a resume can tell what was edited.

    Args:
        names: The part that finds the saved groups of each group's tensors. Without it, as under
            another constructor, groups are matched by position.
        written: The keys that the user's config spells out.
    """

    name = 'values'

    def __init__(self, names: StateByName | None = None, written: Collection[str] = ()) -> None:
        self.names, self.written = names, {'lr', 'weight_decay', *written}
        self.lr_factor = 1.0
        self._sources: list[list[SavedGroup]] = []  # for each group, from a load until the start
        self._progress_keys: set[str] = set()

    def on_attach(self) -> None:
        self.base_lr_group = getattr(self.controller.wrapper, 'base_param_settings', None)
        self._built: list[dict[str, Any]] = []
        self._record_config()
        Schedules.of(self.controller).refit = self._refit

    def _groups(self, real: list[dict] | None = None) -> list[dict]:
        """Return the base-lr group, then the real ones. So a new group changes no index."""
        return [self.base_lr_group or {}, *(real or self.controller.optimizer.param_groups)]

    def _record_config(self) -> bool:
        """Record new groups, and keys that new schedulers have added. Return True if any has."""
        groups, found = self._groups(), False
        self._built += map(_snapshot, groups[len(self._built) :])
        for built, group in zip(self._built, groups):
            new_keys = group.keys() - built.keys() - self._progress_keys
            for key in filter(is_scheduler_key, new_keys):
                built[key] = copy.deepcopy(group[key])
                found = True
        return found

    def _configured(self) -> list[Values]:
        base, *real = self._built
        if self.lr_factor != 1:
            real = [group | {'lr': group['lr'] * self.lr_factor} for group in real]
        return [base, *real]

    def scale_lr(self, factor: float) -> None:
        """Count the factor of `auto_scale_lr` as a part of the config."""
        has_changed, self.lr_factor = factor != self.lr_factor, factor
        # After `runner.resume()`, the Runner has scaled an lr that was scaled already.
        if has_changed and self._sources:
            for group, now in zip(self._groups()[1:], self._configured()[1:]):
                group['lr'] = now['lr']
            self._fit(self._groups())

    def _momentum_is_beta(self) -> bool:
        """MMEngine schedules `betas[0]` only if the optimizer has no option named momentum."""
        defaults = self.controller.optimizer.defaults
        return 'betas' in defaults and 'momentum' not in defaults

    def _fit(self, groups: list[dict]) -> None:
        for group, now, sources in zip(groups, self._configured(), self._sources):
            if group:
                fit(group, now, sources, self._momentum_is_beta())

    def state_dict(self) -> dict[str, Any]:
        return dict(configured=copy.deepcopy(self._configured()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _match(self, saved: dict[str, Any]) -> tuple[list[dict], list[dict[str, int]] | None]:
        """Return the saved groups, and for each present group the indices of its tensors' ones."""
        if self.names is not None:
            return self.names.saved_groups, self.names.sources
        groups, own = saved.get('param_groups', []), self.controller.optimizer.param_groups
        if not len(groups) == len(own) == len(self._saved.get('configured', ())) - 1:
            return groups, None
        saved['param_groups'] = [now | {'params': g['params']} for now, g in zip(own, groups)]
        return groups, [{f'group {index}': index} for index in range(len(own))]

    def before_load(self, saved: dict[str, Any]) -> None:
        saved_groups, matches = self._match(saved)
        if matches is None:
            return
        self._record_config()
        wrapper, base = self.controller.wrapper, {}
        if wrapper is not None and wrapper.base_param_settings is not self.base_lr_group:
            # The wrapper has just put the saved base-lr group in the place of the config's.
            base, wrapper.base_param_settings = wrapper.base_param_settings, self.base_lr_group
        groups = [base, *saved_groups]
        then = self._saved.get('configured', [])
        if len(then) != len(groups):
            then = [self._infer_config(group) for group in groups]
        base_source, *real = map(SavedGroup, groups, then)
        # For each group, list the saved groups of its own tensors first, and then all others.
        self._sources = [[base_source, *real] if base else real]
        for found in matches:
            own = [real[index] for index in dict.fromkeys(found.values())]
            self._sources.append(own + real)
        self._fit(self._groups(saved['param_groups']))
        self._progress_keys = {key for values, then in real for key in values.keys() - then.keys()}
        self._saved_starts = [start_values(group.configured) for group in real]
        self._report(real, matches)

    def _infer_config(self, group: Values) -> Values:
        """Work out the config of a saved group that lacks it: format 1, or another constructor's.

        An option that the user never wrote counts as unchanged. A number under a key that only
        the optimizer's own code knows, such as Prodigy's `d`, counts as progress.
        """
        defaults, written = self._built[1], self.written | {*self._saved.get('options', ())}
        written |= FACTOR_KEYS | LABEL_KEYS
        then = {}
        for key, value in group.items():
            if key in defaults and key in self.controller.optimizer.defaults and key not in written:
                then[key] = defaults[key]
            elif key in written or is_scheduler_key(key) or not hasattr(value, '__float__'):
                then[key] = _start_value(group, key, self._momentum_is_beta())
        return then

    def _report(self, saved: list[SavedGroup], matches: list[dict[str, int]]) -> None:
        changes: dict[str, list[str]] = defaultdict(list)
        keys = self.controller.optimizer.defaults.keys() - FIXED_KEYS
        for now, found in zip(self._configured()[1:], matches):
            for name, index in found.items():
                then = saved[index].configured
                for key in sorted(keys & then.keys()):
                    start = f'initial_{key}' if f'initial_{key}' in then.keys() & now else key
                    before, after = comparable(then[start]), comparable(now.get(start))
                    are_floats = isinstance(before, float) and isinstance(after, float)
                    if not (math.isclose(before, after) if are_floats else before == after):
                        changes[f'{key} {before} -> {after}'].append(name)
        if changes:
            lines = [f'  {change}: {some(names)}' for change, names in changes.items()]
            log('\n'.join(["Resuming with the config's settings, which differ:", *lines]))

    def _refit(self) -> None:
        """Finish a resume, now that all schedulers are built and loaded."""
        controller, has_grown = self.controller, len(self._groups()) > len(self._built)
        if self._record_config():  # runner.resume() builds schedulers after it loads the optimizer
            self._fit(self._groups())
        starts = list(map(start_values, self._built[1:]))
        is_edited, self._sources = self._sources and starts != self._saved_starts, []
        for scheduler in controller.schedulers() if is_edited or has_grown else ():
            refit_lists(scheduler)
        if not is_edited:
            return
        if controller.knows_all_schedulers or starts == self._saved_starts[: len(starts)]:
            return
        has_others = not controller.schedulers() or Schedules.of(controller).has_unregistered()
        if has_others and any(starts) and any(self._saved_starts):
            raise ConfigError(
                "The groups or their lrs differ from the checkpoint's, and a scheduler has loaded "
                f'the old ones. To have it follow the config, {REGISTER}'
            )


def refit_lists(scheduler: Any) -> None:
    """Make a stock scheduler's lists match the present groups."""
    groups = scheduler.optimizer.param_groups
    start = f'initial_{getattr(scheduler, "param_name", "lr")}'
    for key in vars(scheduler).keys() & _START_LISTS:
        if all(start in group for group in groups):
            setattr(scheduler, key, [group[start] for group in groups])
    for key in vars(scheduler).keys() & _OTHER_LISTS:
        if len(values := getattr(scheduler, key)) != len(groups):
            if len(set(values)) > 1:
                raise ConfigError(
                    f"The checkpoint's {type(scheduler).__name__} has {key} for each group, and "
                    'the groups have changed. Resume with --new-schedule.'
                )
            setattr(scheduler, key, values[:1] * len(groups))
