"""Compares what two configs do to each tensor."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine.hooks import ParamSchedulerHook

from ...checks import ConfigError, some
from ...registry import class_name
from . import schedule
from .explanation import ASSUMED_NOTE, Explanation, Member, jsonable

#: The settings of one tensor that differ, each as the first and as the second config has it.
Changes = dict[str, tuple[Any, Any]]

# One formula, worked out in another order, differs in its last digits.
_TOLERANCE = 1e-9
_CURVE_TOLERANCE = 1e-6  # MMEngine's schedulers are recursive, so their rounding adds up
# These keys of a wrapper only make its groups, and the groups are compared tensor by tensor.
_GROUP_KEYS = ('type', 'constructor', 'optimizer', 'paramwise_cfg', '_scope_', 'use_fsdp')
_DEFAULTS = dict(loss_scale='dynamic', type='norm', norm_type=2, error_if_nonfinite=False)
_PRECISIONS = dict(OptimWrapper=None, AmpOptimWrapper='mixed', AutocastOptimWrapper='mixed')
# These keys matter too, but we cannot tell whether two spellings of one mean the same.
_OTHER_KEYS = (
    *('model', 'data_preprocessor', 'train_dataloader', 'load_from', 'randomness'),
    *('default_hooks', 'custom_hooks', 'runner_type', 'model_wrapper_cfg', 'sync_bn'),
)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    return a == b


def _without_defaults(cfg: Any) -> Any:
    if not isinstance(cfg, Mapping):
        return 'None' if cfg is None else cfg  # `loss_scale=None` differs from leaving it out
    return {k: _without_defaults(v) for k, v in cfg.items() if v != _DEFAULTS.get(k)}


def _shared_settings(explanation: Explanation, member: Member) -> dict[str, Any]:
    """Return the settings that all of an optimizer's tensors share, such as `clip_grad`."""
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
            'accumulative_counts': member.accumulation,
            'auto_scale_lr': explanation.auto_scale_lr,
            'strategy': cfg.get('strategy'),
            'schedulers not run': explanation.not_simulated(member) or None,
        }
    )


def _settings_by_tensor(explanation: Explanation) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for member in explanation.members:
        shared = _shared_settings(explanation, member)
        for entry in member.plan.entries:
            # A tensor in several optimizers has the later ones' settings under their names.
            prefix = f'{member.name}.' if entry.name in found else ''
            settings = member.settings(entry) | ({} if entry.frozen else shared)
            own = found.setdefault(entry.name, {'present': True})
            own.update({prefix + key: jsonable(value) for key, value in settings.items()})
    return found


def _changes(a: dict[str, Any], b: dict[str, Any]) -> Changes:
    changes = {key: (a.get(key), b.get(key)) for key in a | b if not _same(a.get(key), b.get(key))}
    for key in ('present', 'frozen'):  # if either differs, the other settings do not matter
        if key in changes:
            return {key: changes[key]}
    if 'optimizer' in changes:  # leave out the options that only one of the two optimizers has
        return {key: pair for key, pair in changes.items() if key in a and key in b}
    return changes


def _schedule_inputs(explanation: Explanation) -> list:
    """Return all that the curves depend on but the start values. Equal inputs need no replay."""
    members, train = explanation.members, explanation.cfg.get('train_cfg') or {}
    cfgs, is_stepped = explanation.schedules(), bool(explanation.hooks_of(ParamSchedulerHook))
    inputs = [cfgs, is_stepped, train.get('max_epochs'), train.get('max_iters')]
    inputs += [member.schedulers for member in members]
    if any(cfg.get('per_update') for cfg in cfgs):
        inputs.append([member.accumulation for member in members])
    if any('groups' in cfg or 'final_weight_decay' in cfg for cfg in cfgs):
        inputs.append({e.name: (e.group, e.weight_decay_scale) for _, e in explanation.tensors()})
    if any(isinstance(cfg.get('eta_max'), list | tuple) for cfg in cfgs):  # it goes by position
        inputs.append([[entry.name for entry in group] for _, group in explanation.groups()])
    return inputs


