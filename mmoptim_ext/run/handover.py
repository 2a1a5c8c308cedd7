"""Gives the controllers what only a Runner knows: its schedulers, its lengths, `auto_scale_lr`."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.optim import BaseOptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from mmengine.utils import is_list_of
from torch.optim import Optimizer

from ..checks import ConfigError, walk_nested
from ..compat.runners import auto_scale_lr
from ..compat.schedulers import ParamScheduler, stepped
from ..logs import warn
from ..registry import class_name
from ..saved_state.group_values import GroupValues, refit_lists
from ..saved_state.schedules import Replay, describe
from ..schedulers.mistakes import ends_after_one_epoch
from ..schedulers.owner import Schedules
from ..update.controller import Controller
from ..update.engines import engine_of
from ..update.wrappers import has_epochs, named_wrappers, real_groups
from .data.position import has_other_batches, samples_done, saved_position
from .data.seeking import batches_before
from .part import RunPart
from .run import Resume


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


class Handover(RunPart):
    """Saves the config of the schedules, and sets up their replay where it has changed.

    It begins its work before the run does, so its first methods are given the runner.

    Attributes:
        was_finished: The checkpoint is from the last iteration of its run.
    """

    was_finished = False

    def __init__(self) -> None:
        self._configured: dict[str, dict] = {}
        self._replays: dict[str, Replay] = {}
        self._update: tuple[int, int] | None = None
        self._first_accumulation: int | None = None
        self._loaded_too_early = False

    def register_schedulers(self, runner: Runner) -> None:
        """Call this once the wrapper and the schedulers are built, and before they are loaded."""
        self._update = count, batch = _update_size(runner)
        scaling, first = auto_scale_lr(runner), self._first_accumulation or count
        by_name = {name: schedulers for name, _, schedulers in _schedules(runner)}
        for name, controller in controllers(runner).items():
            controller.register_schedulers(*by_name.get(name, ()))
            values, optimizer = controller.parts.get(GroupValues.name), controller.optimizer
            has_groups = isinstance(optimizer, Optimizer) and not engine_of(controller.wrapper)
            if isinstance(values, GroupValues):
                if values.names and scaling.get('enable'):
                    values.scale_lr(batch * count / (first * scaling['base_batch_size']))
            elif has_groups and not self._loaded_too_early:  # its values are the saved ones
                controller.add(GroupValues())
        for name, wrapper, schedulers in _schedules(runner):
            if name not in self._configured and not self._loaded_too_early:
                states = [scheduler.state_dict() for scheduler in schedulers]
                self._configured[name] = describe(states, real_groups(wrapper))

    def _scale_by_accumulation(self, runner: Runner) -> None:
        """Add what auto_scale_lr overlooks: a resume that trades batch size for accumulation."""
        factor = _update_size(runner)[0] / (self._first_accumulation or 1)
        if self._first_accumulation is None or factor == 1:
            return
        self._configured = {}
        for controller in controllers(runner).values():
            for group in real_groups(controller.optimizer):
                if 'max_lr' not in group:  # OneCycleLR ignores auto_scale_lr
                    group.update({k: group[k] * factor for k in {'lr', 'initial_lr'} & {*group}})
            values = controller.parts.get(GroupValues.name)
            if isinstance(values, GroupValues) and not values.names:
                controller.remove(values)  # it has recorded the lr without the factor
        for *_, schedulers in _schedules(runner):
            for scheduler in schedulers:
                refit_lists(scheduler)

    def prepare(self, runner: Runner, checkpoint: dict, resume: Resume, new_schedule: bool) -> None:
        """Fit a checkpoint's iteration and schedulers to this run, before the Runner reads them."""
        state = resume.record['parts'].get('schedules', {})
        self.was_finished = checkpoint['meta']['iter'] == _saved_info(checkpoint).get('max_iters')
        scaling = auto_scale_lr(runner)
        # Whoever edits base_batch_size has chosen the lr anew.
        base = state.get('base_batch_size', scaling.get('base_batch_size'))
        if scaling.get('enable') and base == scaling['base_batch_size'] and state.get('update'):
            self._first_accumulation = state.get('first_accumulation') or state['update'][0]
        if not isinstance(runner.optim_wrapper, BaseOptimWrapper):  # as under runner.resume()
            self._configured, self._loaded_too_early = dict(state.get('configured', {})), True
            return
        self._scale_by_accumulation(runner)
        self.register_schedulers(runner)
        if has_epochs(runner):
            change = _renumber_by_epoch(runner, checkpoint, resume)
        else:
            change = _renumber_by_update(runner, checkpoint, state.get('update'))
        if change:
            resume.is_renumbered, iteration = True, checkpoint['meta']['iter']
            resume.report.inexact(f'{change}, so the run resumes at iteration {iteration}')
        states = dict(_by_wrapper(runner, checkpoint.get('param_schedulers')))
        for name, wrapper, schedulers in _schedules(runner):
            saved = states.get(name) or []
            optimizer = _by_wrapper(runner, checkpoint.get('optimizer')).get(name) or {}
            then = state.get('configured', {}).get(name) if saved and optimizer else None
            then = then or describe(saved, optimizer.get('param_groups', []))
            replay = Replay(wrapper, schedulers, saved, then, change, new_schedule)
            states[name] = replay.states
            checkpoint['param_schedulers'] = states.get('', states)
            self._replays[name] = replay

    def before_train(self) -> None:
        runner, replays, self._replays = self.runner, self._replays, {}
        self._refuse_ignored_settings()
        for name, controller in controllers(runner).items():
            clock = controller.clock
            clock.iteration, clock.max_iters = runner.iter, runner.max_iters
            has_length = self.run.has_epochs
            clock.epoch_length = len(runner.train_dataloader) if has_length else runner.max_iters
            clock.has_epochs = has_length or runner.max_epochs > 1
            Schedules.of(controller).replay = replays.get(name) if self.run.resume else None
            controller.restart()
            controller.start()
        scaling, (count, _) = auto_scale_lr(runner), _update_size(runner)
        if scaling.get('enable') and count > 1 and not self.run.resume:
            base = scaling['base_batch_size']
            warn(
                f'auto_scale_lr goes by the samples of one iteration, and ignores that an update '
                f'has {count}. If {base} means the samples of an update, set '
                f'base_batch_size={base / count:g}.'
            )

    def _refuse_ignored_settings(self) -> None:
        runner, resume = self.runner, self.run.resume
        for _, cfg in walk_nested(runner.cfg.get('param_scheduler')):
            if isinstance(cfg, Mapping) and cfg.get('convert_to_iter_based') and 'end' not in cfg:
                is_short = len(runner.train_dataloader) < runner.max_iters
                if runner.max_epochs == 1 and is_short:
                    raise ConfigError(ends_after_one_epoch(class_name(cfg['type'])))
        if resume and self._loaded_too_early:
            keys = 'config: param_scheduler', 'config: train_cfg.max_'
            edits = [change for change in resume.changes if change.startswith(keys)]
            states = (s.state_dict() for *_, found in _schedules(runner) for s in found)
            if edits and any(map(stepped, states)):
                raise ConfigError(
                    f"After runner.resume(), MMEngine's schedulers would ignore this: {edits[0]}. "
                    'Set resume=True and load_from in the config, and only call runner.train().'
                )

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        record['parts']['schedules'] = dict(
            configured=self._configured,
            update=self._update,
            first_accumulation=self._first_accumulation,
            base_batch_size=auto_scale_lr(self.runner).get('base_batch_size'),
        )


