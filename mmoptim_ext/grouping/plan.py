"""The plan: what each tensor gets and why, and the groups that follow from it."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..checks import ConfigError
from .effects import Context, Effect, Rule
from .groups import Group
from .tensors import TensorInfo, hidden_shape

_MOST_RULES_TIMES_TENSORS = 10**8
_MOST_EFFECTS = 2 * 10**6


@dataclass(frozen=True)
class Base:
    """The optimizer's own settings, which rules act on. One that it does not have is None."""

    lr: Any
    weight_decay: float | None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Entry:
    """One tensor's line in the plan: its effects, and the values that they add up to.

    `lr_scale` and `weight_decay_scale` are the factors that are in `lr` and `weight_decay`.
    """

    tensor: TensorInfo
    effects: Sequence[Effect]
    base: Base
    frozen: bool = False

    def __post_init__(self) -> None:
        base = self.base
        self.lr, self.lr_scale = self._combine(base.lr, 'lr', 'lr_mult')
        if self.lr is None and self.lr_scale != 1:
            raise ConfigError(f'{self.name} gets an lr factor, so the optimizer needs an lr.')
        self.weight_decay, self.weight_decay_scale = None, 1.0
        if base.weight_decay is not None:
            combined = self._combine(base.weight_decay, 'weight_decay', 'decay_mult')
            self.weight_decay, self.weight_decay_scale = combined
        options = {key: value for effect in self.effects for key, value in effect.options.items()}
        self.options = {  # an option with the optimizer's own value must not split a group
            key: value
            for key, value in options.items()
            if key not in base.options or _hashable(value) != _hashable(base.options[key])
        }
        self.group: str | None = self._last('group')
        self.freeze_until = max((effect.freeze_until for effect in self.effects), default=0)

    def _last(self, key: str) -> Any:
        """Return the value of the last effect that sets `key`, or None."""
        values = (getattr(effect, key) for effect in reversed(self.effects))
        return next((value for value in values if value is not None), None)

    def _combine(self, base: Any, absolute_key: str, factor_key: str) -> tuple[Any, float]:
        """Return the lr or the decay, and the factor on `base` that it amounts to."""
        absolute = self._last(absolute_key)
        if absolute is None:
            factor = math.prod((getattr(effect, factor_key) for effect in self.effects), start=1.0)
            return (None if base is None else base * factor), factor
        if not base:  # no factor on 0 gives the value, so record only whether it is 0
            return absolute, 1.0 if absolute else 0.0
        return absolute, absolute / float(base)

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def frozen_by_model(self) -> bool:
        return self.frozen and not any(effect.freeze for effect in self.effects)

    @property
    def freeze_stats(self) -> bool:
        return any(effect.freeze_stats for effect in self.effects)

    @property
    def reasons(self) -> list[str]:
        own = [] if self.tensor.param.requires_grad else ['requires_grad is False: frozen']
        return [*own, *map(str, self.effects)] or ["no rule applies: the optimizer's own values"]

    def settings(self) -> dict[str, Any]:
        """Return the settings of this tensor's group."""
        settings: dict[str, Any] = {}
        if self.lr is not None:
            settings.update(lr=self.lr, lr_scale=self.lr_scale)
        if self.weight_decay is not None:
            settings['weight_decay'] = self.weight_decay
            settings['weight_decay_scale'] = self.weight_decay_scale
        if self.group is not None:
            settings['group_name'] = self.group
        return settings | self.options


