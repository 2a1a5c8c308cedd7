"""Gathers sharded optimizer state on every rank before rank 0 alone saves it."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ..checkpoints.foresight import may_save
from ..optimizers.zero import ZeroShardedOptimizer
from ..registry import register
from ..update.wrappers import named_wrappers


@register(HOOKS)
class ZeroCheckpointHook(Hook):
    """Lets `CheckpointHook` save a `ZeroShardedOptimizer`. It does nothing for other optimizers."""

    priority = 'VERY_HIGH'

    def after_train_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        _consolidate(runner, 'after_train_iter')

    def after_train_epoch(self, runner: Runner) -> None:
        _consolidate(runner, 'after_train_epoch')

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        _consolidate(runner, 'after_val_epoch')


def _consolidate(runner: Runner, event: str) -> None:
    if may_save(runner, event):
        for wrapper in named_wrappers(runner.optim_wrapper).values():
            if isinstance(getattr(wrapper, 'optimizer', None), ZeroShardedOptimizer):
                wrapper.optimizer.consolidate_state_dict()
