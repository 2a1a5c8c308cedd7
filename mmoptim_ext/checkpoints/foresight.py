"""Predicts when CheckpointHook saves, for work that every rank must do before rank 0 does."""

from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

#: The hook events in which CheckpointHook saves.
SAVING_EVENTS = 'after_train_iter', 'after_train_epoch', 'after_val_epoch'


def checkpoint_hooks(runner: Runner) -> list[CheckpointHook]:
    return [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]


def may_save(runner: Runner, event: str) -> bool:
    """Can a checkpoint be written in this event, which is about to happen?"""
    return any(_may_save(hook, runner, event) for hook in checkpoint_hooks(runner))


def _may_save(hook: CheckpointHook, runner: Runner, event: str) -> bool:
    if event == 'after_val_epoch':  # a new best score also rewrites the latest checkpoint
        return bool(hook.save_best)
    if hook.by_epoch != (event == 'after_train_epoch'):
        return False
    is_due = hook.every_n_epochs if hook.by_epoch else hook.every_n_train_iters
    is_last = hook.is_last_train_epoch if hook.by_epoch else hook.is_last_train_iter
    return is_due(runner, hook.interval, hook.save_begin) or (hook.save_last and is_last(runner))
