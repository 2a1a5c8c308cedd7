"""A scheduler whose values follow from its step alone, which is what makes resuming exact."""

import math
from collections.abc import Sequence
from typing import Any

from mmengine.optim import BaseOptimWrapper, _ParamScheduler
from mmengine.optim.scheduler.param_scheduler import INF

from ..checkpoints.version import FORMAT_VERSION, check_version
from ..checks import ConfigError, count, flag, number, read_numbers, strings, unknown
from ..logs import log, warn
from ..registry import CURVES, build
from ..wrappers import (
    accumulation,
    before_first_use,
    fire_first_use,
    real_groups,
    run_length,
    schedulers_of,
)
from .kinds import kind_of_state, mismatch
from .windows import ends_after_one_epoch, ends_early, is_one_epoch, settle


class ClosedFormScheduler(_ParamScheduler):
    """Sets each group's `param_name` from its start value and the step. See the subclasses."""

    #: The arguments, beside `begin` and `end`, that count steps.
    _lengths: tuple[str, ...] = ()
    _ends_at_epoch_one = False

    def __init__(
        self,
        optimizer: Any,
        param_name: str,
        *,
        curve: Any,
        endpoint: bool,
        groups: str | Sequence[str] | None,
        per_update: bool,
        begin: int,
        end: int,
        last_step: int,
        by_epoch: bool,
        verbose: bool,
    ) -> None:
        self.curve = build(CURVES, curve)
        self.endpoint = flag('endpoint', endpoint)
        self.groups = strings('groups', groups)
        self.per_update = flag('per_update', per_update)
        if per_update and by_epoch:
            raise ConfigError('per_update=True needs by_epoch=False or convert_to_iter_based=True.')
        begin, end = count('begin', begin), count('end', end)
        if end == INF:
            raise ConfigError(
                f'{type(self).__name__} needs an `end`. A Runner fills it in, but only after it '
                'has built its training loop.'
            )
        if end <= begin:
            raise ConfigError(f'end ({end}) must come after begin ({begin}).{unit_hint(by_epoch)}')
        known = [g['group_name'] for g in real_groups(optimizer) if 'group_name' in g]
        for name in set(self.groups).difference(known):
            raise unknown("group (a rule's group=...)", name, known or ['(no group has a name)'])
        if not any(param_name in group for group in real_groups(optimizer)):
            raise ConfigError(f'{type(self).__name__}: this optimizer has no {param_name}.')

        self.optimizer, self.param_name = optimizer, param_name
        self.begin, self.end, self.by_epoch = begin, end, flag('by_epoch', by_epoch)
        self.ceded: set[str] = set()  # named groups that have a schedule of their own
        self.has_successor = False
        self._calls = last_step  # iterations or epochs so far
        self._written: list[float] = []
        self._check()
        self._start_stand_in()
        settle(schedulers_of(optimizer))
        super().__init__(optimizer, param_name, begin, end, -1, by_epoch, verbose)
        self._settled = False
        before_first_use(optimizer, _settle_and_apply)

    @classmethod
    def build_iter_from_epoch(
        cls, optimizer: Any, *, epoch_length: int, by_epoch: bool = True, **kwargs: Any
    ) -> 'ClosedFormScheduler':
        """Serve `convert_to_iter_based=True`. Lengths may be fractions of an epoch."""
        per_step = accumulation(optimizer) if kwargs.get('per_update') else 1
        ends_at_epoch_one = kwargs.get('end') == 1
        for key in ('begin', 'end', *cls._lengths):
            if kwargs.get(key) not in (None, INF):
                iterations = round(number(key, kwargs[key]) * epoch_length)
                kwargs[key] = math.ceil(iterations / per_step)
        scheduler = cls(optimizer, by_epoch=False, **kwargs)
        scheduler._ends_at_epoch_one = ends_at_epoch_one
        return scheduler

    def _values(self, groups: list[dict[str, Any]], step: int, span: int) -> list[float]:
        """Return the groups' values, `step` steps after `begin`."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        curve = getattr(self.curve, '__name__', type(self.curve).__name__)
        window = dict(begin=self.begin, end=self.end, endpoint=self.endpoint)
        return dict(curve=curve, **window, iterations_per_step=self.calls_per_step)

    def _check(self) -> None:
        """Raise ConfigError for what would go wrong later in the run."""
        if self.by_epoch and self.end == 1:  # the iteration loop counts as one epoch
            warn(f'{type(self).__name__} has a single step, so nothing anneals.{unit_hint(True)}')
        if self._ends_at_epoch_one and is_one_epoch(self.optimizer) and ends_early(self):
            raise ConfigError(ends_after_one_epoch(type(self).__name__))
        for progress in (0.0, 0.25, 0.5, 0.75, 1.0):
            share = self.curve(progress)
            if not (isinstance(share, int | float) and -1e-12 <= share < math.inf):
                raise ConfigError(
                    f'The curve must be finite and >= 0, but at {progress} gives {share!r}.'
                )

    @property
    def calls_per_step(self) -> int:
        return accumulation(self.optimizer) if self.per_update else 1

    @property
    def span(self) -> int:
        # The Runner fills `end` in iterations, knowing nothing of updates.
        if self.per_update and self.end == run_length(self.optimizer):
            return math.ceil(self.end / self.calls_per_step) - self.begin
        return self.end - self.begin

    def _start_stand_in(self) -> None:
        """`auto_scale_lr` forgets the stand-in group that MMEngine logs as `base_lr`."""
        name, start = self.param_name, f'initial_{self.param_name}'
        groups = real_groups(self.optimizer)
        scaled = [group for group in groups if group.get(f'{name}_scale')]
        for stand_in in self.optimizer.param_groups[len(groups) :]:
            if scaled and start not in stand_in:
                group = min(scaled, key=lambda g: abs(g[f'{name}_scale'] - 1))
                stand_in[name] = group.get(start, group[name]) / group[f'{name}_scale']

    def _own_groups(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups
        if self.groups:
            return [group for group in groups if group.get('group_name') in self.groups]
        return [group for group in groups if group.get('group_name') not in self.ceded]

    def apply(self) -> None:
        """Give the groups the values of the present step."""
        step, span = self._calls // self.calls_per_step - self.begin, self.span
        self._global_step, self.last_step = self._calls, max(-1, min(step, span - 1))
        groups = self._own_groups()
        for group in groups:  # a group may have been added, or loaded from a checkpoint
            group.setdefault(f'initial_{self.param_name}', group[self.param_name])
        # After the span the end value holds, until the next schedule makes its first move.
        hands_over = step == span and self._written == [g[self.param_name] for g in groups]
        if 0 <= step < span or (step >= span and (hands_over or not self.has_successor)):
            self._written = self._values(groups, min(step, span), span)
            for index, (group, value) in enumerate(zip(groups, self._written)):
                group[self.param_name] = value
                self.print_value(self.verbose, index, value)
        self._last_value = [group[self.param_name] for group in self.optimizer.param_groups]

    def step(self) -> None:
        if not getattr(self, '_settled', True):  # a plain loop has no first iteration to wait for
            fire_first_use(self.optimizer)
        self.seek(self._calls + 1)

    def seek(self, calls: int) -> None:
        """Go to where `calls` iterations (or epochs) have been done."""
        self._calls = calls
        self.apply()

    def state_dict(self) -> dict[str, Any]:
        """Return the progress. The settings are saved only to report how they have changed."""
        return dict(
            kind=type(self).__name__,
            version=FORMAT_VERSION,
            step=self._calls,
            by_epoch=self.by_epoch,
            settings=read_numbers(self._settings()),
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        name, saved = type(self).__name__, kind_of_state(state_dict)
        if saved != name or state_dict['by_epoch'] != self.by_epoch:
            unit = f' with by_epoch={not self.by_epoch}' if saved == name else ''
            raise ConfigError(mismatch(saved + unit, name))
        check_version(state_dict)
        before = state_dict['settings']
        changes = [
            f'{k} {before[k]} -> {v}' for k, v in self._settings().items() if before.get(k, v) != v
        ]
        if changes:
            log(
                f"{name} resumes at step {state_dict['step']} of the config's curve: "
                f'{", ".join(changes)}.'
            )
        settle(schedulers_of(self.optimizer))
        self._written = []
        self.seek(state_dict['step'])
        self._settled = False
        before_first_use(self.optimizer, _settle_and_apply)


def unit_hint(by_epoch: bool) -> str:
    return ' These count epochs; for iterations add by_epoch=False.' if by_epoch else ''


def _settle_and_apply(optimizer: Any) -> None:
    """Only now are all schedulers built, and the length of the run known."""
    schedulers = schedulers_of(optimizer)
    settle(schedulers)
    ours = [s for s in schedulers if isinstance(s, ClosedFormScheduler)]
    for scheduler in sorted(ours, key=lambda s: s.begin):
        scheduler._settled = True
        scheduler._check()
        scheduler.apply()
    if isinstance(optimizer, BaseOptimWrapper):  # a new group must not wait for the next epoch
        before_first_use(
            optimizer.optimizer,
            lambda _: before_first_use(optimizer, _settle_and_apply),
            methods=('add_param_group',),
        )
