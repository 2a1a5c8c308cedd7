"""The lr and weight-decay schedulers."""

from collections.abc import Sequence
from typing import Any

from mmengine.optim import BaseOptimWrapper
from mmengine.optim.scheduler.param_scheduler import INF
from mmengine.registry import PARAM_SCHEDULERS
from torch.optim import Optimizer

from ..checks import ConfigError, count, number
from ..logs import warn
from ..registry import register
from ..runtime.wrappers import real_groups
from .base import ClosedFormScheduler, unit_hint
from .curves import progress_at, warmup_annealing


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
    """

    _lengths = ('warmup',)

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

    def _check(self) -> None:
        super()._check()
        if self.warmup > self.span:
            raise ConfigError(
                f'The warmup ({self.warmup}) is longer than the span from begin to end '
                f'({self.span}).{unit_hint(self.by_epoch)}'
            )
        if self.ends_early() and not self._values([{'initial_lr': 1}], self.span, self.span)[0]:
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

    def _settings(self) -> dict[str, Any]:
        keys = ('warmup', 'warmup_ratio', 'start_ratio', 'end_ratio', 'per_update')
        return super()._settings() | {key: getattr(self, key) for key in keys}

    def _values(self, groups: list[dict[str, Any]], step: int, span: int) -> list[float]:
        factor = warmup_annealing(
            step,
            span,
            curve=self.curve,
            warmup=self._warmup_steps(span),
            start_ratio=self.start_ratio,
            end_ratio=self.end_ratio,
            endpoint=self.endpoint,
        )
        return [group['initial_lr'] * factor for group in groups]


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

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {'final_weight_decay': self.final_weight_decay}

    def _decay_factors(self, groups: list[dict[str, Any]]) -> list[float]:
        """Other constructors record no factor, so it is worked out from the start values."""
        starts = [g.get('initial_weight_decay', 0) for g in real_groups(self.optimizer)]
        # With several groups a wrapper adds a base-lr group, which has the optimizer's own value.
        defaults = getattr(self.optimizer, 'base_param_settings', None) or self.optimizer.defaults
        own = defaults.get('initial_weight_decay', defaults.get('weight_decay'))
        base = own if own and own in starts else max(starts)
        return [
            g.get('weight_decay_scale', g['initial_weight_decay'] / base if base else 1.0)
            for g in groups
        ]

    def _values(self, groups: list[dict[str, Any]], step: int, span: int) -> list[float]:
        to_go = self.curve(progress_at(step, span, self.endpoint))
        finals = [self.final_weight_decay * factor for factor in self._decay_factors(groups)]
        return [f + (g['initial_weight_decay'] - f) * to_go for g, f in zip(groups, finals)]
