"""Compares what two configs do to each tensor."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..checks import some
from ..registry import class_name
from . import schedule
from .explanation import Explanation, Member, plain
from .run import (
    ASSUMED_NOTE,
    accumulation,
    measure_run,
    names_not_simulated,
    not_simulated,
    schedule_settings,
)

# One formula, worked out in another order, differs in its last digits.
_TOLERANCE = 1e-9
_CURVE_TOLERANCE = 1e-6  # MMEngine's schedulers are recursive, so their rounding adds up
# Of a wrapper's keys, these make the groups, which are compared tensor by tensor.
_GROUP_KEYS = ('type', 'constructor', 'optimizer', 'paramwise_cfg', '_scope_', 'use_fsdp')
_DEFAULTS = dict(loss_scale='dynamic', type='norm', norm_type=2, error_if_nonfinite=False)
_PRECISIONS = dict(OptimWrapper=None, AmpOptimWrapper='mixed', AutocastOptimWrapper='mixed')
# These shape a run too, but two spellings of one of them may well mean the same.
_OTHER_KEYS = (
    *('model', 'data_preprocessor', 'train_dataloader', 'load_from', 'randomness'),
    *('default_hooks', 'custom_hooks', 'runner_type', 'model_wrapper_cfg', 'sync_bn'),
)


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


def _without_defaults(cfg: Any) -> Any:
    if not isinstance(cfg, Mapping):
        return 'None' if cfg is None else cfg  # `loss_scale=None` is not its absence
    return {k: _without_defaults(v) for k, v in cfg.items() if v != _DEFAULTS.get(k)}


def _shared_settings(explanation: Explanation, member: Member) -> dict[str, Any]:
    """Return what decides the updates of all of an optimizer's tensors, beside their groups."""
    cfg = explanation.cfg.to_dict()
    wrapper = cfg['optim_wrapper']
    if 'optimizer' not in wrapper:  # a constructor may number its keys, as in `generator_0`
        keys = [k for k, v in wrapper.items() if isinstance(v, dict) and member.name.startswith(k)]
        wrapper = wrapper[max(keys, key=len)] if keys else wrapper
    kind = class_name(wrapper.get('type', 'OptimWrapper'))
    return _without_defaults(
        {
            **{key: value for key, value in wrapper.items() if key not in _GROUP_KEYS},
            'optim_wrapper key': member.name or None,
            'precision': _PRECISIONS.get(kind, kind),
            'accumulative_counts': accumulation(explanation, member),
            'auto_scale_lr': explanation.auto_scale_lr,
            'strategy': cfg.get('strategy'),
            'schedulers not run': not_simulated(explanation, member) or None,
        }
    )


def _settings(explanation: Explanation) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for member in explanation.members:
        shared = _shared_settings(explanation, member)
        for entry in member.plan.entries:
            # A tensor in several optimizers has the later ones' settings under their names.
            prefix = f'{member.name}.' if entry.name in found else ''
            settings = member.settings(entry) | ({} if entry.frozen else shared)
            own = found.setdefault(entry.name, {'present': True})
            own.update({prefix + key: plain(value) for key, value in settings.items()})
    return found


def _changes(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    changes = {key: (a.get(key), b.get(key)) for key in a | b if not _same(a.get(key), b.get(key))}
    for key in ('present', 'frozen'):  # if either differs, the other settings do not matter
        if key in changes:
            return {key: changes[key]}
    if 'optimizer' in changes:  # leave out the options that only one of the two optimizers has
        return {key: pair for key, pair in changes.items() if key in a and key in b}
    return changes


def _columns(explanation: Explanation) -> dict[str, tuple[schedule.Curves, int]]:
    return {
        entry.name: (curves, column)
        for member, curves in zip(explanation.members, schedule.simulate(explanation))
        for column, group in enumerate(member.plan.groups())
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
    for key in a.values | b.values:
        first, second = a.of(key)[:, column_a], b.of(key)[:, column_b]
        gap = np.abs(first - second)
        row = gap.argmax()
        if gap[row] > _CURVE_TOLERANCE * np.abs(first).max():
            changes[f'{key} at iteration {a.iterations[row]}'] = first[row], second[row]
    return changes


def _not_compared(first: Explanation, second: Explanation) -> list[str]:
    a, b = first.cfg.to_dict(), second.cfg.to_dict()
    found = []
    if keys := [
        key for key in _OTHER_KEYS if plain(a.get(key) or None) != plain(b.get(key) or None)
    ]:
        found.append(f'Not compared, and spelt differently: {", ".join(keys)}.')
    if names := names_not_simulated(first) | names_not_simulated(second):
        found.append(
            f'Not compared: the values that {some(sorted(names))} will set. A hook that picks '
            'groups by position may reach other tensors under another constructor.'
        )
    return found


def compare(first: Explanation, second: Explanation) -> list[Difference]:
    """Compare the start values and then, if the configs spell them differently, the schedules.

    What could not be compared is added to the notes of `first`.
    """
    a, b = _settings(first), _settings(second)
    absent = {'present': False}
    changes = {name: _changes(a.get(name, absent), b.get(name, absent)) for name in a | b}
    first.notes += _not_compared(first, second)
    if schedule_settings(first) != schedule_settings(second):
        runs = [run for run in map(measure_run, (first, second)) if run]
        length = max((run.epoch_length for run in runs), default=None)  # the same for both
        if any(run.assumed for run in runs):
            first.notes.append(ASSUMED_NOTE)
        copies = [dataclasses.replace(e, iters_per_epoch=length, notes=[]) for e in (first, second)]
        columns_a, columns_b = map(_columns, copies)
        if not (columns_a and columns_b):
            reasons = dict.fromkeys(note for copy in copies for note in copy.notes)
            first.warnings.append(' '.join(['The schedules were not compared.', *reasons]))
        for name in columns_a.keys() & columns_b.keys():
            changes[name] = changes[name] or _curve_changes(*columns_a[name], *columns_b[name])
    return [Difference(name, found) for name, found in changes.items() if found]
