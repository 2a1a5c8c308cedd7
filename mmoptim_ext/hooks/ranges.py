"""Logs the least and greatest lr and decay. MMEngine logs only group 0's."""

import math
import re
from collections.abc import Callable
from typing import Any

from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import Runner

from ..runtime.wrappers import named_wrappers, real_groups

_HISTORY = 10_000  # each update copies the whole history


class _Significant(float):
    """The console prints floats with four decimals, which shows an lr of 1e-5 as 0.0000."""

    def __format__(self, spec: str) -> str:
        return super().__format__(spec.replace('f', 'e'))


class _Unsmoothed(HistoryBuffer):
    iteration = -1
    has_changed = False

    def current(self) -> float:
        return _Significant(super().current())


class LogLines:
    """Wraps `get_log_after_iter` of a log processor, to keep some values off the console.

    Attributes:
        hidden: The keys that only the visualizer gets.
        latest: The values of the latest training line.
    """

    def __init__(self, original: Callable[..., tuple[dict, str]]) -> None:
        self.original = original
        self.hidden: list[str] = []
        self.latest: dict[str, Any] = {}

    @classmethod
    def of(cls, runner: Runner) -> 'LogLines':
        processor = runner.log_processor
        if not isinstance(processor.get_log_after_iter, cls):
            processor.get_log_after_iter = cls(processor.get_log_after_iter)
        return processor.get_log_after_iter

    def __call__(self, runner: Runner, batch_idx: int, mode: str) -> tuple[dict, str]:
        values, line = self.original(runner, batch_idx, mode)
        if mode == 'train':
            self.latest = values
            for key in self.hidden:
                line = re.sub(rf' +{re.escape(key)}: \S+', '', line)
        return values, line


def value_ranges(wrapper: BaseOptimWrapper) -> dict[str, float]:
    groups = real_groups(wrapper)
    rates = [float(group['lr']) for group in groups]
    decays = [float(group.get('weight_decay', 0)) for group in groups]
    ranges = dict(lr_min=min(rates), lr_max=max(rates), wd_min=min(decays), wd_max=max(decays))
    # auto_scale_lr leaves out MMEngine's base-lr group, so the base is worked out from a real one.
    scaled = [group for group in groups if group.get('lr_scale')]
    if scaled:
        # A named group may have a scheduler of its own, so prefer one without a name.
        group = min(scaled, key=lambda g: ('group_name' in g, abs(g['lr_scale'] - 1)))
        return {'base_lr': float(group['lr']) / group['lr_scale'], **ranges}
    return {'base_lr': float(wrapper.param_groups[-1]['lr']), **ranges}


def log_ranges(runner: Runner) -> None:
    """Call this before an iteration, so that the values are those that it uses."""
    scalars = runner.message_hub.log_scalars
    hidden = []
    for name, wrapper in named_wrappers(runner.optim_wrapper).items():
        prefix = f'{name}.' if name else ''
        ranges = value_ranges(wrapper)
        for key, value in ranges.items():
            _record(scalars, f'train/{prefix}{key}', value, runner.iter)
        if ranges['lr_min'] == ranges['lr_max']:  # MMEngine's own `lr` says as much
            hidden += [f'{prefix}lr_min', f'{prefix}lr_max']
        for key in f'{prefix}wd_min', f'{prefix}wd_max':
            if not getattr(scalars[f'train/{key}'], 'has_changed', True):
                hidden.append(key)
    LogLines.of(runner).hidden = hidden


def _record(scalars: dict[str, HistoryBuffer], key: str, value: float, iteration: int) -> None:
    if key not in scalars:  # not through update_scalar, which would put our class into checkpoints
        scalars[key] = _Unsmoothed([value], [1], max_length=_HISTORY)
        scalars[key].iteration = iteration
    history = scalars[key]
    is_new = not math.isclose(history.current(), value)
    if not isinstance(history, _Unsmoothed):  # MMEngine's own base_lr
        if is_new:
            history.update(value)
    elif history.iteration != iteration:  # several hooks may call this
        history.iteration = iteration
        history.has_changed |= is_new
        history.update(value)


class RangesHook(Hook):
    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        log_ranges(runner)
