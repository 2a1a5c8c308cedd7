"""Finds the reasons behind the groups of a constructor that gives none."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..checks import ConfigError, suggest
from ..grouping.adopt import WatchedKeys
from ..grouping.effects import Context, Effect, Source
from ..grouping.paramwise import PARAMWISE_KEYS
from ..grouping.plan import Base, Entry, make_entry
from ..grouping.rules.stock import STOCK_KEYS, StockRule
from .explanation import Part


def _ignored(cfg: WatchedKeys, author: str) -> Iterator[str]:
    for key in [key for key in cfg.keys() if key not in cfg.read]:  # noqa: SIM118
        if key in PARAMWISE_KEYS and key not in STOCK_KEYS:
            hint = " It works with constructor='GroupedOptimWrapperConstructor'."
        else:
            hint = '' if key in STOCK_KEYS else suggest(key, [*STOCK_KEYS, *cfg.read])
        if key != '_scope_':
            yield f'{author} ignores paramwise_cfg[{key!r}].{hint}'


def _agree(a: Any, b: Any) -> bool:
    return a is b if a is None or b is None else math.isclose(a, b, rel_tol=1e-9)


def _reasons(entry: Entry, stock: list[Effect], base: Base, author: str) -> list[Effect]:
    """Credit MMEngine's keys with the values that they predict, and the author with the rest."""
    predicted = make_entry(entry.tensor, stock, base, frozen=False)
    own: dict[str, Any] = {}
    for value, factor in (('lr', 'lr_mult'), ('weight_decay', 'decay_mult')):
        actual, start = getattr(entry, value), getattr(base, value)
        if not _agree(actual, getattr(predicted, value)):
            stock = [e for e in stock if getattr(e, factor) == 1 and getattr(e, value) is None]
            own |= {factor: actual / float(start)} if start else {value: actual}
    return [*stock, Effect(reason=f'set by {author}', **own)] if own else stock


def add_reasons(parts: list[Part], model: nn.Module, cfg: WatchedKeys, author: str) -> list[str]:
    """Replace the effects of adopted entries by what is known of their cause. Return warnings."""
    context = Context(model)
    by_param: dict[int, list[Effect]] = {}
    used = {key: value for key, value in dict.items(cfg) if key in cfg.read and value is not None}
    with contextlib.suppress(ConfigError):  # another project may give these keys another form
        option_names = {name for part in parts for name in part.defaults}
        for tensor, effect in StockRule(used, option_names).effects(context):
            by_param.setdefault(id(tensor.param), []).append(effect)
    matched: dict[Source, None] = {}
    credited: set[Source] = set()
    for part in parts:
        for entry in part.plan.entries:
            stock = by_param.get(id(entry.tensor.param), [])
            entry.effects = _reasons(entry, stock, part.plan.base, author)
            matched |= dict.fromkeys(effect.source for effect in stock)
            credited |= {effect.source for effect in entry.effects}
    overruled = [
        f'{source.label} matches tensors, but {author} gives none of them its values.'
        for source in matched
        if source not in credited
    ]
    return [*context.warnings, *_ignored(cfg, author), *overruled]
