"""Cuts a model's tensors into the layers that a plot labels."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from ..grouping.layers.names import layer_of
from ..grouping.plan import Entry
from ..grouping.tensors import join
from .explanation import lr_of


def _rates(entries: Sequence[Entry]) -> dict[str, set[float | None]]:
    """Return the rates found under each module. None stands for frozen."""
    found = defaultdict(set)
    for entry in entries:
        for path in _ancestors(entry.name):
            found[path].add(None if entry.frozen else lr_of(entry))
    return found


def _ancestors(name: str) -> list[str]:
    return list(itertools.accumulate(name.split('.'), join))


def by_layer(entries: Sequence[Entry], room: int) -> dict[str, list[Entry]]:
    """A numbered module is a layer, unless it is a stage whose blocks have rates of their own.

    If that makes more layers than there is `room` for, a module with a single rate is one layer.
    """
    rates = _rates(entries)
    blocks = defaultdict(set)
    for entry in entries:
        if (block := layer_of(entry.name)) != (stage := layer_of(entry.name, whole_stages=True)):
            blocks[stage].add(frozenset(rates[block]))
    labels = []
    for entry in entries:
        stage = layer_of(entry.name, whole_stages=True)
        labels.append(layer_of(entry.name) if len(blocks[stage]) > 1 else stage)
    if len(set(labels)) > room:
        labels = [next((a for a in _ancestors(x) if len(rates[a]) == 1), x) for x in labels]
    layers = defaultdict(list)
    for label, entry in zip(labels, entries):
        layers[label].append(entry)
    return dict(layers)
