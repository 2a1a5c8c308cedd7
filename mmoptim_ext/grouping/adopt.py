"""Reads groups that other code made back into a plan."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..checks import ConfigError, some
from .effects import Effect, Source
from .groups import FACTOR_KEYS, NAME_KEYS
from .plan import Base, Entry, Plan
from .tensors import TensorInfo


class WatchedKeys(dict):
    """A `paramwise_cfg` that records which of its keys are read."""

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        super().__init__(cfg)
        self.read: set[str] = set()

    def unread(self) -> list[str]:
        return [key for key in super().__iter__() if key not in {*self.read, '_scope_'}]

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __getattr__(self, key: str) -> Any:  # as a ConfigDict allows
        if key in self:
            return self[key]
        raise AttributeError(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.read.add(key)
        return super().pop(key, *default)

    # A copy or a loop may use any key, so all keys count as read.
    def __iter__(self) -> Iterator[str]:
        self.read.update(self.keys())
        return super().__iter__()

    def items(self) -> Any:
        self.read.update(self.keys())
        return super().items()


def plan_from_groups(
    tensors: Iterable[TensorInfo], groups: Iterable[Mapping[str, Any]], base: Base, author: str
) -> Plan:
    """Return the plan that these groups amount to. A tensor in no group counts as frozen."""
    by_id = {id(tensor.param): tensor for tensor in tensors}
    chosen: dict[TensorInfo, Effect] = {}
    for index, group in enumerate(groups):
        options = {key: v for key, v in group.items() if key not in NAME_KEYS | FACTOR_KEYS}
        label = options.pop('group_name', None) or None
        given = {key: options.pop(key, None) for key in ('lr', 'weight_decay')}
        values: dict = {key: float(value) for key, value in given.items() if value is not None}
        effect = Effect(reason=f'set by {author}', group=label, options=options, **values)
        params: Any = group['params']
        params = [params] if isinstance(params, torch.Tensor) else params
        for param in params:
            if id(param) not in by_id:  # not in the model, such as a loss's own weight
                name = f'<group {index}, tensor {len(by_id)}>'
                by_id[id(param)] = TensorInfo(param, tuple(param.shape), [name], [()])
            tensor = by_id[id(param)]
            first = chosen.setdefault(tensor, effect)  # a tied tensor keeps its first group
            if first != effect and len(tensor.names) == 1:
                raise ConfigError(f'{author} puts {tensor.name} in two different groups.')
    left_out = Effect(reason=f'left out by {author}', freeze=True)
    entries = []
    for tensor in by_id.values():
        is_explained = tensor in chosen or tensor.param.requires_grad
        effects = [chosen.get(tensor, left_out)] if is_explained else []
        entries.append(Entry(tensor, effects, base, frozen=tensor not in chosen))
    return Plan(base, entries)


def reconcile(
    adopted: Plan, by_rules: Plan, bypassed: Collection[int], read: Collection[str], author: str
) -> Plan:
    """Add what the rules decided to the plan that a subclass's own `add_params` has made.

    `bypassed` holds the ids of the tensors for which it never called `super().add_params`. For
    those, only freezing applies. `read` holds the `paramwise_cfg` keys that it handles itself.
    """
    ignored: list[Source] = []
    left_out = []
    for entry, ruled in zip(adopted.entries, by_rules.entries):
        effects = ruled.effects
        if entry.frozen and not ruled.frozen:
            left_out.append(entry.name)
        if id(entry.tensor.param) in bypassed:
            effects = [effect for effect in effects if effect.freeze or effect.freeze_until]
            if not entry.frozen:
                ignored += [e.source for e in ruled.effects if _is_lost(e, entry, ruled)]
        entry.effects = [*effects, *entry.effects]
        entry.frozen |= any(effect.freeze for effect in effects)
        entry.freeze_until = ruled.freeze_until
    warnings = list(by_rules.warnings)
    if left_out:
        warnings.append(
            f'{author} leaves out {some(left_out)}, so they are frozen. If that is meant, give '
            'them a rule with freeze=True.'
        )
    labels = (s.label if s.key else f'the rule for {s.label}' for s in ignored if s.key not in read)
    if lost := some(dict.fromkeys(labels)):
        warnings.append(f'{author} does not call super().add_params, so it ignores {lost}.')
    return dataclasses.replace(adopted, warnings=warnings)


def _is_lost(effect: Effect, entry: Entry, ruled: Entry) -> bool:
    """Does the effect set a value in which the adopted `entry` differs from the `ruled` one?"""
    changes = dict(
        lr=effect.lr_mult != 1 or effect.lr is not None,
        weight_decay=effect.decay_mult != 1 or effect.weight_decay is not None,
        options=effect.options,
        group=effect.group,
    )
    return any(changes[key] and getattr(entry, key) != getattr(ruled, key) for key in changes)
