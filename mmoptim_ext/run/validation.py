"""The parts that concern validation: its weights, its workers, early stopping, and a missed one."""

from contextlib import ExitStack
from typing import Any

from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from torch.utils.data import DataLoader

from ..compat.runners import val_interval
from ..schedulers.stock import waits_for_validation
from ..update.modes import Modes, has_modes
from . import ranks
from .data.passes import Pass, Passes
from .handover import controllers
from .part import RunPart

_PATIENCE = ('best_score', 'wait_count')


def _acts_on_metrics(hook: Hook) -> bool:
    if isinstance(hook, CheckpointHook):
        return bool(hook.save_best)
    owner = type(hook).after_val_epoch.__module__.partition('.')[0]
    return isinstance(hook, EarlyStoppingHook) or owner not in ('mmengine', 'mmoptim_ext')


class EarlyStopping(RunPart):
    """EarlyStoppingHook declares no state, so its two numbers are saved here."""

    name = 'validation'

    def attach(self, stack: ExitStack) -> None:
        self.hooks = [hook for hook in self.runner.hooks if isinstance(hook, EarlyStoppingHook)]

    def state_dict(self) -> dict[str, Any]:
        states = [{key: getattr(hook, key) for key in _PATIENCE} for hook in self.hooks]
        return dict(early_stopping=states) if states else {}

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        """A new best score is saved before EarlyStoppingHook has seen it."""
        progress = self.run.progress
        metrics = progress.metrics if 'after_val_epoch' in progress.events else {}
        watched = metrics.keys() & {hook.monitor for hook in self.hooks}
        record['metrics'] = {key: float(metrics[key]) for key in watched}
        record['stopped'] = getattr(self.runner.train_loop, 'stop_training', False)

    def before_train(self) -> None:
        if (resume := self.run.resume) is None:
            return
        for hook, state in zip(self.hooks, self.saved.get('early_stopping', ())):
            vars(hook).update(state)
        if metrics := resume.record.get('metrics'):
            for hook in self.hooks:
                hook.after_val_epoch(self.runner, metrics)
        if resume.record.get('stopped') and not resume.changes:
            self.runner.train_loop.stop_training = True
            resume.report.facts.append('a hook had ended the saved run, so this one ends too')


class ValidationWorkers(RunPart):
    """Persistent workers' random generators continue from one validation to the next.

    Attributes:
        last: The latest validation that was finished.
    """

    name = 'validation_workers'
    passes: Passes | None = None
    last: Pass | None = None

    def attach(self, stack: ExitStack) -> None:
        loader = getattr(self.runner.val_loop, 'dataloader', None)
        is_own = isinstance(loader, DataLoader) and loader is not self.runner.train_dataloader
        if is_own and loader.persistent_workers:  # type: ignore[union-attr]
            self.passes = Passes(loader)  # type: ignore[arg-type]
            stack.callback(self.passes.detach)
            if self.saved:
                self.last = Pass(**self.saved)
                self.passes.upcoming = self.last.on_same_workers()

    def may_draw(self) -> bool:
        return self.passes is not None and (self.last is None or bool(self.last.workers))

    def state_dict(self) -> dict[str, Any]:
        return self.last.for_saving(self.passes.loader.dataset) if self.passes and self.last else {}

    def before_val_epoch(self) -> None:
        if self.passes:
            self.passes.is_expected = True

    def after_val_iter(self) -> None:
        """Not in `after_val_epoch`, which is after the hook that saves a new best score."""
        if self.passes and self.passes.current.batches == len(self.passes.loader):
            self.last = self.passes.current.on_same_workers()


class MissedValidation(RunPart):
    """A checkpoint is written before its iteration's validation, which a kill may cut short."""

    def _is_due(self) -> bool:
        runner, progress = self.runner, self.run.progress
        is_stock = isinstance(runner.train_loop, EpochBasedTrainLoop | IterBasedTrainLoop)
        if runner.val_loop is None or progress.is_validated or not is_stock:
            return False
        if not self.run.has_epochs:
            done, last = runner.iter, runner.max_iters
        elif progress.is_mid_epoch:
            return False  # the loop will come to it
        else:
            done, last = runner.epoch, runner.max_epochs
        is_at_interval = done % val_interval(runner) == 0 or done == last
        return done >= runner.train_loop.val_begin and is_at_interval

    def before_train(self) -> None:
        runner, resume = self.runner, self.run.resume
        if resume is None or not self._is_due():
            return
        schedulers = (s for c in controllers(runner).values() for s in c.schedulers())
        has_plateau = any(map(waits_for_validation, schedulers))
        if has_plateau and 'validated' not in resume.record:
            resume.report.inexact('ReduceOnPlateau may miss the validation after the checkpoint')
        elif (
            has_plateau
            or runner.iter == runner.max_iters
            or any(map(_acts_on_metrics, runner.hooks))
            or ranks.greatest(self.run.part(ValidationWorkers).may_draw())
        ):
            runner.val_loop.run()


class ScheduleFree(RunPart):
    """Validates a schedule-free optimizer's average, which stays in until the next iteration."""

    def attach(self, stack: ExitStack) -> None:
        found = controllers(self.runner).values()
        for controller in found:
            if has_modes(controller.optimizer) and Modes.name not in controller.parts:
                controller.add(Modes(controller.optimizer))  # another constructor has built it
        self.modes = [p for c in found for p in c.parts.values() if isinstance(p, Modes)]
        for modes in self.modes:
            modes.is_driven = True

    def before_train_iter(self) -> None:
        for modes in self.modes:
            modes.train()

    def before_val(self) -> None:
        for modes in self.modes:
            modes.eval()

    after_train = before_val
