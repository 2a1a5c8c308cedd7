"""SparK's schedule as a single hook."""

import math
from typing import Any

from mmengine.hooks import ParamSchedulerHook
from mmengine.optim import BaseOptimWrapper
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ..checks import ConfigError, number
from ..registry import register
from ..schedulers.annealing import AnnealingWeightDecay, WarmupAnnealingLR
from ..schedulers.base import ClosedFormScheduler
from ..schedulers.owner import Schedules
from ..update.controller import Controller
from ..update.wrappers import has_epochs, named_wrappers
from .ranges import log_ranges


@register(HOOKS)
class LrWdAnnealingHook(ParamSchedulerHook):
    """Warms up and anneals the lr over the whole run, and the weight decay if it has a final value.

    The values follow from the iteration alone, so a resume is exact. The defaults are SparK's.

    Args:
        warmup_iters: The length of the warm-up in iterations.
        warmup_epochs: The same in epochs. Give at most one of the two.
        final_weight_decay: The weight decay at the end of the run. None keeps it constant.
        curve: The shape of the lr's fall, as for `WarmupAnnealingLR`.
        start_ratio: The first lr, as a share of the peak.
        end_ratio: The last lr, as a share of the peak.
        endpoint: True reaches the end values at the last iteration, and False one step later.
    """

    def __init__(
        self,
        warmup_iters: float | None = None,
        warmup_epochs: float | None = None,
        final_weight_decay: float | None = None,
        curve: Any = 'cosine',
        start_ratio: float = 0.005,
        end_ratio: float = 0.001,
        endpoint: bool = True,
    ) -> None:
        if warmup_iters is not None and warmup_epochs is not None:
            raise ConfigError('Give LrWdAnnealingHook warmup_iters or warmup_epochs, not both.')
        self.warmup_iters = number('warmup_iters', warmup_iters or 0)
        if 0 < self.warmup_iters < 1:
            raise ConfigError(f'warmup_iters counts iterations, so {warmup_iters} is too few.')
        self.warmup_epochs = number('warmup_epochs', warmup_epochs or 0)
        self.final_weight_decay = final_weight_decay
        self.lr_arguments = dict(
            curve=curve, start_ratio=start_ratio, end_ratio=end_ratio, endpoint=endpoint
        )
        self.schedulers: list[ClosedFormScheduler] = []
        self.steps_others = True

    def build_schedulers(
        self, wrapper: BaseOptimWrapper, max_iters: int, epoch_length: int | None
    ) -> list[ClosedFormScheduler]:
        """Return the schedulers that this hook stands for, on one optimizer wrapper."""
        if self.warmup_epochs and not epoch_length:
            raise ConfigError('warmup_epochs needs the length of an epoch; use warmup_iters.')
        own = {'lr'} | ({'weight_decay'} if self.final_weight_decay is not None else set())
        for other in Schedules.of(Controller.of(wrapper)).controller.schedulers():
            if getattr(other, 'param_name', None) in own and not getattr(other, 'groups', None):
                raise ConfigError(
                    f'LrWdAnnealingHook and {type(other).__name__} would both set the '
                    f'{other.param_name}. Remove the hook, or that entry of param_scheduler.'
                )
        warmup = round(self.warmup_iters + self.warmup_epochs * (epoch_length or 0))
        span: dict[str, Any] = dict(end=max_iters, by_epoch=False)
        schedulers: list[ClosedFormScheduler] = [
            WarmupAnnealingLR(wrapper, warmup=warmup, **self.lr_arguments, **span)
        ]
        if self.final_weight_decay is not None:
            endpoint = self.lr_arguments['endpoint']
            schedulers.append(
                AnnealingWeightDecay(wrapper, self.final_weight_decay, endpoint=endpoint, **span)
            )
        return schedulers

    def before_train(self, runner: Runner) -> None:
        peers = [hook for hook in runner.hooks if isinstance(hook, ParamSchedulerHook)]
        if sum(isinstance(hook, LrWdAnnealingHook) for hook in peers) > 1:
            raise ConfigError('LrWdAnnealingHook is registered twice.')
        self.steps_others = len(peers) == 1  # else the default hook steps `param_scheduler`
        self.schedulers = []
        loader = runner.train_dataloader
        epoch_length = len(loader) if self.warmup_epochs else None
        is_infinite = type(getattr(loader, 'sampler', None)).__name__ == 'InfiniteSampler'
        if epoch_length and is_infinite and not has_epochs(runner):
            epoch_length = math.ceil(epoch_length / runner.world_size)  # its length ignores ranks
        for wrapper in named_wrappers(runner.optim_wrapper).values():
            self.schedulers += self.build_schedulers(wrapper, runner.max_iters, epoch_length)
        self._seek(runner.iter)

    def _seek(self, iteration: int) -> None:
        for scheduler in self.schedulers:
            scheduler.seek(iteration)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        log_ranges(runner)

    def after_train_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        self._seek(runner.iter + 1)  # RuntimeInfoHook reads the next lr before our next call
        if self.steps_others:
            super().after_train_iter(runner, batch_idx, *args, **kwargs)

    def after_train_epoch(self, runner: Runner) -> None:
        if self.steps_others:
            super().after_train_epoch(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        if self.steps_others:
            super().after_val_epoch(runner, metrics)
