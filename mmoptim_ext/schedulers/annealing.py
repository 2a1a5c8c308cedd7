"""The lr and weight-decay schedulers."""

import functools
from collections.abc import Sequence
from typing import Any

from mmengine.optim import BaseOptimWrapper
from mmengine.optim.scheduler.param_scheduler import INF
from mmengine.registry import PARAM_SCHEDULERS
from torch.optim import Optimizer

from ..checks import ConfigError, count, flag, number
from ..logs import warn
from ..registry import register
from ..update.wrappers import real_groups
from .base import ClosedFormScheduler, Overwrite, unit_hint
from .cool_down import ORIGIN, CoolDowns
from .curves import progress_at, warmup_annealing
from .windows import stop


@register(PARAM_SCHEDULERS)
class WarmupAnnealingLR(ClosedFormScheduler):
    """A linear warm-up, then `curve`. Every group's start lr is scaled by the same factor.

    Args:
        curve: A name in CURVES, `dict(type=...)`, or a function of progress.
        warmup: Steps of warm-up, in the unit of `begin` and `end`.
        warmup_ratio: The same, as a share of the span.
        start_ratio: The factor at the first step of the warm-up.
        end_ratio: The factor where the curve ends.
        endpoint: Whether the last step lands on the end value, or the one after it.
        groups: Names that rules gave to groups. By default, all with no schedule of their own.
        per_update: Count optimizer updates, not iterations.
        from_present: Start the curve from the lr that each group has at `begin`, and end the
            schedules that set it until then. On a resume after `begin`, a curve that the saved
            run was not following starts at the checkpoint's step.
    """

    _lengths = ('warmup',)
    _has_started = False

    def __init__(
        self,
        optimizer: BaseOptimWrapper | Optimizer,
        *,
        curve: Any = 'cosine',
        warmup: int = 0,
        warmup_ratio: float | None = None,
        start_ratio: float = 0.0,
        end_ratio: float = 0.0,
        endpoint: bool = False,
        groups: str | Sequence[str] | None = None,
        per_update: bool = False,
        begin: int = 0,
        end: int = INF,
        last_step: int = -1,
        by_epoch: bool = True,
        verbose: bool = False,
        from_present: bool = False,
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
        super().__init__(
            optimizer,
            'lr',
            curve=curve,
            endpoint=endpoint,
            groups=groups,
            per_update=per_update,
            begin=begin,
            end=end,
            last_step=last_step,
            by_epoch=by_epoch,
            verbose=verbose,
        )

    def _register(self) -> None:
        super()._register()
        if self.from_present:
            self.controller.add(CoolDowns())

    def _check(self) -> None:
        super()._check()
        if self.warmup > self.span:
            raise ConfigError(
                f'The warmup ({self.warmup}) is longer than the span from begin to end '
                f'({self.span}).{unit_hint(self.by_epoch)}'
            )
        if self.ends_early() and not self._factor(self.span, self.span):
            warn(
                f'WarmupAnnealingLR reaches lr 0 at step {self.end}, and the run goes on after it.'
            )
        if self.by_epoch and self._warmup_steps(self.span) and not self.start_ratio:
            warn(
                'WarmupAnnealingLR counts epochs, so the whole first epoch has lr 0. Add '
                'convert_to_iter_based=True, or a start_ratio.'
            )

    def _warmup_steps(self, span: int) -> int:
        return self.warmup or round(self.warmup_ratio * span)

    def _saved_settings(self) -> dict[str, Any]:
        keys = ('warmup', 'warmup_ratio', 'start_ratio', 'end_ratio', 'per_update', 'from_present')
        return super()._saved_settings() | {key: getattr(self, key) for key in keys}

    def _factor(self, step: int, span: int) -> float:
        return warmup_annealing(
            step,
            span,
            curve=self.curve,
            warmup=self._warmup_steps(span),
            start_ratio=self.start_ratio,
            end_ratio=self.end_ratio,
            endpoint=self.endpoint,
        )

    def _values(self, groups: list[dict[str, Any]], step: int, span: int) -> list[float]:
        if self.from_present:
            return [self._from_origin(group, step, span) for group in groups]
        factor = self._factor(step, span)
        return [group['initial_lr'] * factor for group in groups]

    # The rest serves `from_present`.

    def _from_origin(self, group: dict[str, Any], step: int, span: int) -> float:
        """Follow the curve from the step and the lr at which this group's cool-down started."""
        is_set_up = self._has_started or self.has_loaded_state
        if not is_set_up or not self._has_origin(group) or step < group[ORIGIN]['step']:
            return group['lr']
        origin = group[ORIGIN]
        # If the config's lr was edited during the cool-down, the curve is scaled with it.
        scale = group['initial_lr'] / origin['initial_lr'] if origin['initial_lr'] else 1.0
        return origin['lr'] * scale * self._factor(step - origin['step'], span - origin['step'])

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Tells this curve from any other. An edited one starts again from the present lr."""
        return repr(self._saved_settings())

    def _has_origin(self, group: dict[str, Any]) -> bool:
        return (group.get(ORIGIN) or {}).get('schedule') == self._fingerprint

    def lacks_origin(self, group: dict[str, Any]) -> bool:
        return 0 <= self.position < self.span and not self._has_origin(group)

    def is_in_charge(self) -> bool:
        """Has it begun, or is there no schedule to set the lr until it does?"""
        return self.position >= 0 or not self.predecessors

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
        curve, endpoint, groups, per_update: As for `WarmupAnnealingLR`.
    """

    def __init__(
        self,
        optimizer: BaseOptimWrapper | Optimizer,
        final_weight_decay: float,
        *,
        curve: Any = 'cosine',
        endpoint: bool = False,
        groups: str | Sequence[str] | None = None,
        per_update: bool = False,
        begin: int = 0,
        end: int = INF,
        last_step: int = -1,
        by_epoch: bool = True,
        verbose: bool = False,
    ) -> None:
        self.final_weight_decay = number('final_weight_decay', final_weight_decay)
        super().__init__(
            optimizer,
            'weight_decay',
            curve=curve,
            endpoint=endpoint,
            groups=groups,
            per_update=per_update,
            begin=begin,
            end=end,
            last_step=last_step,
            by_epoch=by_epoch,
            verbose=verbose,
        )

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
