"""All that a Runner needs in order to stop at any moment, and to resume safely and exactly."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from mmengine.hooks import EMAHook, Hook
from mmengine.optim import BaseOptimWrapper
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ..checkpoints.loaders import Loader
from ..checkpoints.version import read_record
from ..checks import ConfigError, flag, number
from ..compat.runners import has_train_loop, is_about_to_load, is_about_to_resume
from ..grouping.rules.yolo import check_bias_warmup
from ..logs import warn
from ..registry import namesakes, register
from ..resume.averaging import Averaging
from ..resume.data_position import DataPosition
from ..resume.files import Files
from ..resume.handover import Handover
from ..resume.local_state import Buckets, Buffers, Gradients
from ..resume.random_state import RandomState
from ..resume.run import Loaded, Run, RunPart
from ..resume.signals import Signals
from ..resume.validation import MissedValidation


@register(HOOKS)
class SafeResumeHook(Hook):
    """Loads checkpoints without running their code, writes them atomically, and resumes exactly.

    Args:
        trust: Load whatever the file contains.
        new_schedule: Ignore the saved schedulers, and follow the config's from the present step.
        save_on_signal: On SIGTERM or Ctrl-C, save and exit. On SIGUSR1, save and go on.
        save_every_minutes: Also save whenever the last checkpoint is this old.
    """

    priority = 'HIGHEST'  # it prepares a checkpoint for other hooks; its parts come late

    def __init__(
        self,
        trust: bool = False,
        new_schedule: bool = False,
        save_on_signal: bool = True,
        save_every_minutes: float | None = None,
    ) -> None:
        self.trust = flag('trust', trust)
        self.new_schedule = flag('new_schedule', new_schedule)
        self.save_on_signal = flag('save_on_signal', save_on_signal)
        self.save_every_minutes = save_every_minutes
        if save_every_minutes is not None:
            self.save_every_minutes = number(
                'save_every_minutes', save_every_minutes, positive=True
            )
        # Already here: FlexibleRunner, and runner.resume(), load before they call any hook.
        self.loader = Loader(self.trust)
        self.loader.install()
        weakref.finalize(self, self.loader.remove)
        self._handover, self._loaded = Handover(self.new_schedule), Loaded()
        self._averages: dict[EMAHook, Any] = {}

    def parts(self) -> list[RunPart]:
        """Return the parts of one run. At equal priority they act in this order."""
        files = Files()
        parts = [RandomState(), DataPosition(self.save_on_signal), Buckets(), Gradients()]
        parts += [Buffers(), Averaging(), files, MissedValidation()]
        if self.save_on_signal or self.save_every_minutes:
            parts.append(Signals(files, self.save_on_signal, self.save_every_minutes))
        return parts

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """This is called for `load_from` too, so nothing is acted on before training starts."""
        meta, record = checkpoint.get('meta', {}), read_record(checkpoint)
        if is_about_to_resume(runner) and not ('iter' in meta and 'message_hub' in checkpoint):
            raise ConfigError(
                'resume=True resumes from load_from, and that file has weights but no progress. '
                'To start from it, remove resume=True. With our commands, --resume then goes on '
                "from the run's own latest checkpoint once there is one."
            )
        if not self.trust:
            meta.pop('config', None)  # Runner.resume would run it as Python
        caveats = self._handover.prepare(runner, checkpoint, record['parts'].get('schedules', {}))
        # The log's epoch has not moved on yet when a checkpoint is written at an epoch's end.
        logged = checkpoint.get('message_hub', {}).get('runtime_info', {}).get('epoch')
        record.setdefault('mid_epoch', logged == meta.get('epoch'))
        self._loaded = Loaded(meta.get('iter'), record, caveats)
        for hook in runner.hooks if is_about_to_load(runner) else ():
            # FlexibleRunner loads before EMAHook has built its model, and then has it built again.
            if isinstance(hook, EMAHook) and not hasattr(hook, 'ema_model'):
                hook.before_run(runner)
                self._averages[hook] = hook.ema_model

    def before_run(self, runner: Runner) -> None:
        for message in namesakes(runner.cfg):
            warn(message)
        self.loader.install()
        if has_train_loop(runner) and isinstance(runner.optim_wrapper, BaseOptimWrapper):
            self._handover.introduce(runner)
            # No hook is told of an exception, and all must be undone after one too.
            loop = runner.train_loop
            if not isinstance(loop.run, functools.partial):
                loop.run = functools.partial(self._train, runner, loop.run)

    def _train(self, runner: Runner, run_loop: Callable[[], Any]) -> Any:
        del runner.train_loop.run
        self.loader.remove()
        self._keep_averages()
        loaded, self._loaded = self._loaded, Loaded()
        with Run(self.parts(), self._handover, loaded).attached(runner):
            return run_loop()

    def before_train(self, runner: Runner) -> None:
        for message in check_bias_warmup(runner.hooks, runner.model, runner.optim_wrapper, True):
            warn(message)

    def _keep_averages(self, runner: Runner | None = None) -> None:
        while self._averages:
            hook, model = self._averages.popitem()
            hook.ema_model = model

    before_val = before_test = _keep_averages

    def after_train(self, runner: Runner) -> None:
        self.loader.install()  # CheckpointHook reads its last file again for `published_keys`

    def after_run(self, runner: Runner) -> None:
        self.loader.remove()
