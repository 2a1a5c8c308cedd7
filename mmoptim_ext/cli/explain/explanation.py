"""What is known of a config, for the views to show."""

import math
from dataclasses import dataclass, field
from typing import Any

from mmengine.config import Config

from ...checks import ConfigError
from ...grouping.groups import FACTOR_KEYS, KERNEL_KEYS, LABEL_KEYS
from ...grouping.plan import Entry, Plan
from ...grouping.rules.selectors import segment_pattern, suggest_name

_NOT_SETTINGS = FACTOR_KEYS | LABEL_KEYS | KERNEL_KEYS | {'lr', 'weight_decay'}


@dataclass
class Member:
    """One of a config's optimizers."""

    name: str  # its key in an OptimWrapperDict, or '' if it is the only one
    plan: Plan
    optimizer: str  # the name of its class
    defaults: dict[str, Any]
    accumulation: int  # iterations in one update
    groups_built: int  # the stock constructor builds more groups than the plan shows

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
    iters_per_epoch: int | None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def auto_scale_lr(self) -> int | None:
        """The base batch size, if the Runner will scale the lr."""
        scaling = self.cfg.get('auto_scale_lr') or {}
        return scaling.get('base_batch_size') if scaling.get('enable') else None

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