def _saved_info(checkpoint: dict) -> dict[str, Any]:
    return checkpoint.get('message_hub', {}).get('runtime_info', {})


def _saved_length(checkpoint: dict) -> int:
    """Return the iterations in one epoch of the saved run. The iteration loop has one epoch."""
    info = _saved_info(checkpoint)
    return info.get('max_iters', 0) // (info.get('max_epochs') or 1)


def _renumber_by_epoch(runner: Runner, checkpoint: dict, resume: Resume) -> str | None:
    """Where an epoch now has more or fewer iterations, find the one at the same position."""
    meta, loader, before = checkpoint['meta'], runner.train_dataloader, _saved_length(checkpoint)
    if before in (0, now := len(loader)):
        return None
    done = min(meta['iter'] - meta['epoch'] * before, before) * now // before
    position = saved_position(resume)
    if position and not position.is_finished and has_other_batches(runner, resume, position):
        done = batches_before(loader, samples_done(runner, resume, position))
    meta['iter'] = meta['epoch'] * now + done
    return f'an epoch had {before} iterations and now has {now}'


def _renumber_by_update(
    runner: Runner, checkpoint: dict, update: tuple[int, int] | None
) -> str | None:
    """Where batch size was traded for gradient accumulation, keep the number of updates made."""
    meta, (count, batch) = checkpoint['meta'], _update_size(runner)
    old_count, old_batch = update or (count, batch)
    same_updates = runner.max_iters * old_count == _saved_length(checkpoint) * count
    if count == old_count or count * batch != old_count * old_batch or not same_updates:
        return None
    meta['iter'] = meta['iter'] // old_count * count
    return f'an update had {old_count} iterations and now has {count}'
