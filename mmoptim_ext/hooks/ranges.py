"""Logs the least and greatest lr and decay. MMEngine logs only group 0's."""

import math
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

    def current(self) -> float:
        return _Significant(super().current())


def value_ranges(wrapper: BaseOptimWrapper) -> dict[str, float]:
    groups = real_groups(wrapper)
    rates = [float(group['lr']) for group in groups]
    decays = [float(group.get('weight_decay', 0)) for group in groups]
    ranges = dict(lr_min=min(rates), lr_max=max(rates), wd_min=min(decays), wd_max=max(decays))
    # MMEngine's base-lr group misses auto_scale_lr, so a real group is asked where one can say.
    scaled = [group for group in groups if group.get('lr_scale')]
    if scaled:
        group = min(scaled, key=lambda g: ('group_name' in g, abs(g['lr_scale'] - 1)))
        return {'base_lr': float(group['lr']) / group['lr_scale'], **ranges}
    return {'base_lr': float(wrapper.param_groups[-1]['lr']), **ranges}


def log_ranges(runner: Runner) -> None:
    """Call this before an iteration, so that the values are those that it uses."""
    scalars = runner.message_hub.log_scalars
    for name, wrapper in named_wrappers(runner.optim_wrapper).items():
        prefix = f'train/{name}.' if name else 'train/'
        for key, value in value_ranges(wrapper).items():
            # Not through update_scalar, which would put our class into checkpoints.
            history = scalars.get(prefix + key)
            if history is None:
                history = scalars[prefix + key] = _Unsmoothed(max_length=_HISTORY)
            if isinstance(history, _Unsmoothed):
                if history.iteration != runner.iter:  # several hooks may call this
                    history.iteration = runner.iter
                    history.update(value)
            elif not math.isclose(history.current(), value):  # MMEngine's own base_lr
                history.update(value)


class RangesHook(Hook):
    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        log_ranges(runner)
