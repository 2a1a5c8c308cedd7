"""Compares what two configs do to each tensor."""

import dataclasses
import math
from typing import Any

import numpy as np

from . import schedule
from .explanation import Explanation, plain

# One formula, worked out in another order, differs in its last digits.
_TOLERANCE = 1e-9
_CURVE_TOLERANCE = 1e-6  # MMEngine's schedulers are recursive, so their rounding adds up


@dataclasses.dataclass(frozen=True)
class Difference:
    """`changes` holds each setting that differs, as the first and the second config have it."""

    name: str
    changes: dict[str, tuple[Any, Any]]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    return a == b


def _settings(explanation: Explanation) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for part, entry in explanation.tensors():
        # A tensor in several optimizers has the later ones' settings under their names.
        prefix = f'{part.name}.' if entry.name in found else ''
        settings = {prefix + key: plain(value) for key, value in part.settings(entry).items()}
        found.setdefault(entry.name, {'present': True}).update(settings)
    return found


def _changes(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    changes = {key: (a.get(key), b.get(key)) for key in a | b if not _same(a.get(key), b.get(key))}
    for key in ('present', 'frozen'):  # either one says it all
        if key in changes:
            return {key: changes[key]}
    if 'optimizer' in changes:  # and so all the options that only one of them has
        return {key: pair for key, pair in changes.items() if key in a and key in b}
    return changes


def _columns(explanation: Explanation) -> dict[str, tuple[schedule.Curves, int]]:
    return {
        entry.name: (curves, column)
        for part, curves in zip(explanation.parts, schedule.simulate(explanation))
        for column, group in enumerate(part.plan.groups())
        for entry in group
        if curves is not None
    }


def _curve_changes(
    a: schedule.Curves, column_a: int, b: schedule.Curves, column_b: int
) -> dict[str, tuple[Any, Any]]:
    if a.run.iterations != b.run.iterations:
        if a.run.epochs and b.run.epochs:
            return {'epochs': (a.run.epochs, b.run.epochs)}
        return {'iterations': (a.run.iterations, b.run.iterations)}
    changes = {}
    for key in ('lr', 'weight_decay'):
        first, second = getattr(a, key)[:, column_a], getattr(b, key)[:, column_b]
        gap = np.abs(first - second)
        row = gap.argmax()
        if gap[row] > _CURVE_TOLERANCE * first.max():
            changes[f'{key} at iteration {a.iterations[row]}'] = first[row], second[row]
    return changes


def compare(first: Explanation, second: Explanation) -> list[Difference]:
    """Compare the start values and then, if the configs spell them differently, the schedules."""
    a, b = _settings(first), _settings(second)
    absent = {'present': False}
    changes = {name: _changes(a.get(name, absent), b.get(name, absent)) for name in a | b}
    if schedule.recipe(first) != schedule.recipe(second):
        runs = [run for run in map(schedule.measure_run, (first, second)) if run]
        length = max((run.epoch_length for run in runs), default=None)  # one clock for both
        if any(run.assumed for run in runs):
            first.notes.append(schedule.ASSUMED_NOTE)
        columns_a, columns_b = (
            _columns(dataclasses.replace(e, iters_per_epoch=length)) for e in (first, second)
        )
        if not (columns_a and columns_b):
            first.warnings.append('The schedules were not compared: a run has no length.')
        for name in columns_a.keys() & columns_b.keys():
            changes[name] = changes[name] or _curve_changes(*columns_a[name], *columns_b[name])
    return [Difference(name, found) for name, found in changes.items() if found]
