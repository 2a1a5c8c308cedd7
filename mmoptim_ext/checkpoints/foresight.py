"""Foresees CheckpointHook, for work that every rank must do before rank 0 saves."""

from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner


def checkpoint_hooks(runner: Runner) -> list[CheckpointHook]:
    return [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]


def saves_after(runner: Runner, *, epoch: bool) -> bool:
    """Will a checkpoint be written at the end of this epoch, or of this iteration?"""
    for hook in checkpoint_hooks(runner):
        due = hook.every_n_epochs if epoch else hook.every_n_train_iters
        is_last = hook.is_last_train_epoch if epoch else hook.is_last_train_iter
        if hook.by_epoch == epoch and (
            due(runner, hook.interval, hook.save_begin) or (hook.save_last and is_last(runner))
        ):
            return True
    return False


def may_save_after_validation(runner: Runner) -> bool:
    """A new best score makes CheckpointHook write the latest checkpoint again."""
    return any(hook.save_best for hook in checkpoint_hooks(runner))
