"""All that comes before a run: the choice of a file, the seed, the first data and the loading."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from mmengine.dist import is_main_process
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from ..checkpoints.fitting import Fit
from ..checkpoints.folder import Folder, is_mid_epoch
from ..checkpoints.foresight import checkpoint_hooks
from ..checkpoints.version import has_optimizer, read_run
from ..checkpoints.weights import read_checkpoint
from ..checks import ConfigError
from ..compat import runners
from ..compat.data import StockBatches, building_batches_with
from ..ema.checkpoint import live_weights
from ..ema.stock import ema_hooks
from ..optimizers.zero import ZeroShardedOptimizer
from ..update.wrappers import named_wrappers
from .data.iterations import EndlessBatches
from .data.workers import shielding_workers
from .devices import restore_devices
from .handover import Handover
from .model_state import left_out
from .report import config_changes
from .run import Resume
from .start import Request, Start, agree


def is_training(runner: Runner) -> bool:
    return runners.has_train_loop(runner) and isinstance(runner.optim_wrapper, BaseOptimWrapper)


def _has_zero(runner: Runner | None) -> bool:
    wrapper = runner and runner.optim_wrapper
    wrappers = named_wrappers(wrapper) if isinstance(wrapper, BaseOptimWrapper) else {}
    return any(isinstance(w.optimizer, ZeroShardedOptimizer) for w in wrappers.values())


def folder_of(runner: Runner) -> Folder:
    return Folder(runner.work_dir, [(h.out_dir, h.filename_tmpl) for h in checkpoint_hooks(runner)])


class Launch:
    """Takes one runner to the start of its training loop. patches.py routes its methods here.

    Args:
        hook: The SafeResumeHook, for its arguments.

    Attributes:
        resumed: What has been read from the checkpoint, if the run resumes.
        last_path: The last file that the runner has loaded.
    """

    def __init__(self, hook: Any) -> None:
        self.hook, self.handover = hook, Handover()
        self.request: Request | None = None
        self.start = Start()
        self.resumed: Resume | None = None
        self.last_path: str | None = None
        self._has_started = self._is_resuming = False
        self._takes_optimizer = True
        self._fit: Fit | None = None

    def shielding(self) -> contextlib.AbstractContextManager:
        return shielding_workers() if self.hook.save_on_signal else contextlib.nullcontext()

    def _decide(self, runner: Runner) -> Start:
        """The decision stands unless the script changes its request."""
        settings = runners.start_settings(runner)
        request = Request(*settings, self.hook.auto_resume, self.hook.branch_from)
        if request != self.request:
            self.request, self.start = request, agree(request, folder_of(runner))
        return self.start

    def build_train_loop(self, runner: Runner, build: Callable[[], Any]) -> Any:
        if runners.has_train_loop(runner):
            return build()
        if self.resumed is not None:  # runner.resume() builds the loop as it loads
            seed, has_position = self.resumed.seed, bool(self.resumed.of_rank_0('data'))
        else:
            start = self._decide(runner)
            seed, has_position = start.seed, start.has_data_position
        if seed is not None and runners.randomness(runner).get('seed') is None:
            runners.set_seed(runner, seed)  # a sampler takes its seed when it is built

        def batches(loader: Any) -> Any:
            if isinstance(loader, DataLoader):
                return EndlessBatches(loader, opens_pass=not has_position)
            return StockBatches(loader)

        with building_batches_with(batches), self.shielding():
            return build()

    def load_or_resume(self, runner: Runner, load: Callable[[], None]) -> None:
        if self.resumed is not None:  # FlexibleRunner does not note that it has resumed
            return
        load = functools.partial(self._load_as_set, runner, load)
        if self._has_started:
            load()
        elif is_training(runner):
            # Weights that a script has loaded beforehand serve only if there is nothing to resume.
            is_automatic = self.hook.auto_resume or self.hook.branch_from
            if not runners.has_loaded(runner) or (is_automatic and self._decide(runner).path):
                self._load_for_training(runner, load)
        else:
            if runners.start_settings(runner) == (True, None):
                runners.set_start(runner, True, folder_of(runner).newest())
            load()

    def _load_for_training(self, runner: Runner, load: Callable[[], None]) -> None:
        start = self._decide(runner)
        if start.path is None or (start.keys and left_out(runner.model, start.keys)):
            runners.set_start(runner, False, start.weights)
            try:
                load()
            except FileNotFoundError as error:
                if start.path is None:
                    raise
                raise ConfigError(
                    f'{start.path} leaves out the frozen weights, which the run first loaded from '
                    f'{start.weights}. That file is gone: set load_from to where it is now.'
                ) from error
        if start.path is not None:
            runners.set_start(runner, True, start.path)
            load()

    def _load_as_set(self, runner: Runner, load: Callable[[], None]) -> None:
        """A runner's subclass may have `resume` and `load_checkpoint` of its own."""
        with runners.replaced(self, '_is_resuming', runners.start_settings(runner)[0]):
            self.load_checkpoint(runner, load)

    def resume(self, runner: Runner, resume: functools.partial) -> Any:
        """Run `runner.resume(filename, resume_optimizer, ...)`."""
        self._takes_optimizer = resume.keywords.get('resume_optimizer', all(resume.args[2:3]))
        with runners.replaced(self, '_is_resuming', True), runners.resuming(runner):
            return self.load_checkpoint(runner, resume)

    def load_checkpoint(self, runner: Runner, load: Callable[[], Any]) -> Any:
        self._fit = None
        result = load()
        fit, self._fit = self._fit, None
        if fit:
            fit.check(complete=self._is_resuming)
        return result

    def open(
        self,
        runner: Runner | None,
        filename: Any,
        map_location: Any = None,
        logger: Any = 'current',
    ) -> Any:
        self.last_path = str(filename)
        if self._is_resuming:  # a Runner would put the state of all ranks on each device
            map_location = 'cpu'
        # A rank that needs only its own shard maps the file, and copies that shard out.
        mmap = runners.is_sharding(runner) or (not is_main_process() and _has_zero(runner))
        return read_checkpoint(filename, map_location, logger, trust=self.hook.trust, mmap=mmap)

    def read(self, runner: Runner, checkpoint: dict) -> None:
        """Take what we need from a checkpoint, and fit it to this run. Nothing acts on it yet."""
        self._fit = Fit(runner.model, checkpoint, self.last_path or 'The checkpoint')
        if isinstance(checkpoint.get('meta'), dict) and not self.hook.trust:
            checkpoint['meta'].pop('config', None)  # Runner.resume would run it as Python
        if not self._is_resuming:
            return
        record = read_run(checkpoint, take_out=True)
        restore_devices(checkpoint, record)
        meta = checkpoint.get('meta', {})
        self._refuse_bare_weights(runner, checkpoint)
        record['mid_epoch'] = is_mid_epoch(checkpoint, record)
        path = self.last_path if self.start.path is None else self.start.path
        resume = Resume(path, record, _saved_lr(checkpoint), meta.get('seed'))
        self.resumed, report = resume, resume.report
        report.listen()
        if isinstance(meta.get('cfg'), str) and runner.cfg:
            resume.changes = config_changes(meta['cfg'], runner.cfg.pretty_text)
        if not self._takes_optimizer:
            report.inexact('the script has declined the optimizer state')
        elif has_optimizer(checkpoint):
            report.restored.append('optimizer')
        else:
            report.inexact('it has no optimizer state')
        seed = runners.randomness(runner).get('seed')
        if seed is None and runners.has_train_loop(runner):
            resume.has_stale_loader = resume.seed not in (None, runner.seed)
        elif None not in (seed, resume.seed) and seed != resume.seed:
            resume.has_other_seed = True
            report.inexact(
                'the data order comes from another seed; '
                f'set randomness=dict(seed={resume.seed}) to keep it'
            )
        if (live := live_weights(checkpoint)) and not ema_hooks(runner):
            checkpoint['state_dict'].update(live)
            report.facts.append(
                'the config has no EMA hook now, so it resumes from the live weights'
            )
        self.handover.prepare(runner, checkpoint, resume, self.hook.new_schedule)

    def _refuse_bare_weights(self, runner: Runner, checkpoint: Mapping[str, Any]) -> None:
        """Released weights may still say at which iteration their own training ended."""
        meta = checkpoint.get('meta', {})
        has_progress = 'iter' in meta and 'message_hub' in checkpoint
        if has_progress and is_training(runner) and not has_optimizer(checkpoint):
            done = meta['epoch'] >= runner.max_epochs or meta['iter'] >= runner.max_iters
            has_progress = self.start.is_newest or not done
        if not has_progress:
            raise ConfigError(
                f'Cannot resume {self.last_path}: that file has weights but no progress. To start '
                'from its weights, set load_from to it, without resume=True or --resume PATH. '
                'With plain --resume, or with SafeResumeHook(auto_resume=True), later starts then '
                "resume the run's own latest checkpoint."
            )

    def finish(self, runner: Runner) -> Resume | None:
        """The loop is about to run. Return the resume, if this is one."""
        if self._has_started and self.resumed is None:  # `train` again, from the state in memory
            self.start = agree(Request(resume=True), folder_of(runner))
        resume, self.resumed, self._has_started = self.resumed, None, True
        if (
            resume is None and runner.iter
        ):  # MMEngine's DeepSpeedStrategy calls no hook when it resumes
            resume = Resume(self.start.path)
        if resume is not None:
            self.start.path = resume.path
        return resume


def _saved_lr(checkpoint: Mapping[str, Any]) -> float | None:
    saved = checkpoint.get('optimizer') or {}
    optimizers = [saved] if 'param_groups' in saved else saved.values()
    groups = (g for o in optimizers if isinstance(o, dict) for g in o.get('param_groups', ()))
    return max((float(group.get('lr') or 0) for group in groups), default=None)
