"""Runs the validation that a checkpoint had not yet seen."""

from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook
from mmengine.runner import IterBasedTrainLoop, Runner

from ..checkpoints.version import KEY
from ..compat.runners import val_interval
from ..schedulers.replay import waits_for_validation
from .handover import controllers
from .run import Run, RunPart

_PATIENCE = ('best_score', 'wait_count')


def _is_due(runner: Runner, run: Run) -> bool:
    loop = runner.train_loop
    if isinstance(loop, IterBasedTrainLoop):
        done, last = runner.iter, runner.max_iters
    elif not run.is_mid_epoch:
        done, last = runner.epoch, runner.max_epochs
    else:
        return False  # the loop will come to it
    return done >= loop.val_begin and (done % val_interval(runner) == 0 or done == last)


def _acts_on_metrics(hook: Hook) -> bool:
    if isinstance(hook, CheckpointHook):
        return bool(hook.save_best)
    owner = type(hook).after_val_epoch.__module__.partition('.')[0]
    return isinstance(hook, EarlyStoppingHook) or owner not in ('mmengine', 'mmoptim_ext')


class MissedValidation(RunPart):
    """A checkpoint is written before its iteration's validation, which a kill may cut short."""

    name = 'validation'
    priority = 'LOWEST'  # CheckpointHook must be ready

    def before_train(self, runner: Runner) -> None:
        self.early_stopping = [h for h in runner.hooks if isinstance(h, EarlyStoppingHook)]
        for hook, state in zip(self.early_stopping, self.saved.get('early_stopping', ())):
            vars(hook).update(state)
        run = self.run
        if metrics := run.loaded and run.loaded.record.get('metrics'):
            for hook in self.early_stopping:
                hook.after_val_epoch(runner, metrics)
        if (
            not run.loaded
            or run.is_validated
            or runner.val_loop is None
            or not _is_due(runner, run)
        ):
            return
        schedulers = (s for c in controllers(runner).values() for s in c.schedulers())
        has_plateau = any(map(waits_for_validation, schedulers))
        if has_plateau and 'validated' not in run.loaded.record:
            run.inexact('ReduceOnPlateau may miss the validation that followed the checkpoint')
        elif (
            has_plateau
            or runner.iter == runner.max_iters
            or any(map(_acts_on_metrics, runner.hooks))
        ):
            runner.val_loop.run()

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self.run.metrics = {}

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """A new best score is saved before EarlyStoppingHook has seen it."""
        watched = self.run.metrics.keys() & {hook.monitor for hook in self.early_stopping}
        checkpoint[KEY]['metrics'] = {key: float(self.run.metrics[key]) for key in watched}

    def state_dict(self) -> dict:
        states = [{key: getattr(hook, key) for key in _PATIENCE} for hook in self.early_stopping]
        return dict(early_stopping=states) if states else {}
