"""Reads groups that other code made back into a plan."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ..checks import ConfigError, some
from .effects import Effect
from .plan import Base, Plan, make_entry
from .tensors import TensorInfo

# These differ from tensor to tensor, or are already in the values.
_BOOKKEEPING = {'params', 'param_names', 'param_name', 'lr_mult', 'decay_mult'}


def plan_from_groups(
    tensors: Iterable[TensorInfo], groups: Iterable[Mapping[str, Any]], base: Base, author: str
) -> Plan:
    """A tensor that is in no group counts as frozen."""
    by_id = {id(tensor.param): tensor for tensor in tensors}
    chosen: dict[TensorInfo, Effect] = {}
    for index, group in enumerate(groups):
        options = {key: value for key, value in group.items() if key not in _BOOKKEEPING}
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


def reconcile(adopted: Plan, by_rules: Plan, bypassed: Collection[int], author: str) -> Plan:
    """Add what the rules decided to a plan that an override of `add_params` had the last word on.

    `bypassed` are the ids of the tensors for which it never called the base method. Those got no
    values from the rules, but freezing does not pass through groups and still holds.
    """
    ignored: dict[str, None] = {}
    for entry, ruled in zip(adopted.entries, by_rules.entries):
        effects = ruled.effects
        if id(entry.tensor.param) in bypassed:
            freezes = [effect for effect in effects if effect.freeze or effect.freeze_until]
            if not entry.frozen:
                ignored |= {e.reason: None for e in effects if e not in freezes}
            effects = freezes
        entry.effects = [*effects, *entry.effects]
        entry.frozen |= any(effect.freeze for effect in effects)
        entry.freeze_until = ruled.freeze_until
    warnings = list(by_rules.warnings)
    # The override may well read MMEngine's keys for itself, but it knows nothing of `rules`.
    if rules := [reason for reason in ignored if reason.startswith('rules[')]:
        warnings.append(f'{author} does not call super().add_params, so it ignores {some(rules)}.')
    return dataclasses.replace(adopted, warnings=warnings)
