"""The plan: what each tensor gets and why, and the groups that follow from it."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..checks import ConfigError
from .effects import Context, Effect, Rule
from .tensors import TensorInfo, hidden_shape

_MOST_RULES_TIMES_TENSORS = 10**8
_MOST_EFFECTS = 2 * 10**6


@dataclass(frozen=True)
class Base:
    """The optimizer's own settings, which rules act on. None: it has no such setting."""

    lr: Any
    weight_decay: float | None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Entry:
    """One tensor's line in the plan."""

    tensor: TensorInfo
    effects: Sequence[Effect]
    lr: Any
    lr_scale: float
    weight_decay: float | None
    weight_decay_scale: float
    options: dict[str, Any]
    group: str | None
    frozen: bool
    freeze_until: int

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def freeze_stats(self) -> bool:
        return any(effect.freeze_stats for effect in self.effects)

    @property
    def reasons(self) -> list[str]:
        own = [] if self.tensor.param.requires_grad else ['requires_grad is False: frozen']
        return [*own, *map(str, self.effects)] or ["no rule applies: the optimizer's own values"]

    def settings(self) -> dict[str, Any]:
        """Return this tensor's group, less the tensors."""
        settings: dict[str, Any] = {}
        if self.lr is not None:
            settings.update(lr=self.lr, lr_scale=self.lr_scale)
        if self.weight_decay is not None:
            settings.update(
                weight_decay=self.weight_decay, weight_decay_scale=self.weight_decay_scale
            )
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
    #: Reorders or splits the groups, for code that knows a group by its position.
    arrange: Callable[[list[list[Entry]]], list[list[Entry]]] = list

    def groups(self) -> list[list[Entry]]:
        """Put trainable tensors with equal settings together.

        Rates come in order of first use, so that group 0, whose lr MMEngine logs, has the first
        tensor's lr as it does under the stock constructor. At each rate no-decay comes first.
        """
        groups: dict[Hashable, list[Entry]] = {}
        rank: dict[Any, int] = {}
        for entry in self.entries:
            if not entry.frozen:
                rank.setdefault(entry.lr_scale, len(rank))
                groups.setdefault(self._identity(entry), []).append(entry)
        return self.arrange(
            sorted(
                groups.values(), key=lambda g: (rank[g[0].lr_scale], g[0].weight_decay_scale != 0)
            )
        )

    def _identity(self, entry: Entry) -> Hashable:
        # Under a base of 0 all values are equal, but a schedule may yet tell the factors apart.
        lr = entry.lr if isinstance(entry.lr, float) else None  # it may be absent, or a tensor
        lr_scale = None if lr is not None and self.base.lr else entry.lr_scale
        decay = entry.weight_decay_scale if self.base.weight_decay == 0 else None
        options = _hashable(entry.options) if entry.options else None
        return lr, lr_scale, entry.weight_decay, decay, entry.group, options

    def param_groups(self) -> list[dict[str, Any]]:
        """Return new groups for an optimizer."""
        return [
            {
                'params': [entry.tensor.param for entry in group],
                'param_names': [entry.name for entry in group],
                **copy.deepcopy(group[0].settings()),
            }
            for group in self.groups()
        ]


def _hashable(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, set):
        return frozenset(value)
    return value if isinstance(value, Hashable) else id(value)


def _combine(base: Any, scale: float, absolute: float | None) -> tuple[Any, float]:
    """Return a value and the factor that it amounts to."""
    if absolute is not None:
        return absolute, absolute / float(base) if base else float(absolute > 0)
    return (None if base is None else base * scale), scale


def make_entry(tensor: TensorInfo, effects: Sequence[Effect], base: Base, frozen: bool) -> Entry:
    lr_mult = decay_mult = 1.0
    absolute_lr = absolute_decay = group = None
    options: dict[str, Any] = {}
    for effect in effects:
        lr_mult *= effect.lr_mult
        decay_mult *= effect.decay_mult
        absolute_lr = absolute_lr if effect.lr is None else effect.lr
        absolute_decay = absolute_decay if effect.weight_decay is None else effect.weight_decay
        group = effect.group or group
        options.update(effect.options)
    lr, lr_scale = _combine(base.lr, lr_mult, absolute_lr)
    if lr is None and lr_scale != 1:
        raise ConfigError(f'{tensor.name} gets an lr factor, so the optimizer needs an lr.')
    decay, decay_scale = None, 1.0
    if base.weight_decay is not None:
        decay, decay_scale = _combine(base.weight_decay, decay_mult, absolute_decay)
    return Entry(
        tensor=tensor,
        effects=effects,
        lr=lr,
        lr_scale=lr_scale,
        weight_decay=decay,
        weight_decay_scale=decay_scale,
        options={
            key: value
            for key, value in options.items()  # one that repeats the optimizer's splits no group
            if key not in base.options or _hashable(value) != _hashable(base.options[key])
        },
        group=group,
        frozen=frozen,
        freeze_until=max((e.freeze_until for e in effects), default=0),
    )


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
        raise ConfigError(
            f'Nothing is left to train: {type(context.model).__name__} has no tensors.'
        )
    _apply(rules, context)
    entries = [
        make_entry(tensor, context.effects[tensor], base, context.is_frozen(tensor))
        for tensor in context.tensors
    ]
    if all(entry.frozen for entry in entries):
        raise ConfigError(
            f'Nothing is left to train: all {len(entries)} tensors are frozen. Narrow the rules '
            'with freeze=True, or check requires_grad in the model.'
        )
    if base.weight_decay is None:
        labels = {e.source.label for entry in entries for e in entry.effects if e.weight_decay}
        for label in sorted(labels):
            context.warn(f'{label} sets a weight_decay, but this optimizer has none.')
    return Plan(base, entries, context.warnings, context.layer_sources)


def require_true_shapes(plan: Plan) -> None:
    """Refuse a plan made from flattened tensors: it would drop all decay without a word."""
    for entry in plan.entries:
        if reason := hidden_shape(entry.tensor):
            raise ConfigError(f'Rules cannot see the true shape of {entry.name}: {reason}.')
