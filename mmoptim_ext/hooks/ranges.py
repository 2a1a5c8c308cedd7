"""Logs the least and greatest lr and decay. MMEngine logs only group 0's."""

import math
from typing import Any

from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import LogProcessor, Runner

from ..update.wrappers import named_wrappers, real_groups


class LogLines:
    """Wraps a log processor's `get_log_after_iter`, and adds the ranges to each training line.

    Attributes:
        ranges: The visualizer gets all of these, and the console those that are `shown`.
        latest: The values of the latest training line.
    """

    def __init__(self, processor: LogProcessor) -> None:
        self.original = processor.get_log_after_iter
        self.prefix = 'train/' if processor.log_with_hierarchy else ''
        self.ranges: dict[str, float] = {}
        self.shown: set[str] = set()
        self.latest: dict[str, Any] = {}

    @classmethod
    def of(cls, runner: Runner) -> 'LogLines':
        processor = runner.log_processor
        if not isinstance(processor.get_log_after_iter, cls):
            processor.get_log_after_iter = cls(processor)
        return processor.get_log_after_iter

    def __call__(self, runner: Runner, batch_idx: int, mode: str) -> tuple[dict, str]:
        values, line = self.original(runner, batch_idx, mode)
        if mode == 'train':
            values |= {self.prefix + key: value for key, value in self.ranges.items()}
            line += ''.join(f'  {k}: {v:.4e}' for k, v in self.ranges.items() if k in self.shown)
            self.latest = values
        return values, line


def _base_lr(wrapper: BaseOptimWrapper) -> float:
    """auto_scale_lr leaves out MMEngine's base-lr group, so work the base out from a real one."""
    if scaled := [group for group in real_groups(wrapper) if group.get('lr_scale')]:
        # A named group may have a scheduler of its own, so prefer one without a name.
        group = min(scaled, key=lambda g: ('group_name' in g, abs(g['lr_scale'] - 1)))
        return float(group['lr']) / group['lr_scale']
    return float(wrapper.param_groups[-1]['lr'])


def log_ranges(runner: Runner) -> None:
    """Call this before an iteration, so that the values are those that it uses."""
    lines, scalars = LogLines.of(runner), runner.message_hub.log_scalars
    for name, wrapper in named_wrappers(runner.optim_wrapper).items():
        prefix, groups = f'{name}.' if name else '', real_groups(wrapper)
        rates = [float(group['lr']) for group in groups]
        decays = [float(group.get('weight_decay', 0)) for group in groups]
        lr_range = {f'{prefix}lr_min': min(rates), f'{prefix}lr_max': max(rates)}
        decay_range = {f'{prefix}wd_min': min(decays), f'{prefix}wd_max': max(decays)}
        # Print an lr that is neither `lr` nor `base_lr`, and a decay once it has changed.
        base_lr = _base_lr(wrapper)
        for key, lr in lr_range.items():
            if not (math.isclose(lr, rates[0]) or math.isclose(lr, base_lr)):
                lines.shown.add(key)
        lines.shown.update(k for k, v in decay_range.items() if lines.ranges.get(k, v) != v)
        lines.ranges |= lr_range | decay_range

        key = f'train/{prefix}base_lr'
        if key not in scalars:  # not through update_scalar, which would put it into checkpoints
            scalars[key] = HistoryBuffer([base_lr], [1], max_length=1)
        if not math.isclose(scalars[key].current(), base_lr):
            scalars[key].update(base_lr)


class RangesHook(Hook):
    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        log_ranges(runner)
