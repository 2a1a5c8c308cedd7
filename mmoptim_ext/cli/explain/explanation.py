"""What is known of a config, for the views to show."""

import math
from dataclasses import dataclass, field
from typing import Any

from mmengine.config import Config
from mmengine.hooks import ParamSchedulerHook

from ...checks import ConfigError, count
from ...grouping.groups import FACTOR_KEYS, KERNEL_KEYS, LABEL_KEYS
from ...grouping.plan import Entry, Plan
from ...grouping.rules.selectors import segment_pattern, suggest_name
from ...hooks.annealing import LrWdAnnealingHook
from ...registry import class_name
from ...schedulers.stock import waits_for_validation

_NOT_SETTINGS = FACTOR_KEYS | LABEL_KEYS | KERNEL_KEYS | {'lr', 'weight_decay'}
_ASSUMED_EPOCH = 1000
_SHORT_EPOCH = 100  # where the length does not matter, a short epoch is quicker to step through
ASSUMED_NOTE = f'Schedules assume {_ASSUMED_EPOCH:,} iterations an epoch; pass --iters-per-epoch.'


@dataclass(frozen=True)
class Duration:
    iterations: int
    epochs: int | None  # None under the iteration loop
    epoch_length: int
    assumed: bool  # True if the curves depend on `epoch_length`, and it is a guess


@dataclass
class Member:
    """One of a config's optimizers."""

    name: str  # its key in an OptimWrapperDict, or '' if it is the only one
    plan: Plan
    optimizer: str  # the name of its class
    defaults: dict[str, Any]
    accumulation: int  # iterations in one update
    groups_built: int  # the stock constructor builds more groups than the plan shows
    schedulers: list[dict[str, Any]] = field(default_factory=list)  # each `type` is a class

    def options(self, entry: Entry) -> dict[str, Any]:
        """Return the options in which a tensor departs from the optimizer's own."""
        return {key: value for key, value in entry.options.items() if key not in _NOT_SETTINGS}

    def settings(self, entry: Entry) -> dict[str, Any]:
        """Return all that decides a tensor's first update."""
        freezing = {'frozen': entry.frozen, 'freeze_stats': entry.freeze_stats}
        if entry.frozen:
            return freezing
        return {
            **freezing,
            'optimizer': self.optimizer,
            'lr': jsonable(entry.lr),
            'weight_decay': entry.weight_decay or 0.0,
            'freeze_until': entry.freeze_until,
            **{key: v for key, v in self.defaults.items() if key not in _NOT_SETTINGS},
            **self.options(entry),
        }


@dataclass
class Explanation:
    """All that is known of one config. `warnings` are its mistakes; `notes` only inform."""

    path: str
    cfg: Config
    constructor: str  # the class that ran, with its module
    members: list[Member]
    hooks: list[dict[str, Any]]  # each `type` is a class
    iters_per_epoch: int | None
    notes: list[str]
    warnings: list[str] = field(default_factory=list)

    @property
    def auto_scale_lr(self) -> int | None:
        """The base batch size, if the Runner will scale the lr."""
        scaling = self.cfg.get('auto_scale_lr') or {}
        return scaling.get('base_batch_size') if scaling.get('enable') else None

    def hooks_of(self, base: type) -> list[dict[str, Any]]:
        """Return the configs of the hooks that derive from `base`."""
        return [hook for hook in self.hooks if issubclass(hook['type'], base)]

    def schedules(self) -> list[dict[str, Any]]:
        """Return the configs of all schedulers, and of the hooks that stand for some."""
        schedulers = [cfg for member in self.members for cfg in member.schedulers]
        return schedulers + self.hooks_of(LrWdAnnealingHook)

    def not_simulated(self, *members: Member) -> list[dict[str, Any]]:
        """Return the configs of the hooks and schedulers that only a real run can step."""
        found = [hook for hook in self.hooks if _may_schedule(hook['type'])]
        found += [s for m in members for s in m.schedulers if waits_for_validation(s.get('type'))]
        return [dict(cfg, type=class_name(cfg['type'])) for cfg in found]

    def duration(self) -> Duration | None:
        """Return the length of the run, or None if `train_cfg` gives none."""
        train, cfgs, given = self.cfg.get('train_cfg') or {}, self.schedules(), self.iters_per_epoch
        # The length of an epoch matters only if the run and a schedule count in different units.
        if train.get('max_epochs') is not None:
            epochs = count('train_cfg.max_epochs', train['max_epochs'], at_least=1)
            matters = any(not c.get('by_epoch', True) or c.get('warmup_iters') for c in cfgs)
            length = given or (_ASSUMED_EPOCH if matters else _SHORT_EPOCH)
            return Duration(epochs * length, epochs, length, matters and not given)
        if train.get('max_iters') is not None:
            iterations = count('train_cfg.max_iters', train['max_iters'], at_least=1)
            matters = any(c.get('convert_to_iter_based') or c.get('warmup_epochs') for c in cfgs)
            return Duration(iterations, None, given or _ASSUMED_EPOCH, matters and not given)
        return None

    def groups(self) -> list[tuple[Member, list[Entry]]]:
        """Return the groups of all optimizers, in the order in which the views number them."""
        return [(member, group) for member in self.members for group in member.plan.groups()]

    def group_numbers(self) -> dict[Entry, int]:
        """Return the number of each trained tensor's group."""
        return {entry: i for i, (_, group) in enumerate(self.groups()) for entry in group}

    def tensors(self, pattern: str | None = None) -> list[tuple[Member, Entry]]:
        """Return all tensors, or those that `pattern` finds as a rule's `match` or as text."""
        found = [(member, entry) for member in self.members for entry in member.plan.entries]
        if pattern is None:
            return found
        for test in (segment_pattern(pattern).search, lambda name: pattern in name):
            if chosen := [(m, e) for m, e in found if any(map(test, e.tensor.names))]:
                return chosen
        hint = suggest_name(pattern, [entry.tensor for _, entry in found])
        raise ConfigError(f'--why {pattern!r} matches no tensor.{hint}')


def _may_schedule(hook: type) -> bool:
    """Does another project's code in this hook step schedulers, or name the optimizer's groups?"""
    known = 'mmengine.', 'mmoptim_ext.'
    foreign = [cls for cls in hook.__mro__ if not cls.__module__.startswith(known)]
    methods = [f for cls in foreign for f in vars(cls).values() if hasattr(f, '__code__')]
    if methods and issubclass(hook, ParamSchedulerHook):
        return True
    return any({'param_groups', 'param_schedulers'} & {*f.__code__.co_names} for f in methods)


def lr_of(entry: Entry) -> float:
    """Return a tensor's lr as a float; 0 if the optimizer has none."""
    return float(entry.lr or 0)


def jsonable(value: Any) -> Any:
    """Return a group's value as data that JSON can hold."""
    if hasattr(value, 'tolist'):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, int | float | str | None) else repr(value)
