"""Warns a training run of what `explain` would warn of, once its schedulers are built."""

from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop, Runner

from ..checks import walk_nested
from ..compat.schedulers import ParamScheduler
from ..explain.scheduler_checks import scheduler_warnings
from ..logs import warn


class SchedulerAdviceHook(Hook):
    def before_train(self, runner: Runner) -> None:
        nodes = walk_nested(runner.param_schedulers)
        schedulers = [node for _, node in nodes if isinstance(node, ParamScheduler)]
        has_epochs = not isinstance(runner.train_loop, IterBasedTrainLoop)
        for message in dict.fromkeys(scheduler_warnings(schedulers, has_epochs)):
            warn(message)
