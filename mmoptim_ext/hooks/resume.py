"""All that a Runner needs in order to resume safely and exactly."""

import weakref
from typing import Any, NamedTuple

from mmengine.dist import all_gather_object, get_dist_info, is_main_process
from mmengine.hooks import Hook
from mmengine.optim import BaseOptimWrapper
from mmengine.registry import HOOKS
from mmengine.runner import IterBasedTrainLoop, Runner

from ..checkpoints.files import DeferredRemoval, atomic_saver
from ..checkpoints.loaders import Loader
from ..checkpoints.version import KEY, new_record, read_record
from ..checks import flag
from ..compat.runners import start_iterator
from ..compat.wrappers import accumulation
from ..grouping.rules.yolo import check_bias_warmup
from ..logs import warn
from ..registry import namesakes, register
from ..resume import random_state
from ..resume.handover import Handover
from ..runtime.wrappers import named_wrappers
from .saving import checkpoint_hooks, saves_after

# The other strategies write folders, or name their files themselves.
_ONE_FILE_STRATEGIES = ('NoneType', 'SingleDeviceStrategy', 'DDPStrategy')


class _Loaded(NamedTuple):
    """State read from a checkpoint; applied in before_train, on a resume only."""

    iteration: int | None
    random_states: list
    caveats: list[str]


@register(HOOKS)
class SafeResumeHook(Hook):
    """Loads checkpoints without running their code, writes them atomically, and resumes exactly.

    Args:
        trust: Load whatever the file contains.
        new_schedule: Ignore the saved schedulers, and follow the config's from the present step.
    """

    priority = 85  # after all else that may draw random numbers, and before CheckpointHook

    def __init__(self, trust: bool = False, new_schedule: bool = False) -> None:
        self.trust = flag('trust', trust)
        self.handover = Handover(flag('new_schedule', new_schedule))
        # Already here: FlexibleRunner, and runner.resume(), load before they call any hook.
        self.loader = Loader(self.trust)
        self.loader.install()
        weakref.finalize(self, self.loader.remove)
        self._loaded: _Loaded | None = None
        self._gathered: list | None = None
        self._before_validation: dict | None = None
        self._pending_removals: list[str] | None = None

    # Loading

    def before_run(self, runner: Runner) -> None:
        for message in namesakes(runner.cfg):
            warn(message)
        self.loader.install()
        if isinstance(runner.optim_wrapper, BaseOptimWrapper):
            self.handover.introduce(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """This is called for `load_from` too, so nothing is acted on before `before_train`."""
        meta, parts = checkpoint.get('meta', {}), read_record(checkpoint)['parts']
        if not self.trust:
            meta.pop('config', None)  # Runner.resume would run it as Python
        caveats = self.handover.prepare(runner, checkpoint, parts.get('schedules', {}))
        self._loaded = _Loaded(meta.get('iter'), parts.get('random', {}).get('random', []), caveats)

    def before_train(self, runner: Runner) -> None:
        self.loader.remove()
        self._warn_of_inexact_saves(runner)
        for message in check_bias_warmup(runner.hooks, runner.model, runner.optim_wrapper, True):
            warn(message)
        loaded, self._loaded = self._loaded, None
        is_resumed = loaded is not None and 0 < runner.iter == loaded.iteration
        self.handover.start(runner, is_resumed)
        if loaded is None or not is_resumed:
            return
        if where := _inexact_at(runner, runner.iter, runner.epoch):
            loaded.caveats.append(f'the checkpoint was saved {where}')
        for caveat in loaded.caveats:
            warn(f'This resume is not exact: {caveat}.')
        self._restore_random(runner, loaded.random_states)

    def after_train(self, runner: Runner) -> None:
        self.loader.install()  # CheckpointHook reads its last file again for `published_keys`

    def after_run(self, runner: Runner) -> None:
        self.loader.remove()

    @staticmethod
    def _restore_random(runner: Runner, states: list) -> None:
        rank, world_size = get_dist_info()
        if len(states) != world_size:
            warn(
                f'The checkpoint has random state for {len(states)} ranks, and this run has '
                f'{world_size}: dropout and augmentation will differ from an unbroken run.'
            )
            return
        loader = runner.train_dataloader
        if isinstance(runner.train_loop, IterBasedTrainLoop):
            model = runner.model

            def train(*args: Any) -> Any:
                del model.train
                start_iterator(runner)
                random_state.restore(states[rank])
                return model.train(*args)

            model.train = train  # the loop first skips the batches that it has seen
            return
        if getattr(loader, 'persistent_workers', False):
            iter(loader)  # starting the workers draws a seed, which the unbroken run did long ago
            warn(
                'Persistent workers start again on a resume, so random augmentation in them will '
                'differ from an unbroken run. persistent_workers=False makes it exact.'
            )
        random_state.restore(states[rank])

    @staticmethod
    def _warn_of_inexact_saves(runner: Runner) -> None:
        for hook in checkpoint_hooks(runner):
            length = _epoch_length(runner)
            if hook.interval > 0 and (length or not hook.by_epoch):
                every = hook.interval * (length if length and hook.by_epoch else 1)
                # A checkpoint by iteration is saved before its epoch is counted, even at the end.
                reason = _inexact_at(runner, every, hook.interval if hook.by_epoch else 0)
                if reason and every < runner.max_iters:
                    warn(f'Some checkpoints will not resume exactly: they are saved {reason}.')

    # Saving

    def before_train_epoch(self, runner: Runner) -> None:
        """By now CheckpointHook has chosen its file back end."""
        strategy = type(getattr(runner, 'strategy', None)).__name__
        if self._pending_removals is not None or strategy not in _ONE_FILE_STRATEGIES:
            return
        self._pending_removals = []
        runner.save_checkpoint = atomic_saver(
            runner.save_checkpoint, self._pending_removals, is_main_process()
        )
        for hook in checkpoint_hooks(runner):
            if '://' not in str(hook.out_dir):
                hook.file_backend = DeferredRemoval(hook.file_backend, self._pending_removals)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._gathered = None

    def after_train_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        if saves_after(runner, epoch=False):
            self._gather()

    def after_train_epoch(self, runner: Runner) -> None:
        self._gather()

    def before_val(self, runner: Runner) -> None:
        self._gather()
        self._before_validation = random_state.capture()

    def after_val(self, runner: Runner) -> None:
        # A resumed run skips the validation that followed its checkpoint, so it must not count.
        if self._before_validation is not None:
            random_state.restore(self._before_validation)
        self._before_validation = None

    def _gather(self) -> None:
        self._gathered = all_gather_object(random_state.capture())

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._before_validation is not None:  # FlexibleRunner counts one too many here
            checkpoint['meta'].update(epoch=runner.epoch, iter=runner.iter)
        states = self._gathered or [random_state.capture()]
        checkpoint[KEY] = new_record(
            dict(random=dict(random=states), schedules=self.handover.state_dict())
        )


def _epoch_length(runner: Runner) -> int | None:
    by_iteration = isinstance(runner.train_loop, IterBasedTrainLoop)
    return None if by_iteration else len(runner.train_dataloader)


def _inexact_at(runner: Runner, iteration: int, epoch: int) -> str | None:
    length = _epoch_length(runner)
    if length and iteration != epoch * length:
        return 'in the middle of an epoch, which the epoch loop starts over'
    if any(iteration % accumulation(w) for w in named_wrappers(runner.optim_wrapper).values()):
        return 'inside a gradient accumulation window, whose gradients are lost'
    return None
