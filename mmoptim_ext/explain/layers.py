"""Cuts a model's tensors into the layers that a plot labels."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from ..grouping.plan import Entry


def _cut(name: str, numbers: int) -> str:
    """Cut a name after so many numbered segments. With none, keep the top two modules."""
    *modules, leaf = name.split('.')
    ends = [index + 1 for index, segment in enumerate(modules) if segment.isdecimal()]
    if ends:
        return '.'.join(modules[: ends[:numbers][-1]])
    return '.'.join([*modules, leaf][:2] if leaf not in ('weight', 'bias') else modules[:2]) or leaf


def _rates(entries: Sequence[Entry]) -> dict[str, set[float | None]]:
    """Return the rates found under each module. None stands for frozen."""
    found = defaultdict(set)
    for entry in entries:
        for path in _ancestors(entry.name):
            found[path].add(None if entry.frozen else float(entry.lr or 0))
    return found


def _ancestors(name: str) -> list[str]:
    return list(itertools.accumulate(name.split('.'), '{}.{}'.format))


def by_layer(entries: Sequence[Entry], room: int) -> dict[str, list[Entry]]:
    """A numbered module is a layer, unless it is a stage whose blocks have rates of their own.

    If that makes more layers than there is `room` for, a module with a single rate is one layer.
    """
    rates = _rates(entries)
    blocks = defaultdict(set)
    for entry in entries:
        if (block := _cut(entry.name, 2)) != (stage := _cut(entry.name, 1)):
            blocks[stage].add(frozenset(rates[block]))
    labels = [_cut(e.name, 1 + (len(blocks[_cut(e.name, 1)]) > 1)) for e in entries]
    if len(set(labels)) > room:
        labels = [next((a for a in _ancestors(x) if len(rates[a]) == 1), x) for x in labels]
    layers = defaultdict(list)
    for label, entry in zip(labels, entries):
        layers[label].append(entry)
    return dict(layers)