@dataclass
class Plan:
    """Every tensor of a model, in the order of `named_parameters()`."""

    base: Base
    entries: list[Entry]
    warnings: list[str] = field(default_factory=list)
    layer_sources: list[str] = field(default_factory=list)
    #: What master weights cost, once a constructor has built the optimizer.
    memory: str | None = None
    #: Reorders or splits the groups, for code that picks a group by its index.
    arrange: Callable[[list[list[Entry]]], list[list[Entry]]] = list

    def groups(self) -> list[list[Entry]]:
        """Put trainable tensors with equal settings together.

        MMEngine logs the lr of group 0, so that is the first tensor's, as under the stock
        constructor. Other rates follow in order of first use. Of the groups with one lr, those
        without weight decay come first.
        """
        groups: dict[Hashable, list[Entry]] = {}
        rank: dict[Any, int] = {}
        for entry in self.entries:
            if not entry.frozen:
                rank.setdefault(entry.lr_scale, len(rank))
                groups.setdefault(self._identity(entry), []).append(entry)
        ordered = list(groups.values())
        ordered.sort(key=lambda group: (rank[group[0].lr_scale], group[0].weight_decay_scale != 0))
        return self.arrange(ordered)

    def _identity(self, entry: Entry) -> Hashable:
        """Return what the tensors of one group have in common."""
        lr = entry.lr if isinstance(entry.lr, float) else None  # it may be absent, or a tensor
        # A base of 0 makes all values 0, but a schedule may raise it. Then the factors count too.
        lr_scale = None if lr is not None and self.base.lr else entry.lr_scale
        decay_scale = entry.weight_decay_scale if self.base.weight_decay == 0 else None
        return lr, lr_scale, entry.weight_decay, decay_scale, entry.group, _hashable(entry.options)

    def param_groups(self) -> list[dict[str, Any]]:
        """Return new groups for an optimizer."""
        groups = [
            {
                'params': [entry.tensor.param for entry in group],
                'param_names': [entry.name for entry in group],
                **copy.deepcopy(group[0].settings()),
            }
            for group in self.groups()
        ]
        return [group if group.get('lr_scale', 1) == 1 else Group(group) for group in groups]


def _hashable(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, set):
        return frozenset(value)
    return value if isinstance(value, Hashable) else id(value)


def _apply(rules: Sequence[Rule], context: Context) -> None:
    """Fill `context.effects`. The two limits refuse a config that would take minutes."""
    too_many = f'Too many rules for {len(context.tensors):,} tensors'
    if len(rules) * len(context.tensors) > _MOST_RULES_TIMES_TENSORS:
        raise ConfigError(
            f'{too_many}: rules times tensors may be {_MOST_RULES_TIMES_TENSORS:,} at most. '
            'Write one Rule that looks each tensor up.'
        )
    total = 0
    for rule in sorted(rules, key=lambda rule: rule.stage):
        for tensor, effect in rule.effects(context):
            if not isinstance(effect, Effect):
                raise ConfigError(f'A rule must return an Effect or None, not {effect!r}.')
            if tensor not in context.effects:
                raise ConfigError(
                    f'{effect.source.label} is paired with a {type(tensor).__name__}. A rule must '
                    'yield members of context.tensors.'
                )
            context.effects[tensor].append(effect)
            total += 1
        if total > _MOST_EFFECTS:
            raise ConfigError(
                f'{too_many}: summed over the rules, {_MOST_EFFECTS:,} tensors may be selected at '
                'most. Merge the rules that select the same tensors.'
            )
    for check in context.last_checks:
        check()


def make_plan(model: nn.Module, rules: Sequence[Rule], base: Base) -> Plan:
    """Apply the rules to every tensor. The model is not changed."""
    context = Context(model)
    if not context.tensors:
        name = type(context.model).__name__
        raise ConfigError(f'Nothing is left to train: {name} has no tensors.')
    _apply(rules, context)
    if context.mistakes:
        raise ConfigError(context.mistakes[0])
    entries = [Entry(t, context.effects[t], base, context.is_frozen(t)) for t in context.tensors]
    if all(entry.frozen for entry in entries):
        raise ConfigError(
            f'Nothing is left to train: all {len(entries)} tensors are frozen. Narrow the rules '
            'with freeze=True, or check requires_grad in the model.'
        )
    decaying = (e for entry in entries for e in entry.effects if e.weight_decay)
    if base.weight_decay is None and (effect := next(decaying, None)):
        raise ConfigError(
            f'{effect.source.label} sets a weight_decay, but this optimizer has none.'
        )
    return Plan(base, entries, context.warnings, context.layer_sources)


def require_true_shapes(plan: Plan) -> None:
    """Refuse a plan made from flattened tensors: they all look flat, so none would be decayed."""
    for entry in plan.entries:
        if reason := hidden_shape(entry.tensor):
            raise ConfigError(f'Rules cannot see the true shape of {entry.name}: {reason}.')
