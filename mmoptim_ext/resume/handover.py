"""Tells the controllers what only a Runner knows: its schedulers, its lengths, `auto_scale_lr`."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.optim import BaseOptimWrapper, OptimWrapperDict
from mmengine.runner import IterBasedTrainLoop, Runner
from mmengine.utils import is_list_of

from ..compat.runners import auto_scale_lr, configured_seed
from ..compat.schedulers import ParamScheduler
from ..runtime.controller import Controller
from ..runtime.wrappers import named_wrappers, real_groups
from .group_values import GroupValues
from .schedules import Replay, describe


def controllers(runner: Runner) -> dict[str, Controller]:
    return {name: Controller.of(w) for name, w in named_wrappers(runner.optim_wrapper).items()}


def _by_wrapper(runner: Runner, item: Any) -> Mapping[str, Any]:
    return (item or {}) if isinstance(runner.optim_wrapper, OptimWrapperDict) else {'': item}


def _schedules(runner: Runner) -> Iterator[tuple[str, BaseOptimWrapper, list[ParamScheduler]]]:
    for name, wrapper in named_wrappers(runner.optim_wrapper).items():
        schedulers = _by_wrapper(runner, runner.param_schedulers).get(name)
        if schedulers and is_list_of(schedulers, ParamScheduler):
            yield name, wrapper, schedulers


def _update_size(runner: Runner) -> tuple[int, int]:
    """Return the iterations in one update, and the samples in one iteration."""
    batch = getattr(getattr(runner.train_dataloader, 'batch_sampler', None), 'batch_size', 1)
    counts = (controller.clock.accumulation for controller in controllers(runner).values())
    return max(counts), int(batch) * runner.world_size


class Handover:
    """Saves the config of the schedules, and sets up their replay where it has changed."""

    def __init__(self, new_schedule: bool) -> None:
        self.new_schedule = new_schedule
        self._configured: dict[str, dict] = {}
        self._replays: dict[str, Replay] = {}
        self._update: tuple[int, int] | None = None
        self._loaded_too_early = False
        self.is_refitted = False  # the iteration has been worked out anew
        self.keeps_saved_seed = False  # the config has none

    def state_dict(self) -> dict[str, Any]:
        return dict(configured=self._configured, update=self._update)

    def introduce(self, runner: Runner) -> None:
        """Call this once the wrapper and the schedulers are built, and before they are loaded."""
        self._update, scaling = _update_size(runner), auto_scale_lr(runner)
        for controller in controllers(runner).values():
            values = controller.parts.get('values')
            if isinstance(values, GroupValues) and scaling.get('enable'):
                values.scale_lr(self._update[1] / scaling['base_batch_size'])
        for name, wrapper, schedulers in _schedules(runner):
            Controller.of(wrapper).sign_in(*schedulers, are_all=True)
            if name not in self._configured and not self._loaded_too_early:
                states = [scheduler.state_dict() for scheduler in schedulers]
                self._configured[name] = describe(states, real_groups(wrapper))

    def prepare(self, runner: Runner, checkpoint: dict, state: Mapping[str, Any]) -> list[str]:
        """Edit a checkpoint that the Runner may resume from. Return what will not be exact."""
        meta, caveats = checkpoint.get('meta', {}), []
        if not checkpoint.keys() & {'optimizer', 'optim_wrapper'}:
            caveats.append('it has no optimizer state')
        self.keeps_saved_seed = configured_seed(runner) is None and 'configured' in state
        if meta.get('seed', runner.seed) != runner.seed and not self.keeps_saved_seed:
            caveats.append(
                'the data order comes from another seed; '
                f'set randomness=dict(seed={meta["seed"]}) to keep it'
            )
        if 'iter' not in meta:
            return caveats
        if not isinstance(runner.optim_wrapper, BaseOptimWrapper):
            # Under runner.resume() nothing is built yet, and stock schedulers keep their settings.
            self._configured, self._loaded_too_early = dict(state.get('configured', {})), True
            return caveats
        self.introduce(runner)
        changes = _refit_iteration(runner, checkpoint, state.get('update'))
        self.is_refitted = bool(changes)
        caveats += [
            f'{change}, so the run goes on from iteration {meta["iter"]}' for change in changes
        ]
        states = dict(_by_wrapper(runner, checkpoint.get('param_schedulers')))
        for name, wrapper, schedulers in _schedules(runner):
            saved = states.get(name) or []
            optimizer = _by_wrapper(runner, checkpoint.get('optimizer')).get(name) or {}
            then = state.get('configured', {}).get(name) if saved and optimizer else None
            then = then or describe(saved, optimizer.get('param_groups', []))
            replay = Replay(wrapper, schedulers, then, changes, self.new_schedule)
            states[name] = replay.fresh_states if replay.replays else saved
            checkpoint['param_schedulers'] = states.get('', states)
            self._replays[name] = replay
        return caveats

    def start(self, runner: Runner, is_resumed: bool) -> None:
        replays, self._replays = self._replays, {}
        is_epochs = not isinstance(runner.train_loop, IterBasedTrainLoop)
        for name, controller in controllers(runner).items():
            clock = controller.clock
            clock.iteration, clock.max_iters = runner.iter, runner.max_iters
            clock.epoch_length = len(runner.train_dataloader) if is_epochs else runner.max_iters
            if is_resumed and name in replays:
                controller.add(replays[name])
            controller.start()


def _refit_iteration(runner: Runner, checkpoint: dict, update: tuple[int, int] | None) -> list[str]:
    """Where an iteration now holds more or fewer samples, find the one at the same place."""
    info, meta = checkpoint.get('message_hub', {}).get('runtime_info', {}), checkpoint['meta']
    before = info.get('max_iters', 0) // (info.get('max_epochs') or 1)
    if not isinstance(runner.train_loop, IterBasedTrainLoop):
        if before in (0, now := len(runner.train_dataloader)):
            return []
        within = min(meta['iter'] - meta['epoch'] * before, before)
        meta['iter'] = meta['epoch'] * now + within * now // before
        return [f'an epoch had {before} iterations and now has {now}']
    # Under the iteration loop, keep the update if batch size was traded for accumulation.
    count, batch = _update_size(runner)
    old_count, old_batch = update or (count, batch)
    same_updates = runner.max_iters * old_count == before * count
    if count == old_count or count * batch != old_count * old_batch or not same_updates:
        return []
    meta['iter'] = meta['iter'] // old_count * count
    return [f'an update had {old_count} iterations and now has {count}']
