"""The lr and weight-decay schedulers."""

import functools
from typing import Any

from mmengine.optim import BaseOptimWrapper
from mmengine.registry import PARAM_SCHEDULERS
from torch.optim import Optimizer

from ..checks import ConfigError, count, flag, number
from ..registry import register
from ..update.wrappers import real_groups
from .base import ClosedFormScheduler, Overwrite, unit_hint
from .curves import progress_at
from .owner import ORIGIN
from .windows import stop


@register(PARAM_SCHEDULERS)
class WarmupAnnealingLR(ClosedFormScheduler):
    """A linear warm-up, then `curve`. Every group's start lr is scaled by the same factor.

    Args:
        warmup: Steps of warm-up, in the unit of `begin` and `end`.
        warmup_ratio: The same, as a share of the span.
        start_ratio: The factor at the first step of the warm-up.
        end_ratio: The factor where the curve ends.
        start_lr, end_lr: In place of those factors, one lr for all groups, as in timm.
        warmup_prefix: False lets the curve start at `begin`, hidden by the warm-up, as in timm.
        from_present: Start the curve from the lr that each group has at `begin`, and end the
            schedules that set it until then. On a resume after `begin`, a curve that the saved
            run was not following starts at the checkpoint's step.
        **shared: `curve`, `endpoint`, `groups`, `per_update`, and MMEngine's `begin`, `end` and
            `by_epoch`; see `ClosedFormScheduler`.
    """

    _lengths = ('warmup',)
    _has_started = False

    def __init__(
        self,
        optimizer: BaseOptimWrapper | Optimizer,
        *,
        warmup: int = 0,
        warmup_ratio: float | None = None,
        start_ratio: float = 0.0,
        end_ratio: float = 0.0,
        start_lr: float | None = None,
        end_lr: float | None = None,
        warmup_prefix: bool = True,
        from_present: bool = False,
        **shared: Any,
    ) -> None:
        if not number('warmup', warmup).is_integer():
            raise ConfigError(
                f'warmup must be a whole number of steps, not {warmup}. For a share of the run use '
                'warmup_ratio; for part of an epoch add convert_to_iter_based=True.'
            )
        self.warmup = count('warmup', warmup)
        self.warmup_ratio = number('warmup_ratio', warmup_ratio or 0, at_most=1)
        if self.warmup and self.warmup_ratio:
            raise ConfigError('Give warmup or warmup_ratio, not both.')
        self.from_present = flag('from_present', from_present)
        if self.from_present and (self.warmup or self.warmup_ratio):
            raise ConfigError(
                'from_present=True starts from the present lr, so it takes no warm-up. Set warmup '
                'and warmup_ratio to 0, or give the warm-up to a schedule before this one.'
            )
        self.start_ratio = number('start_ratio', start_ratio, at_most=1)
        self.end_ratio = number('end_ratio', end_ratio, at_most=1)
        self.start_lr = number('start_lr', start_lr or 0)
        self.end_lr = number('end_lr', end_lr or 0)
        if (self.start_lr and self.start_ratio) or (self.end_lr and self.end_ratio):
            raise ConfigError('Give start_lr or start_ratio, and end_lr or end_ratio, not both.')
        self.warmup_prefix = flag('warmup_prefix', warmup_prefix)
        super().__init__(optimizer, 'lr', **shared)

    def _check(self) -> None:
        super()._check()
        if self.warmup > self.span:
            raise ConfigError(
                f'The warmup ({self.warmup}) is longer than the span from begin to end '
                f'({self.span}).{unit_hint(self.by_epoch)}'
            )
        clock = self.controller.clock
        has_long_steps = self.by_epoch and (clock.epoch_length or 1) > 1
        starts_at_zero = self._warmup_steps(self.span) and not self.value(1.0, 0, self.span)
        if has_long_steps and starts_at_zero and clock.iteration <= self.window()[0]:
            raise ConfigError(
                'WarmupAnnealingLR counts epochs, so its warm-up would spend a whole one at lr 0. '
                'Add convert_to_iter_based=True, which changes the lr at every iteration.'
            )

    def is_constant(self) -> bool:
        return super().is_constant() and not self._warmup_steps(self.span)

    def _warmup_steps(self, span: int) -> int:
        return self.warmup or round(self.warmup_ratio * span)

    def _saved_settings(self) -> dict[str, Any]:
        keys = ('warmup', 'warmup_ratio', 'start_ratio', 'end_ratio', 'per_update', 'from_present')
        # A saved cool-down is recognized by its settings, so these count only if they are used.
        unused = dict(start_lr=0, end_lr=0, warmup_prefix=True)
        used = [key for key, value in unused.items() if getattr(self, key) != value]
        return super()._saved_settings() | {key: getattr(self, key) for key in (*keys, *used)}

    def value(self, peak: float, step: int, span: int) -> float:
        """Return the lr of a group with this peak. A peak of 0 stays 0."""
        warmup = self._warmup_steps(span)
        if not peak or step >= warmup == span:  # a span that is all warm-up ends at the peak
            return peak
        if step < warmup:
            first = self.start_ratio or self.start_lr / peak
            return peak * (first + (1 - first) * step / warmup)
        last = self.end_ratio or self.end_lr / peak
        start = warmup if self.warmup_prefix else 0
        to_go = self.curve(progress_at(step - start, span - start, self.endpoint))
        return peak * (last + (1 - last) * to_go)

    def _values(self, groups: list[dict[str, Any]], step: int, span: int) -> list[float]:
        if self.from_present:
            return [self._from_origin(group, step, span) for group in groups]
        return [self.value(group['initial_lr'], step, span) for group in groups]

    # The rest serves `from_present`.

    def _from_origin(self, group: dict[str, Any], step: int, span: int) -> float:
        """Follow the curve from the step and the lr at which this group's cool-down started."""
        is_set_up = self._has_started or self.has_loaded_state
        if not is_set_up or not self._has_origin(group) or step < group[ORIGIN]['step']:
            return group['lr']
        origin = group[ORIGIN]
        # If the config's lr was edited during the cool-down, the curve is scaled with it.
        scale = group['initial_lr'] / origin['initial_lr'] if origin['initial_lr'] else 1.0
        return self.value(origin['lr'] * scale, step - origin['step'], span - origin['step'])

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Identifies this curve. An edited one starts again from the present lr."""
        return repr(self._saved_settings())

    def _has_origin(self, group: dict[str, Any]) -> bool:
        return (group.get(ORIGIN) or {}).get('schedule') == self._fingerprint

    def lacks_origin(self, group: dict[str, Any]) -> bool:
        return 0 <= self.position < self.span and not self._has_origin(group)

    def start(self) -> None:
        if self.from_present and not self._has_started and not self.has_loaded_state:
            for group in filter(self._has_origin, self.own_groups().values()):
                del group[ORIGIN]  # a plain loop has run the same cool-down before
        self._has_started = True
        super().start()

    def apply(self, overwrite: Overwrite) -> None:
        if self.from_present and self._has_started and self.position >= 0:
            for scheduler in self.predecessors:
                stop(scheduler)
            for group in filter(self.lacks_origin, self.own_groups().values()):
                rates = dict(lr=group['lr'], initial_lr=group.get('initial_lr', group['lr']))
                group[ORIGIN] = dict(schedule=self._fingerprint, step=self.position, **rates)
        super().apply(overwrite)


@register(PARAM_SCHEDULERS)
class AnnealingWeightDecay(ClosedFormScheduler):
    """Takes each group's decay to `final_weight_decay` times its decay factor, so 0 stays 0.

    Args:
        final_weight_decay: Where a group with the optimizer's own decay ends.
        **shared: As for `WarmupAnnealingLR`.
    """

    def __init__(
        self, optimizer: BaseOptimWrapper | Optimizer, final_weight_decay: float, **shared: Any
    ) -> None:
        self.final_weight_decay = number('final_weight_decay', final_weight_decay)
        super().__init__(optimizer, 'weight_decay', **shared)

    def _saved_settings(self) -> dict[str, Any]:
        return super()._saved_settings() | {'final_weight_decay': self.final_weight_decay}

    def _decay_factors(self, groups: list[dict[str, Any]]) -> list[float]:
        """Other constructors record no factor, so it is worked out from the start values."""
        starts = [g.get('initial_weight_decay', 0) for g in real_groups(self.optimizer)]
        # With several groups a wrapper adds a base-lr group, which has the optimizer's own value.
        defaults = getattr(self.optimizer, 'base_param_settings', None) or self.optimizer.defaults
        own = defaults.get('initial_weight_decay', defaults.get('weight_decay'))
        base = own if own and own in starts else max(starts)
        inferred = [group['initial_weight_decay'] / base if base else 1.0 for group in groups]
        return [group.get('weight_decay_scale', other) for group, other in zip(groups, inferred)]

    def _values(self, groups: list[dict[str, Any]], step: int, span: int) -> list[float]:
        to_go = self.curve(progress_at(step, span, self.endpoint))
        finals = [self.final_weight_decay * factor for factor in self._decay_factors(groups)]
        starts = [group['initial_weight_decay'] for group in groups]
        return [final + (start - final) * to_go for start, final in zip(starts, finals)]
