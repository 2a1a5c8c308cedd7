"""Trains while the lr rises, and records the loss."""

import contextlib
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.dist import all_reduce, is_main_process
from mmengine.hooks import Hook
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import Runner
from rich.console import Console
from rich.progress import Progress

from ...checks import ConfigError, some, unknown
from ...grouping.plan import Entry
from ...update.controller import Controller
from ...update.guard import Guard
from ...update.wrappers import named_wrappers, real_groups
from .suggestion import Curve, has_diverged

# Hooks that set the lr, write files, or end a run. Others stay, since a model may need them.
_LEFT_OUT = {
    *('ParamSchedulerHook', 'CheckpointHook', 'LoggerHook', 'ProfilerHook', 'EMAHook'),
    *('EarlyStoppingHook', 'CheckInvalidLossHook'),
}
_BAD_IN_A_ROW = 10  # this many non-finite losses in a row mean divergence, and not bad batches


class _Finished(Exception):
    """Ends the training loop, which has no other way to stop inside an epoch."""


def _entries(wrapper: BaseOptimWrapper) -> list[Entry]:
    """Return the plan's entries. Other projects' constructors have none."""
    return wrapper.plan.entries if hasattr(wrapper, 'plan') else []


def _groups_that_follow_base_lr(wrapper: BaseOptimWrapper) -> list[dict]:
    """Leave out the groups to which a rule gives an absolute lr."""
    entries = _entries(wrapper)
    fixed = {e.name for e in entries if any(effect.lr is not None for effect in e.effects)}
    return [g for g in real_groups(wrapper) if fixed.isdisjoint(g.get('param_names', ()))]


def _prepare_for_sweep(wrapper: BaseOptimWrapper) -> None:
    controller = Controller.of(wrapper)
    # The lr must also suit the tensors that `freeze_until` would release later.
    controller.clock.update = max((entry.freeze_until for entry in _entries(wrapper)), default=0)
    if isinstance(guard := controller.parts.get('guard'), Guard):
        # The guard still skips a bad batch. It must neither hide spikes nor end the sweep.
        guard.spike_sigmas, guard.max_in_a_row = None, sys.maxsize


def _mean_over_ranks(outputs: Mapping[str, Any]) -> float:
    """Return the loss of a `train_step`. It is the same on all ranks, so they stop together."""
    keys = ['loss'] if 'loss' in outputs else [key for key in outputs if 'loss' in key]
    if not keys:
        raise ConfigError(f"The model's train_step returns no loss, only: {some(outputs)}.")
    loss = torch.tensor(sum(torch.as_tensor(outputs[key]).item() for key in keys))
    all_reduce(loss, 'mean')
    return loss.item()


class Sweep(Hook):
    """Takes one update at each base lr, until they run out or the loss diverges.

    Args:
        lrs: The values of `optimizer.lr` to try, in order.
        built_lr: The `optimizer.lr` that the optimizer is built with.
        name: Which optimizer to sweep, or '' if there is only one.
    """

    priority = 'LOWEST'  # so that no other hook sets the lr after it

    def __init__(self, lrs: Sequence[float], built_lr: float, name: str) -> None:
        self.lrs, self.built_lr, self.name = lrs, built_lr, name
        self._losses: list[float] = []
        self._batch_losses: list[float] = []
        self._bad_in_a_row = 0
        # The bar has no thread to refresh it, since data workers are forked while it is shown.
        self._progress = Progress(
            console=Console(stderr=True), auto_refresh=False, disable=not is_main_process()
        )
        self._bar = self._progress.add_task('', total=len(lrs))

    def run(self, runner: Runner) -> Curve:
        """Sweep in place of training. The runner's model is of no use afterwards."""
        runner.hooks[:] = [
            hook
            for hook in runner.hooks
            if _LEFT_OUT.isdisjoint(cls.__name__ for cls in type(hook).__mro__)
        ]
        runner.register_hook(self)
        with self._progress, contextlib.suppress(_Finished):
            runner.train()
        done = len(self._losses)
        return Curve(self.lrs[:done], self._losses, diverged=done < len(self.lrs))

    def before_train(self, runner: Runner) -> None:
        wrappers = named_wrappers(runner.optim_wrapper)
        if self.name not in wrappers:
            raise unknown('optimizer', self.name, wrappers)
        wrapper = wrappers[self.name]
        self._accumulation = Controller.of(wrapper).clock.accumulation
        for member in wrappers.values():
            _prepare_for_sweep(member)
        # By now each group's lr holds its own factors, and that of auto_scale_lr.
        groups = _groups_that_follow_base_lr(wrapper)
        self._factors = [(group, float(group['lr']) / self.built_lr) for group in groups]
        if not groups:
            raise ConfigError('Rules give every tensor an absolute lr, so optimizer.lr is unused.')

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        for group, factor in self._factors:
            group['lr'] = self.lrs[len(self._losses)] * factor

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._batch_losses.append(_mean_over_ranks(outputs or {}))
        if len(self._batch_losses) < self._accumulation:
            return
        loss = sum(self._batch_losses) / self._accumulation
        self._batch_losses.clear()
        if not math.isfinite(loss):  # the same lr is tried again, on the next batch
            self._bad_in_a_row += 1
            if self._bad_in_a_row == _BAD_IN_A_ROW:
                raise _Finished
            return
        self._bad_in_a_row = 0
        self._losses.append(loss)
        latest = f'lr {self.lrs[len(self._losses) - 1]:.1e}  loss {loss:<9.4g}'
        self._progress.update(self._bar, advance=1, description=latest, refresh=True)
        if len(self._losses) == len(self.lrs) or has_diverged(self._losses):
            raise _Finished
