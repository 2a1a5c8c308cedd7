"""A scheduler whose values follow from its step alone, which is what makes resuming exact."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from mmengine.optim import BaseOptimWrapper
from mmengine.optim.scheduler.param_scheduler import INF
from torch.optim import Optimizer

from ..checkpoints.version import FORMAT_VERSION, check_version
from ..checks import ConfigError, count, flag, number, read_numbers, refuse_unknown, strings
from ..compat.schedulers import ParamScheduler, show_progress
from ..logs import log
from ..update.controller import Controller
from ..update.wrappers import real_groups
from .curves import build_curve, constant
from .mistakes import ends_after_one_epoch
from .owner import Schedules
from .stock import kind_of_state, mismatch
from .windows import resolve_overlaps

#: Which groups get the schedule's value. 'untouched' spares those that a hook or another
#: schedule has changed since this one last wrote to them.
Overwrite = Literal['all', 'untouched', 'none']


class ClosedFormScheduler(ParamScheduler):
    """Sets each group's `param_name` from its start value and the step.

    Args:
        curve: A name in CURVES, `dict(type=...)`, or a function of progress.
        endpoint: Whether the last step lands on the end value, or the one after it.
        groups: Names that rules gave to groups. By default, all with no schedule of their own.
        per_update: Count optimizer updates, not iterations.
        begin, end, last_step, by_epoch, verbose: As in MMEngine.
    """

    #: The arguments, beside `begin` and `end`, that count steps.
    _lengths: tuple[str, ...] = ()
    _ends_at_epoch_one = False
    from_present = False
    has_loaded_state = False
    is_taken_over = False  # by a schedule with `from_present`

    def __init__(
        self,
        optimizer: BaseOptimWrapper | Optimizer,
        param_name: str,
        *,
        curve: Any = 'cosine',
        endpoint: bool = False,
        groups: str | Sequence[str] | None = None,
        per_update: bool = False,
        begin: int = 0,
        end: int = INF,
        last_step: int = -1,
        by_epoch: bool = True,
        verbose: bool = False,
    ) -> None:
        self.curve = build_curve(curve)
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
        refuse_unknown(
            "group (a rule's group=...)", self.groups, known or ['(no group has a name)']
        )
        if not any(param_name in group for group in real_groups(optimizer)):
            raise ConfigError(f'{type(self).__name__}: this optimizer has no {param_name}.')

        # MMEngine's __init__ is left out, as it would step before this object is complete.
        self.optimizer, self.param_name, self.verbose = optimizer, param_name, verbose
        self.begin, self.end, self.by_epoch = begin, end, flag('by_epoch', by_epoch)
        self.controller = Controller.of(optimizer)
        self.excluded_groups: set[str] = set()  # named groups that have a schedule of their own
        self.predecessors: list[ParamScheduler] = []  # those that `from_present` takes over from
        self._written: dict[int, float] = {}  # the last values, by the group's index
        self._check()
        self._register()
        # A scheduler that this one replaces may still be alive, so conflicts raise only later.
        resolve_overlaps(self.controller.schedulers(), self.controller.clock)
        start = f'initial_{param_name}'
        self.base_values = [g.setdefault(start, g[param_name]) for g in optimizer.param_groups]
        self.seek(last_step + 1)
        self._overwrites_at_start = True

    def _register(self) -> None:
        Schedules.of(self.controller)
        self.controller.register_schedulers(self, complete=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    @classmethod
    def build_iter_from_epoch(
        cls,
        optimizer: BaseOptimWrapper | Optimizer,
        *,
        epoch_length: int,
        by_epoch: bool = True,
        **kwargs: Any,
    ) -> 'ClosedFormScheduler':
        """Serve `convert_to_iter_based=True`. Lengths may be fractions of an epoch."""
        per_step = _iterations_per_update(optimizer) if kwargs.get('per_update') else 1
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

    def _saved_settings(self) -> dict[str, Any]:
        curve = getattr(self.curve, '__name__', type(self.curve).__name__)
        window = dict(begin=self.begin, end=self.end, endpoint=self.endpoint)
        return dict(curve=curve, **window, iterations_per_step=self.calls_per_step)

    def _check(self) -> None:
        """Raise ConfigError for what would go wrong later in the run."""
        clock = self.controller.clock
        ends_early = self.window()[1] < (clock.max_iters or 0)
        if self._ends_at_epoch_one and clock.has_epochs is False and ends_early:
            raise ConfigError(ends_after_one_epoch(type(self).__name__))

    def is_constant(self) -> bool:
        return self.curve is constant

    @property
    def calls_per_step(self) -> int:
        return _iterations_per_update(self.optimizer) if self.per_update else 1

    @property
    def span(self) -> int:
        # If `end` is left out, the Runner fills it in, and always in iterations.
        if self.per_update and self.end == self.controller.clock.max_iters:
            return math.ceil(self.end / self.calls_per_step) - self.begin
        return self.end - self.begin

    def window(self) -> tuple[int, int]:
        """Return the first iteration that this schedule sets, and the one after its last."""
        scale = (self.controller.clock.epoch_length or 1) if self.by_epoch else self.calls_per_step
        return self.begin * scale, (self.begin + self.span) * scale

    def own_groups(self) -> dict[int, dict[str, Any]]:
        """Return the groups that this schedule sets, by index. The base-lr group has index -1."""
        real, own = len(real_groups(self.optimizer)), {}
        for index, group in enumerate(self.optimizer.param_groups):
            name = group.get('group_name')
            is_selected = not self.groups or name in self.groups
            if is_selected and name not in self.excluded_groups and not self.is_taken_over:
                own[index if index < real else -1] = group
        return own

    @property
    def position(self) -> int:
        """Steps since `begin`; negative before it."""
        return self._calls // self.calls_per_step - self.begin

    def _is_untouched(self, index: int, group: dict[str, Any]) -> bool:
        return self._written.get(index, group[self.param_name]) == group[self.param_name]

    def apply(self, overwrite: Overwrite) -> None:
        """Work out the present step's values, and give them to the groups."""
        step, span, name = self.position, self.span, self.param_name
        groups = self.own_groups()
        for group in groups.values():  # it may have been added, or loaded from a checkpoint
            group.setdefault(f'initial_{name}', group[name])
        values = self._values([*groups.values()], min(step, span), span) if step >= 0 else []
        for (index, group), value in zip(groups.items(), values):
            is_spared = overwrite == 'untouched' and not self._is_untouched(index, group)
            if overwrite != 'none' and not is_spared:
                group[name] = value
                self.print_value(self.verbose, index, value)
        self._written = dict(zip(groups, values))
        self.last_step = max(-1, min(step, span - 1))
        show_progress(self, self._calls, [group[name] for group in self.optimizer.param_groups])

    def start(self) -> None:
        """Called once all schedulers are built, all state is loaded and the run has a length."""
        self._check()
        self.apply('all' if self._overwrites_at_start else 'untouched')
        self._overwrites_at_start = False

    def step(self) -> None:
        self.controller.start()
        self.seek(self._calls + 1)

    def seek(self, calls: int) -> None:
        """Set the values for the position after `calls` iterations (or epochs)."""
        self._calls = calls
        # After its span a schedule holds its end value only where no other code has set one.
        # So it needs no knowledge of the schedule that follows.
        self.apply('all' if self.position < self.span else 'untouched')

    def catch_up(self) -> None:
        """Go to the iteration or epoch that the run is at."""
        clock = self.controller.clock
        epoch = clock.iteration // (clock.epoch_length or 1)
        self.seek(epoch if self.by_epoch else clock.iteration)

    def get_last_lr(self) -> list[float]:
        """As torch's schedulers have it, and transformers' Trainer expects."""
        return [group['lr'] for group in real_groups(self.optimizer)]

    def state_dict(self) -> dict[str, Any]:
        """Return the progress. The settings are saved only to report how they have changed."""
        return dict(
            kind=type(self).__name__,
            version=FORMAT_VERSION,
            step=self._calls,
            by_epoch=self.by_epoch,
            in_charge=all(self._is_untouched(*item) for item in self.own_groups().items()),
            settings=read_numbers(self._saved_settings()),
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        name, saved = type(self).__name__, kind_of_state(state_dict)
        if saved != name or state_dict['by_epoch'] != self.by_epoch:
            unit = f' with by_epoch={not self.by_epoch}' if saved == name else ''
            raise ConfigError(mismatch(saved + unit, name))
        check_version(state_dict)
        before = state_dict['settings']
        now = self._saved_settings()
        changes = [f'{k} {before[k]} -> {now[k]}' for k in now if before.get(k, now[k]) != now[k]]
        if changes:
            log(
                f"{name} resumes at step {state_dict['step']} of the config's curve: "
                f'{", ".join(changes)}.'
            )
        self._calls = state_dict['step']
        self.has_loaded_state = True
        is_within = self.position < self.span
        # Did the groups hold this schedule's values? Format 1 does not say.
        in_charge = state_dict.get('in_charge', is_within or not self.controller.clock.update)
        # Values that a hook or a later schedule had set come back with the optimizer's state.
        self._overwrites_at_start = in_charge or bool(changes and is_within)
        self.apply('all' if self._overwrites_at_start else 'none')
        self.controller.restart()


def _iterations_per_update(optimizer: BaseOptimWrapper | Optimizer) -> int:
    """Return the iterations in one update. A bare optimizer has no gradient accumulation."""
    is_wrapper = isinstance(optimizer, BaseOptimWrapper)
    return Controller.of(optimizer).clock.accumulation if is_wrapper else 1


def unit_hint(by_epoch: bool) -> str:
    return ' These count epochs; for iterations add by_epoch=False.' if by_epoch else ''
