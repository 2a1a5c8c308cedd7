"""All that a Runner needs in order to resume safely and exactly."""

import weakref
from typing import Any, NamedTuple

from mmengine.dist import all_gather_object, get_dist_info, is_main_process
from mmengine.hooks import Hook
from mmengine.optim import BaseOptimWrapper, OptimWrapperDict, _ParamScheduler
from mmengine.registry import HOOKS
from mmengine.runner import IterBasedTrainLoop
from mmengine.utils import is_list_of

from ..checkpoints.files import DeferredRemoval, atomic_saver
from ..checkpoints.loaders import lend_loader
from ..checkpoints.version import FORMAT_VERSION, KEY, check_version
from ..checks import flag
from ..logs import warn
from ..registry import register
from ..resume import random_state
from ..resume.schedules import ScheduleResumption
from ..wrappers import accumulation, before_first_use, named_wrappers
from .saving import checkpoint_hooks, saves_after

# The other strategies write folders, or name their files themselves.
_ONE_FILE_STRATEGIES = ('NoneType', 'SingleDeviceStrategy', 'DDPStrategy')


class _Loaded(NamedTuple):
    """What to act on if the checkpoint turns out to be resumed from."""

    iteration: int | None
    random_states: list
    schedules: list[ScheduleResumption]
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
        self.new_schedule = flag('new_schedule', new_schedule)
        # Already here: FlexibleRunner, and runner.resume(), load before they call any hook.
        self._borrow_loader()
        self._loaded: _Loaded | None = None
        self._gathered: list | None = None
        self._before_validation: dict | None = None
        self._doomed: list[str] | None = None
        self._update: tuple[int, int] | None = None

    # Loading

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        """This is called for `load_from` too, so nothing is acted on before `before_train`."""
        meta, record = checkpoint.get('meta', {}), checkpoint.get(KEY, {})
        check_version(record)
        if not self.trust:
            meta.pop('config', None)  # Runner.resume would run it as Python
        caveats = []
        if 'optimizer' not in checkpoint:
            caveats.append('it has no optimizer state')
        if meta.get('seed', runner.seed) != runner.seed:
            caveats.append(
                'the data order comes from another seed; '
                f'set randomness=dict(seed={meta["seed"]}) to keep it'
            )
        schedules = []
        # The wrapper is built only inside train(): not under test(), nor yet in runner.resume().
        if 'iter' in meta and isinstance(runner.optim_wrapper, BaseOptimWrapper):
            changes = _refit_iteration(runner, checkpoint)
            if changes:
                caveats.append(f'{changes[0]}, so the run goes on from iteration {meta["iter"]}')
            schedules = self._prepare_schedules(runner, checkpoint, changes)
        if any(schedule.depends_on_metrics for schedule in schedules):
            caveats.append('ReduceOnPlateau misses the validation that followed the checkpoint')
        self._loaded = _Loaded(meta.get('iter'), record.get('random', []), schedules, caveats)

    def _prepare_schedules(
        self, runner: Any, checkpoint: dict, changes: list[str]
    ) -> list[ScheduleResumption]:
        if not runner.param_schedulers:
            return []
        is_dict = isinstance(runner.optim_wrapper, OptimWrapperDict)

        def by_wrapper(part: Any) -> dict[str, Any]:
            return (part or {}) if is_dict else {'': part}

        schedulers = by_wrapper(runner.param_schedulers)
        saved = by_wrapper(checkpoint.get('param_schedulers'))
        optimizers = by_wrapper(checkpoint.get('optimizer'))
        if not all(is_list_of(members, _ParamScheduler) for members in schedulers.values()):
            return []
        schedules = {
            name: ScheduleResumption(
                wrapper,
                schedulers[name],
                saved.get(name) or [],
                (optimizers.get(name) or {}).get('param_groups', []),
                changes,
                self.new_schedule,
            )
            for name, wrapper in named_wrappers(runner.optim_wrapper).items()
        }
        states = {name: schedule.states for name, schedule in schedules.items()}
        checkpoint['param_schedulers'] = states if is_dict else states['']
        return list(schedules.values())

    def before_train(self, runner: Any) -> None:
        self._return_loader()
        self._warn_of_inexact_saves(runner)
        self._update = _update_size(runner)
        loaded, self._loaded = self._loaded, None
        if loaded is None or not runner.iter or runner.iter != loaded.iteration:
            return
        for schedule in loaded.schedules:
            schedule.finish(runner.iter, _epoch_length(runner))
        for wrapper in named_wrappers(runner.optim_wrapper).values():
            if hasattr(wrapper, '_freezer') and not wrapper._freezer.updates:  # none was saved
                wrapper._freezer.updates = runner.iter // accumulation(wrapper)
        if where := _inexact_at(runner, runner.iter, runner.epoch):
            loaded.caveats.append(f'the checkpoint was saved {where}')
        for caveat in loaded.caveats:
            warn(f'This resume is not exact: {caveat}.')
        self._restore_random(runner, loaded.random_states)

    def after_train(self, runner: Any) -> None:
        self._borrow_loader()  # CheckpointHook reads its last file again for `published_keys`

    def _borrow_loader(self) -> None:
        self._return_loader = weakref.finalize(self, lend_loader(self.trust))

    def after_run(self, runner: Any) -> None:
        self._return_loader()

    @staticmethod
    def _restore_random(runner: Any, states: list) -> None:
        rank, world_size = get_dist_info()
        if len(states) != world_size:
            warn(
                f'The checkpoint has random state for {len(states)} ranks, and this run has '
                f'{world_size}: dropout and augmentation will differ from an unbroken run.'
            )
            return
        loader = runner.train_dataloader
        if isinstance(runner.train_loop, IterBasedTrainLoop):
            batches = runner.train_loop.dataloader_iterator

            def restore(_: Any) -> None:
                # onedl-mmengine starts its iterator late, and starting one draws a seed.
                getattr(batches, '_ensure_iterator', lambda: None)()
                random_state.restore(states[rank])

            # The loop first skips the batches that it has seen, and then calls model.train().
            before_first_use(runner.model, restore, methods=('train',))
            return
        if getattr(loader, 'persistent_workers', False):
            iter(loader)  # starting the workers draws a seed, which the unbroken run did long ago
            warn(
                'Persistent workers start again on a resume, so random augmentation in them will '
                'differ from an unbroken run. persistent_workers=False makes it exact.'
            )
        random_state.restore(states[rank])

    @staticmethod
    def _warn_of_inexact_saves(runner: Any) -> None:
        for hook in checkpoint_hooks(runner):
            length = _epoch_length(runner)
            if hook.interval > 0 and (length or not hook.by_epoch):
                every = hook.interval * (length if length and hook.by_epoch else 1)
                # A checkpoint by iteration is saved before its epoch is counted, even at the end.
                reason = _inexact_at(runner, every, hook.interval if hook.by_epoch else 0)
                if reason and every < runner.max_iters:
                    warn(f'Some checkpoints will not resume exactly: they are saved {reason}.')

    # Saving

    def before_train_epoch(self, runner: Any) -> None:
        """By now CheckpointHook has chosen its file back end."""
        strategy = type(getattr(runner, 'strategy', None)).__name__
        if self._doomed is not None or strategy not in _ONE_FILE_STRATEGIES:
            return
        self._doomed = []
        runner.save_checkpoint = atomic_saver(
            runner.save_checkpoint, self._doomed, is_main_process()
        )
        for hook in checkpoint_hooks(runner):
            if '://' not in str(hook.out_dir):
                hook.file_backend = DeferredRemoval(hook.file_backend, self._doomed)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._gathered = None

    def after_train_iter(self, runner: Any, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        if saves_after(runner, epoch=False):
            self._gather()

    def after_train_epoch(self, runner: Any) -> None:
        self._gather()

    def before_val(self, runner: Any) -> None:
        self._gather()
        self._before_validation = random_state.capture()

    def after_val(self, runner: Any) -> None:
        # A resumed run skips the validation that followed its checkpoint, so it must not count.
        if self._before_validation is not None:
            random_state.restore(self._before_validation)
        self._before_validation = None

    def _gather(self) -> None:
        self._gathered = all_gather_object(random_state.capture())

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        if self._before_validation is not None:  # FlexibleRunner counts one too many here
            checkpoint['meta'].update(epoch=runner.epoch, iter=runner.iter)
        states = self._gathered or [random_state.capture()]
        checkpoint[KEY] = dict(version=FORMAT_VERSION, random=states, update=self._update)


def _epoch_length(runner: Any) -> int | None:
    by_iteration = isinstance(runner.train_loop, IterBasedTrainLoop)
    return None if by_iteration else len(runner.train_dataloader)


def _update_size(runner: Any) -> tuple[int, int]:
    """Return the iterations in one update, and the samples in one iteration."""
    wrappers = named_wrappers(runner.optim_wrapper).values()
    batch = getattr(getattr(runner.train_dataloader, 'batch_sampler', None), 'batch_size', 1)
    return max(map(accumulation, wrappers)), int(batch) * runner.world_size


def _refit_iteration(runner: Any, checkpoint: dict) -> list[str]:
    """Where an iteration now holds more or fewer samples, find the one at the same place."""
    info, meta = checkpoint.get('message_hub', {}).get('runtime_info', {}), checkpoint['meta']
    now, before = _epoch_length(runner), info.get('max_iters', 0) // (info.get('max_epochs') or 1)
    if now is None:
        return _refit_to_update(runner, checkpoint, old_max_iters=before)
    if before in (0, now) or not meta.get('epoch'):
        return []
    meta['iter'] = meta['epoch'] * now
    return [f'an epoch had {before} iterations and now has {now}']


def _refit_to_update(runner: Any, checkpoint: dict, old_max_iters: int) -> list[str]:
    """Under the iteration loop, keep the update if batch size was traded for accumulation."""
    count, batch = _update_size(runner)
    old_count, old_batch = checkpoint.get(KEY, {}).get('update') or (count, batch)
    same_updates = runner.max_iters * old_count == old_max_iters * count
    if count == old_count or count * batch != old_count * old_batch or not same_updates:
        return []
    checkpoint['meta']['iter'] = checkpoint['meta']['iter'] // old_count * count
    return [f'an update had {old_count} iterations and now has {count}']


def _inexact_at(runner: Any, iteration: int, epoch: int) -> str | None:
    length = _epoch_length(runner)
    if length and iteration != epoch * length:
        return 'in the middle of an epoch, which the epoch loop starts over'
    if any(iteration % accumulation(w) for w in named_wrappers(runner.optim_wrapper).values()):
        return 'inside a gradient accumulation window, whose gradients are lost'
    return None
