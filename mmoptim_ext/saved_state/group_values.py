"""Resumes the values in an optimizer's groups: lr, weight decay and all other options.

A value that was edited in the config is used. All others come from the checkpoint. To tell what
was edited, a checkpoint holds each group twice: as it was saved, and as the config had built it.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..checks import ConfigError, some
from ..grouping.groups import FACTOR_KEYS, KERNEL_KEYS, LABEL_KEYS, NAME_KEYS
from ..logs import log
from ..schedulers.owner import Schedules
from ..update.part import Part
from .by_name import StateByName

Values = Mapping[str, Any]

#: A checkpoint never overwrites these keys of a group.
FIXED_KEYS = NAME_KEYS | KERNEL_KEYS
_ABSENT = object()
# Stock schedulers save lists with a value for each group, and zip them with the present groups.
_START_LISTS = ('base_values', 'base_lrs')
_OTHER_LISTS = ('min_values', 'min_lrs', 'max_lrs', 'lr_lambdas', 'base_momentums', 'max_momentums')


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
    group: dict[str, Any], now: Values, sources: Sequence[SavedGroup], momentum_is_beta: bool
) -> None:
    """Copy the saved values of `sources[0]` into `group`, except those edited in the config.

    `now` is the group as the present config builds it, and `then` as the saved run's config did.
    `momentum_is_beta` says that a momentum scheduler would set `betas[0]`, as it does for Adam.

    >>> group = dict(lr=0.01, eps=1e-6)
    >>> saved = SavedGroup(dict(lr=0.001, eps=1e-8, step=7), dict(lr=0.01, eps=1e-8))
    >>> fit(group, dict(group), [saved], momentum_is_beta=False)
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


def _snapshot(group: Values) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in group.items() if key not in FIXED_KEYS})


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
        Schedules.of(self.controller)  # it registers the schedulers that `on_start` refits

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
                then[key] = group.get(f'initial_{key}', value)  # before any scheduler moved it
                if key == 'betas' and self._momentum_is_beta() and 'initial_momentum' in group:
                    then[key] = group['initial_momentum'], value[1]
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

    def on_start(self) -> None:
        """Finish a resume, now that all schedulers are built and loaded."""
        controller, has_grown = self.controller, len(self._groups()) > len(self._built)
        if self._record_config():  # runner.resume() builds schedulers after it loads the optimizer
            self._fit(self._groups())
        starts = list(map(start_values, self._built[1:]))
        is_edited, self._sources = self._sources and starts != self._saved_starts, []
        for scheduler in controller.schedulers() if is_edited or has_grown else ():
            refit_lists(scheduler)
        # Another library's scheduler, such as timm's, shows only by the start values that it adds.
        # No Runner loads the state of one, but a plain loop may have.
        if controller.schedulers() or controller.knows_all_schedulers or controller.clock.max_iters:
            return
        saved = self._saved_starts if is_edited else []
        if any(starts) and any(saved) and starts != saved[: len(starts)]:
            raise ConfigError(
                "The groups or their lrs differ from the checkpoint's, and a scheduler may have "
                'loaded the old ones. To have it follow the config, call '
                'Controller.of(optimizer).register_schedulers(*schedulers).'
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
