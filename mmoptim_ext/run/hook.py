"""All that a Runner needs in order to stop at any moment, and to resume safely and exactly."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch.utils.data import DataLoader

from ..checks import ConfigError, flag, number, walk_nested
from ..ema import stock as stock_ema
from ..grouping.rules.yolo import check_bias_warmup
from ..logs import warn
from ..registry import class_name, namesakes, register
from . import patches
from .best import BestFiles
from .data.epochs import EpochData
from .data.iterations import IterationData
from .data.position import OtherData
from .devices import Devices
from .gradients import Buckets, Gradients
from .handover import Handover
from .history import History
from .launch import Launch, folder_of, is_training
from .model_state import Buffers, LeftOutWeights, TensorKinds
from .part import RunPart
from .process_state import HookState, RandomState, RepeatedEpochStart
from .reporting import Reporting
from .run import Run
from .saving import Saving
from .signals import Signals
from .start import Request, how_to_resume
from .validation import EarlyStopping, MissedValidation, ScheduleFree, ValidationWorkers
from .work_dir import WorkDir


def _data_part(runner: Runner) -> RunPart:
    """Return the part that can follow this runner's training data."""
    loop, is_torch = runner.train_loop, isinstance(runner.train_dataloader, DataLoader)
    if is_torch and isinstance(loop, EpochBasedTrainLoop):
        return EpochData()
    return IterationData() if is_torch and isinstance(loop, IterBasedTrainLoop) else OtherData()


@register(HOOKS)
class SafeResumeHook(Hook):
    """Loads checkpoints without running their code, writes them atomically, and resumes exactly.

    Args:
        trust: Load whatever the file contains.
        new_schedule: Ignore the saved schedulers, and follow the config's from the present step.
        save_on_signal: On SIGTERM or Ctrl-C, save and exit. On SIGUSR1, save and continue.
        save_every_minutes: Also save whenever the last checkpoint is this old.
        auto_resume: Resume the work dir's newest sound checkpoint, whatever the script has
            made of `resume`. If there is none, `load_from` gives the first weights.
        branch_from: The same, but if there is none, resume this checkpoint of another run.
    """

    priority = 'HIGHEST'  # it prepares a checkpoint for other hooks
    is_our_command = False  # then the message at a stop can name our flags

    def __init__(
        self,
        trust: bool = False,
        new_schedule: bool = False,
        save_on_signal: bool = True,
        save_every_minutes: float | None = None,
        auto_resume: bool = False,
        branch_from: str | os.PathLike | None = None,
    ) -> None:
        self.trust = flag('trust', trust)
        self.new_schedule = flag('new_schedule', new_schedule)
        self.save_on_signal = flag('save_on_signal', save_on_signal)
        self.save_every_minutes = save_every_minutes
        if save_every_minutes is not None:
            self.save_every_minutes = number(
                'save_every_minutes', save_every_minutes, positive=True
            )
        self.auto_resume = flag('auto_resume', auto_resume)
        if not isinstance(branch_from, str | os.PathLike | None):
            raise ConfigError(f'branch_from must be the path of a checkpoint, not {branch_from!r}.')
        self.branch_from = os.path.expanduser(branch_from) if branch_from else None
        self.resume_launch = Launch(weakref.proxy(self))
        patches.install(self.resume_launch)
        weakref.finalize(self, patches.remove, self.resume_launch)

    def parts(self, runner: Runner) -> list[RunPart]:
        """Return the parts of one run, in the order in which they act at each event."""
        launch = self.resume_launch
        request = launch.request or Request()
        parts = [
            # First the state. Any of these may still refuse the run.
            Buffers(),  # before the controller starts, which notes BatchNorm's statistics
            launch.handover,  # starts the controllers, whose clocks the next parts read
            RandomState(),
            HookState(),
            Devices(),
            LeftOutWeights(),
            TensorKinds(),
            Buckets(),  # before Gradients, since it clears them
            Gradients(),
            _data_part(runner),
            ValidationWorkers(),
            ScheduleFree(),
            # Then the files, so that a refused run moves none.
            WorkDir(request, launch.start, folder_of(runner)),
            Saving(),  # deletes only what WorkDir says is the run's own
            BestFiles(),  # looks for the best file once WorkDir has moved it back
            History(),
            EarlyStopping(),
            # Last what needs the whole run: a validation may save, and the report lists all.
            MissedValidation(),
            RepeatedEpochStart(),
            Reporting(),
        ]
        if self.save_on_signal or self.save_every_minutes:
            advice = how_to_resume(request, self.is_our_command, self._config_key(runner))
            # It may end the process, so every other part must have seen the event.
            parts.append(Signals(self.save_on_signal, self.save_every_minutes, advice))
        return parts

    def _config_key(self, runner: Runner) -> str | None:
        """Return this hook's key for `--cfg-options`."""
        hooks = {key: runner.cfg.get(key) for key in ('default_hooks', 'custom_hooks')}
        for key, cfg in walk_nested(hooks):
            if isinstance(cfg, dict) and class_name(cfg.get('type', '')) == type(self).__name__:
                return key
        return None

    def _acts(self, runner: Runner) -> bool:
        return patches.launch_of(runner) is self.resume_launch

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if not self._acts(runner):
            return
        self.resume_launch.read(runner, checkpoint)
        if is_training(runner):
            stock_ema.refuse_faults(runner)
        stock_ema.prepare_load(runner)

    def before_run(self, runner: Runner) -> None:
        if not self._acts(runner):
            patches.remove(self.resume_launch)
            return
        for message in namesakes(runner.cfg):
            warn(message)
        patches.install(self.resume_launch)
        if is_training(runner):
            stock_ema.refuse_faults(runner)
            self.resume_launch.handover.register_schedulers(runner)
            # No hook is told of an exception, and all must be undone after one too.
            loop = runner.train_loop
            if not isinstance(loop.run, functools.partial):
                loop.run = functools.partial(self._train, runner, loop.run)

    def _train(self, runner: Runner, run_loop: Callable[[], Any]) -> Any:
        del runner.train_loop.run
        launch = self.resume_launch
        patches.remove(launch)
        resume = launch.finish(runner)  # it settles the start, which the parts are given
        run = Run(runner, self.parts(runner), resume)
        del resume  # it holds the state of all ranks, which the run frees at its first iteration
        launch.handover = Handover()  # or the global patches would keep the runner alive
        with launch.shielding(), run.attached():
            return run_loop()

    def before_train(self, runner: Runner) -> None:
        stock_ema.prepare_training(runner)
        for message in check_bias_warmup(runner.hooks, runner.model, runner.optim_wrapper, True):
            warn(message)

    def after_train(self, runner: Runner) -> None:
        # CheckpointHook loads a file for `published_keys`.
        patches.loaders.install(self.resume_launch)

    def after_run(self, runner: Runner) -> None:
        patches.loaders.remove(self.resume_launch)  # the rest stays, as training may follow