def _columns(explanation: Explanation) -> dict[str, tuple[schedule.Curves, int]]:
    """Return, by tensor name, its optimizer's curves and its group's column in them."""
    return {
        entry.name: (curves, column)
        for member, curves in zip(explanation.members, schedule.simulate(explanation))
        for column, group in enumerate(member.plan.groups())
        for entry in group
        if curves is not None
    }


def _curve_changes(a: schedule.Curves, column_a: int, b: schedule.Curves, column_b: int) -> Changes:
    if a.duration.iterations != b.duration.iterations:
        unit = 'epochs' if a.duration.epochs and b.duration.epochs else 'iterations'
        return {unit: (getattr(a.duration, unit), getattr(b.duration, unit))}
    changes = {}
    for key in a.values | b.values:
        first, second = a.of(key)[:, column_a], b.of(key)[:, column_b]
        gap = np.abs(first - second)
        row = gap.argmax()
        if gap[row] > _CURVE_TOLERANCE * np.abs(first).max():
            changes[f'{key} at iteration {a.iterations[row]}'] = first[row], second[row]
    return changes


def _note_what_is_not_compared(first: Explanation, second: Explanation) -> None:
    a, b = first.cfg.to_dict(), second.cfg.to_dict()
    if keys := [k for k in _OTHER_KEYS if jsonable(a.get(k) or None) != jsonable(b.get(k) or None)]:
        first.notes.append(f'Not compared, and spelt differently: {", ".join(keys)}.')
    left_out = first.not_simulated(*first.members) + second.not_simulated(*second.members)
    if names := sorted({cfg['type'] for cfg in left_out}):
        first.notes.append(
            f'Not compared: the values that {some(names)} will set. A hook that picks groups by '
            'position may reach other tensors under another constructor.'
        )


def _asks_for_ours(explanation: Explanation) -> bool:
    cfg = explanation.cfg
    return 'mmoptim_ext' in repr([cfg.get('custom_imports'), cfg.optim_wrapper.get('constructor')])


def _refuse_our_class_in_their_place(old: Explanation, new: Explanation) -> None:
    """A config that does not import this package must get its constructor from a train script."""
    name = old.cfg.optim_wrapper.get('constructor')
    if old.constructor == f'mmoptim_ext.{name}' and _asks_for_ours(new) and not _asks_for_ours(old):
        raise ConfigError(
            f'{old.path} does not import mmoptim_ext, so {name!r} is probably a class that its '
            f"train script registers. Name that one in full, as in constructor='my_module.{name}', "
            f'or write {old.constructor!r} for ours.'
        )


def compare(first: Explanation, second: Explanation) -> dict[str, Changes]:
    """Return the tensors that differ, by their start values or else by their schedules.

    What could not be compared is added to the notes of `first`.
    """
    _refuse_our_class_in_their_place(first, second)
    _refuse_our_class_in_their_place(second, first)
    a, b = _settings_by_tensor(first), _settings_by_tensor(second)
    absent = {'present': False}
    changes = {name: _changes(a.get(name, absent), b.get(name, absent)) for name in a | b}
    _note_what_is_not_compared(first, second)
    if _schedule_inputs(first) != _schedule_inputs(second):
        durations = list(filter(None, (first.duration(), second.duration())))
        if any(duration.assumed for duration in durations):
            first.notes.append(ASSUMED_NOTE)
        # Both are replayed with one length of an epoch, so that their iterations match.
        length = max((duration.epoch_length for duration in durations), default=None)
        copies = [dataclasses.replace(e, iters_per_epoch=length, notes=[]) for e in (first, second)]
        columns_a, columns_b = map(_columns, copies)
        if not (columns_a and columns_b):
            reasons = dict.fromkeys(note for copy in copies for note in copy.notes)
            first.warnings.append(' '.join(['The schedules were not compared.', *reasons]))
        for name in columns_a.keys() & columns_b.keys():
            changes[name] = changes[name] or _curve_changes(*columns_a[name], *columns_b[name])
    return {name: found for name, found in changes.items() if found}
