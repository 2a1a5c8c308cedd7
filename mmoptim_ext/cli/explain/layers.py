"""Cuts a model's tensors into the layers that a plot labels."""

from collections import defaultdict
from collections.abc import Sequence

from ...grouping.plan import Entry
from ...grouping.tensors import ancestors, layer_of
from .explanation import lr_of


def _rates(entries: Sequence[Entry]) -> dict[str, set[float | None]]:
    """Return the rates found under each module. None stands for frozen."""
    found = defaultdict(set)
    for entry in entries:
        for path in ancestors(entry.name):
            found[path].add(None if entry.frozen else lr_of(entry))
    return found


def by_layer(entries: Sequence[Entry], room: int) -> dict[str, list[Entry]]:
    """Sort the tensors into layers. A stage is one layer, unless its blocks differ in their lr.

    If there is no `room` for that many, each outermost module with a single lr is one layer.
    """
    rates = _rates(entries)
    places = [(layer_of(e.name, whole_stages=True), layer_of(e.name)) for e in entries]
    block_rates = defaultdict(set)  # by stage
    for stage, block in places:
        if block != stage:
            block_rates[stage].add(frozenset(rates[block]))
    labels = [block if len(block_rates[stage]) > 1 else stage for stage, block in places]
    if len(set(labels)) > room:
        labels = [next((a for a in ancestors(x) if len(rates[a]) == 1), x) for x in labels]
    layers = defaultdict(list)
    for label, entry in zip(labels, entries):
        layers[label].append(entry)
    return dict(layers)
