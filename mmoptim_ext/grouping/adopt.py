"""Reads groups that other code made back into a plan."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..checks import ConfigError, some
from .effects import Effect, Source
from .groups import FACTOR_KEYS, NAME_KEYS
from .plan import Base, Plan, make_entry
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
        return self[key] if key in self else default  # noqa: SIM401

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
    """A tensor that is in no group counts as frozen."""
    by_id = {id(tensor.param): tensor for tensor in tensors}
    chosen: dict[TensorInfo, Effect] = {}
    for index, group in enumerate(groups):
        options = {key: v for key, v in group.items() if key not in NAME_KEYS | FACTOR_KEYS}
        values = {key: options.pop(key, None) for key in ('lr', 'weight_decay')}
        effect = Effect(
            reason=f'set by {author}',
            group=options.pop('group_name', None) or None,
            options=options,
            **{k: float(v) for k, v in values.items() if v is not None},  # type: ignore[arg-type]
        )
        params: Any = group['params']
        params = [params] if isinstance(params, torch.Tensor) else params
        for param in params:
            if id(param) not in by_id:  # a loss's own weight, say
                name = f'<group {index}, tensor {len(by_id)}>'
                by_id[id(param)] = TensorInfo(param, tuple(param.shape), [name], [()])
            tensor = by_id[id(param)]
            if chosen.setdefault(tensor, effect) != effect and len(tensor.names) == 1:
                raise ConfigError(f'{author} puts {tensor.name} in two different groups.')
    left_out = Effect(reason=f'left out by {author}', freeze=True)
    entries = [
        make_entry(t, [chosen.get(t, left_out)], base, frozen=t not in chosen)
        for t in by_id.values()
    ]
    return Plan(base, entries)


def reconcile(
    adopted: Plan, by_rules: Plan, bypassed: Collection[int], unread: Collection[str], author: str
) -> Plan:
    """Add what the rules decided to the plan that an override of `add_params` has made.

    `bypassed` are the ids of the tensors for which it never called the base method: of the rules,
    only freezing holds for those. `unread` are the config's keys that it did not read for itself.
    """
    ignored: list[Source] = []
    for entry, ruled in zip(adopted.entries, by_rules.entries):
        effects = ruled.effects
        if id(entry.tensor.param) in bypassed:
            freezes = [effect for effect in effects if effect.freeze or effect.freeze_until]
            if not entry.frozen:
                ignored += [e.source for e in effects if e not in freezes]
            effects = freezes
        entry.effects = [*effects, *entry.effects]
        entry.frozen |= any(effect.freeze for effect in effects)
        entry.freeze_until = ruled.freeze_until
    warnings = list(by_rules.warnings)
    if lost := some(dict.fromkeys(source.label for source in ignored if source.key in unread)):
        warnings.append(f'{author} does not call super().add_params, so it ignores {lost}.')
    return dataclasses.replace(adopted, warnings=warnings)
