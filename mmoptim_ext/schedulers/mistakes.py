"""Finds schedules that would not do what the config says. Each message has the cure."""

from collections.abc import Iterator
from typing import Any

from mmengine.optim.scheduler import LinearParamScheduler, PolyParamScheduler

from ..compat.schedulers import ParamScheduler
from ..update.controller import Controller
from .stock import waits_for_validation
from .windows import is_ours, window


def ends_after_one_epoch(name: str) -> str:
    return (
        f'{name} ends after one pass over the data: with convert_to_iter_based, the iteration loop '
        'fills in end=1. Give it an end in epochs, or count iterations with by_epoch=False.'
    )


def find_mistakes(controller: Controller) -> Iterator[str]:
    groups = controller.optimizer.param_groups
    peaks = {group.get('max_lr') for group in groups}
    if len(peaks) == 1 and None not in peaks and len({g.get('lr_scale') for g in groups}) > 1:
        scaled = [g['max_lr'] * g.get('lr_scale', 1) for g in controller.groups() if 'max_lr' in g]
        yield (
            'OneCycleLR gives all groups one lr, which would erase their lr factors. Give it '
            f'eta_max=[{", ".join(f"{peak:g}" for peak in scaled)}], or use WarmupAnnealingLR with '
            'warmup_ratio=0.3 and start_ratio=0.04, and put the peak into optimizer.lr.'
        )
    is_certain = controller.knows_all_schedulers
    is_zero = [group.get('initial_lr') == 0 for group in groups]
    for scheduler in filter(lambda s: isinstance(s, ParamScheduler), controller.schedulers()):
        has_floor = scheduler.param_name == 'lr' and getattr(scheduler, 'eta_min', None)
        if has_floor and any(is_zero) and not all(is_zero):
            yield (
                "A scheduler's eta_min is the same for every group, so it would train the tensors "
                'that have lr_mult=0. Set eta_min=0, or give them freeze=True in a rule, or use '
                "the scheduler's eta_min_ratio if it has one."
            )
        # Without the hook, a run of one epoch cannot be told from the iteration loop.
        is_spared = scheduler.is_constant() if is_ours(scheduler) else not is_certain
        counts_epochs = scheduler.by_epoch and not waits_for_validation(scheduler)
        if counts_epochs and controller.clock.has_epochs is False and not is_spared:
            yield (
                f'{type(scheduler).__name__} would never step: it counts epochs, and this run is '
                'a single one. Give it by_epoch=False, and its lengths in iterations.'
            )


def _ends_at_zero(scheduler: Any) -> bool:
    if is_ours(scheduler):
        return not scheduler.groups and not scheduler.value(1.0, scheduler.span, scheduler.span)
    if isinstance(scheduler, PolyParamScheduler):
        return not scheduler.eta_min
    return isinstance(scheduler, LinearParamScheduler) and not scheduler.end_factor


def idles_at_zero(controller: Controller) -> str | None:
    """Would the run continue at lr 0 after its last schedule, as when it has been extended?"""
    clock, optimizer = controller.clock, controller.optimizer
    known = [s for s in controller.schedulers() if getattr(s, 'param_name', None) == 'lr']
    if not (known and clock.max_iters and clock.epoch_length):
        return None
    stopped = [other for s in filter(is_ours, known) for other in s.predecessors]
    ends = {s: window(s, clock)[1] for s in known if s not in stopped}
    end = max([clock.iteration, *ends.values()])
    if end > clock.iteration:
        is_zero = all(_ends_at_zero(s) for s in ends if ends[s] == end)
    else:
        is_zero = not any(group.get('lr', 1) for group in optimizer.param_groups)
    if not is_zero or clock.max_iters - end <= 1 or not optimizer.defaults.get('lr'):
        return None
    message = (
        f'The lr is 0 from iteration {end}, and the run has {clock.max_iters}. Raise the `end` of '
        'the last lr scheduler, or leave it out so that it follows the length of the run.'
    )
    if controller.knows_all_schedulers or not clock.iteration:
        return message
    return (
        f"{message} MMEngine's schedulers resume with their saved `end`, unless you add "
        "default_hooks.resume=dict(type='mmoptim_ext.SafeResumeHook') to the config."
    )
