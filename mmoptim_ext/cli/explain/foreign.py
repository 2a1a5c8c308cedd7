"""Finds the reasons behind the groups of another project's constructor, which gives none.

Our copy of the stock rule predicts what each key of `paramwise_cfg` does. To check that the
constructor really obeys a key, it is run again with other numbers in that key.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mmengine.config import ConfigDict
from mmengine.optim import BaseOptimWrapper
from torch import nn

from ...checks import ConfigError, suggest
from ...grouping.adopt import WatchedKeys
from ...grouping.effects import Context, Effect, Source
from ...grouping.groups import NAME_KEYS
from ...grouping.paramwise import PARAMWISE_KEYS
from ...grouping.plan import Base, Entry
from ...grouping.rules.stock import STOCK_KEYS, StockRule
from ...update.wrappers import named_wrappers, real_groups
from .explanation import Member

#: Runs the constructor again, with some keys of its `paramwise_cfg` changed.
Build = Callable[[Mapping[str, Any]], BaseOptimWrapper]
#: For each `paramwise_cfg` key, the values that depend on it, such as (a tensor's id, 'lr').
Moved = dict[str | None, set[tuple[int, str]]]


def _ignored(cfg: WatchedKeys, author: str) -> Iterator[str]:
    for key in cfg.unread():
        if key in STOCK_KEYS:
            hint = ''
        elif key in PARAMWISE_KEYS:
            hint = " It works with constructor='GroupedOptimWrapperConstructor'."
        else:
            hint = suggest(key, [*STOCK_KEYS, *cfg.read])
        yield f'{author} ignores paramwise_cfg[{key!r}].{hint}'


def _agree(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    return math.isclose(a, b, rel_tol=1e-9)


def _nudged(value: Any) -> Any:
    """Return the value with each of its numbers changed. Doubling alone would leave a 0."""
    if isinstance(value, Mapping):
        return ConfigDict({key: _nudged(item) for key, item in value.items()})
    return value * 2 + 0.5 if type(value) in (int, float) else value


def _group_values(wrappers: BaseOptimWrapper) -> dict[tuple[int, str], str]:
    return {
        (id(param), name): repr(group[name])
        for wrapper in named_wrappers(wrappers).values()
        for group in real_groups(wrapper)
        for name in group.keys() - NAME_KEYS
        for param in group['params']
    }


def _probe(cfg: Mapping[str, Any], build: Build) -> Moved:
    """Run the constructor once more for each key, with other numbers in it."""
    before = _group_values(build({})) if cfg else {}
    moved: Moved = {}
    for key, value in cfg.items():
        after = {}
        with contextlib.suppress(Exception):  # if it refuses the new value, it reads the key
            after = _group_values(build({key: _nudged(value)}))
        moved[key] = {setting for setting in before if before[setting] != after.get(setting)}
    return moved


def _reasons(
    entry: Entry, stock: list[Effect], moved: Moved, base: Base, author: str
) -> list[Effect]:
    """Keep the `stock` effects that explain a tensor's values. The rest is `author`'s doing."""

    def moves(effect: Effect, setting: str) -> bool:
        return (id(entry.tensor.param), setting) in moved[effect.source.key]

    confirmed: dict[Source, dict[str, Any]] = defaultdict(dict)  # the fields of each stock effect
    for effect in stock:
        if options := {key: value for key, value in effect.options.items() if moves(effect, key)}:
            confirmed[effect.source]['options'] = options
    unexplained: dict[str, Any] = {}
    for value, factor in (('lr', 'lr_mult'), ('weight_decay', 'decay_mult')):
        causes = [effect for effect in stock if moves(effect, value)]
        actual, start = getattr(entry, value), getattr(base, value)
        predicted = getattr(Entry(entry.tensor, causes, base), value)
        if _agree(actual, predicted):
            for effect in causes:
                confirmed[effect.source] |= {key: getattr(effect, key) for key in (value, factor)}
        else:
            unexplained |= {factor: actual / float(start)} if start else {value: actual}
    kept = [effect for effect in stock if effect.source in confirmed]
    found = [Effect(reason=e.reason, source=e.source, **confirmed[e.source]) for e in kept]
    return [*found, Effect(reason=f'set by {author}', **unexplained)] if unexplained else found


def add_reasons(
    members: list[Member], model: nn.Module, cfg: WatchedKeys, build: Build, author: str
) -> list[str]:
    """Replace the effects of adopted entries by what is known of their cause. Return warnings."""
    context = Context(model)
    by_param: dict[int, list[Effect]] = defaultdict(list)
    used = {key: value for key, value in dict.items(cfg) if key in cfg.read and value is not None}
    with contextlib.suppress(ConfigError):  # another project may give these keys another form
        option_names = {name for member in members for name in member.defaults}
        for tensor, effect in StockRule(used, option_names).effects(context):
            by_param[id(tensor.param)].append(effect)
    keys = {effect.source.key for effects in by_param.values() for effect in effects}
    moved = _probe({key: value for key, value in used.items() if key in keys}, build)
    matched: dict[Source, None] = {}  # the keys that should change some tensor, in order
    credited: set[Source] = set()
    for member in members:
        base = member.plan.base
        for entry in member.plan.entries:
            stock = by_param[id(entry.tensor.param)]
            entry.effects = _reasons(entry, stock, moved, base, author)
            for effect in stock:
                alone = Entry(entry.tensor, [effect], base)
                if (alone.lr, alone.weight_decay) != (base.lr, base.weight_decay):
                    matched[effect.source] = None
            credited |= {effect.source for effect in entry.effects}
    overruled = [
        f'{source.label} matches tensors, but {author} gives none of them its values.'
        for source in matched
        if source not in credited
    ]
    return [*context.mistakes, *context.warnings, *_ignored(cfg, author), *overruled]
