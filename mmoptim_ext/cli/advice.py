"""Warns a training run of what `explain` would warn of, once its schedulers are built."""

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..checks import walk_nested
from ..compat.schedulers import ParamScheduler
from ..logs import warn
from ..update.wrappers import has_epochs
from .explain.scheduler_checks import scheduler_warnings


class SchedulerAdviceHook(Hook):
    def before_train(self, runner: Runner) -> None:
        nodes = walk_nested(runner.param_schedulers)
        schedulers = [node for _, node in nodes if isinstance(node, ParamScheduler)]
        for message in dict.fromkeys(scheduler_warnings(schedulers, has_epochs(runner))):
            warn(message)
