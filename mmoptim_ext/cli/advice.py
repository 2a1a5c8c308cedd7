"""Warns a training run of what `explain` would warn of, once its schedulers are built."""

from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop, Runner

from ..checks import walk
from ..compat.schedulers import ParamScheduler
from ..explain.scheduler_checks import scheduler_warnings
from ..logs import warn


class SchedulerAdviceHook(Hook):
    def before_train(self, runner: Runner) -> None:
        schedulers = [s for _, s in walk(runner.param_schedulers) if isinstance(s, ParamScheduler)]
        has_epochs = not isinstance(runner.train_loop, IterBasedTrainLoop)
        for message in dict.fromkeys(scheduler_warnings(schedulers, has_epochs)):
            warn(message)
