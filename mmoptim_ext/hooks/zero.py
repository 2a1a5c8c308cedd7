"""Gathers sharded optimizer state on every rank before rank 0 alone saves it."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ..checkpoints.foresight import may_save_after_validation, saves_after
from ..optimizers.zero import ZeroShardedOptimizer
from ..registry import register
from ..update.wrappers import named_wrappers


@register(HOOKS)
class ZeroCheckpointHook(Hook):
    """Lets `CheckpointHook` save a `ZeroShardedOptimizer`. It does nothing for other optimizers."""

    priority = 'VERY_HIGH'

    def after_train_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        if saves_after(runner, epoch=False):
            self._consolidate(runner)

    def after_train_epoch(self, runner: Runner) -> None:
        if saves_after(runner, epoch=True):
            self._consolidate(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        if may_save_after_validation(runner):
            self._consolidate(runner)

    @staticmethod
    def _consolidate(runner: Runner) -> None:
        for wrapper in named_wrappers(runner.optim_wrapper).values():
            if isinstance(getattr(wrapper, 'optimizer', None), ZeroShardedOptimizer):
                wrapper.optimizer.consolidate_state_dict()
