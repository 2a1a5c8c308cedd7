"""Cuts a model's tensors into the layers that a plot labels."""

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


def by_layer(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """A numbered module is a layer, unless it is a stage whose blocks have rates of their own."""
    stages = defaultdict(list)
    for entry in entries:
        stages[_cut(entry.name, 1)].append(entry)
    layers = defaultdict(list)
    for members in stages.values():
        rates = defaultdict(set)
        for entry in members:
            if _cut(entry.name, 2) != _cut(entry.name, 1):
                rates[_cut(entry.name, 2)].add(None if entry.frozen else entry.lr)
        is_stage = len({frozenset(found) for found in rates.values()}) > 1
        for entry in members:
            layers[_cut(entry.name, 1 + is_stage)].append(entry)
    return dict(layers)
