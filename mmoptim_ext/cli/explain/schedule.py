"""Runs a config's own schedulers over the whole of training, on groups with no weights."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmengine.hooks import ParamSchedulerHook
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS, PARAM_SCHEDULERS

from ...checks import ConfigError, some
from ...compat.schedulers import ParamScheduler
from ...hooks.annealing import LrWdAnnealingHook
from ...registry import class_name, lookup
from ...schedulers.base import ClosedFormScheduler
from ...schedulers.mistakes import ends_after_one_epoch
from ...schedulers.owner import Schedules
from ...schedulers.stock import iterate, waits_for_validation
from ...update.controller import Controller
from .explanation import ASSUMED_NOTE, Duration, Explanation, Member

_SAMPLES = 2000
_MOST_ITERATIONS = 5_000_000  # for schedulers that must be stepped through each one


@dataclass(frozen=True)
class Curves:
    """`values` has a table for lr, weight decay and each other key that a scheduler sets.

    A table has a row for each of `iterations`, and a column for each of the plan's `groups`.
    `is_branch` says that the lr cools down from a checkpoint, whose iteration is not known.
    """

    duration: Duration
    iterations: np.ndarray
    values: dict[str, np.ndarray]
    groups: list[dict[str, Any]]
    is_branch: bool

    def of(self, key: str) -> np.ndarray:
        """Return the table of any key. One that no scheduler sets is constant."""
        if key in self.values:
            return self.values[key]
        return np.tile(_by_group(self.groups, key), (len(self.iterations), 1))


def _by_group(groups: list[dict[str, Any]], key: str) -> list[float]:
    """Return each group's value. Of Adam's `betas`, a momentum scheduler sets the first."""
    return [float(group[key][0] if key == 'betas' else group.get(key) or 0) for group in groups]


class _NoOpOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        """Schedulers want an optimizer, but nothing is trained."""


def _build_schedulers(
    explanation: Explanation, member: Member, duration: Duration
) -> tuple[list[dict], list[ParamScheduler]]:
    """Build the schedulers as the Runner does, but on merged groups, which step much faster."""
    groups = [
        {'params': [torch.zeros(1)], **copy.deepcopy(group[0].settings())}
        for group in member.plan.groups()
    ]
    if member.groups_built != len(groups):  # MMEngine's own groups record no factors
        groups = [{key: g[key] for key in g if key != 'lr_scale'} for g in groups]
    optimizer = _NoOpOptimizer(groups, dict(member.defaults))
    wrapper = OptimWrapper(optimizer, accumulative_counts=member.accumulation)
    controller = Schedules.of(Controller.of(wrapper)).controller
    clock = controller.clock
    clock.max_iters, clock.has_epochs = duration.iterations, bool(duration.epochs)
    if not duration.assumed:  # a guess must not get a schedule refused
        clock.epoch_length = duration.epoch_length if duration.epochs else duration.iterations
    epochs = duration.epochs or 1  # the iteration loop calls its whole run one epoch
    arguments = dict(optimizer=wrapper, epoch_length=duration.epoch_length)
    schedulers = []
    try:
        for cfg in copy.deepcopy(member.schedulers):
            lookup(PARAM_SCHEDULERS, cfg['type'])  # for an unknown name, it suggests a spelling
            cfg.setdefault('end', epochs if cfg.get('by_epoch', True) else duration.iterations)
            schedulers.append(PARAM_SCHEDULERS.build(cfg, default_args=arguments))
        controller.register_schedulers(*schedulers)
        for hook in map(HOOKS.build, explanation.hooks_of(LrWdAnnealingHook)):
            schedulers += hook.build_schedulers(wrapper, duration.iterations, duration.epoch_length)
        controller.start()
    except Exception as error:
        reason = str(error).rstrip('.')
        hint = ' An epoch was assumed; pass --iters-per-epoch.' if duration.assumed else ''
        raise ConfigError(f'The schedule cannot be built: {reason}.{hint}') from error
    return optimizer.param_groups, schedulers


def _absolute_values(scheduler: ParamScheduler, member: Member) -> Iterator[str]:
    """Published recipes rely on a floor that ignores the factors, so that is not refused."""
    param = scheduler.param_name
    factors = {getattr(group[0], f'{param}_scale', 1) for group in member.plan.groups()}
    for key in ('eta_max', 'eta_min', 'min_values') if len(factors) > 1 else ():
        if len(values := set(np.ravel(getattr(scheduler, key, None) or 0))) == 1 and any(values):
            yield (
                f"{type(scheduler).__name__}'s {key.removesuffix('s')}={values.pop():g} is the "
                f'same for every group, so the {param} factors do not apply to it. They apply to '
                "CosineAnnealingLR's eta_min_ratio, and to WarmupAnnealingLR."
            )


def check(explanation: Explanation) -> list[str]:
    """Build the schedulers without running them, and return warnings, also if that fails."""
    if (duration := explanation.duration()) is None:
        return []
    found: list[str] = []
    for member in (member for member in explanation.members if member.plan.groups()):
        try:
            _, schedulers = _build_schedulers(explanation, member, duration)
        except ConfigError as error:
            return [str(error)]
        for scheduler in schedulers:
            found += _absolute_values(scheduler, member)
        if schedulers and not explanation.hooks_of(ParamSchedulerHook):
            found.append('No hook steps the schedulers: default_hooks.param_scheduler is missing.')
        for cfg in member.schedulers:
            if not duration.epochs and cfg.get('convert_to_iter_based') and 'end' not in cfg:
                found.append(ends_after_one_epoch(class_name(cfg['type'])))
    return list(dict.fromkeys(found))


def _visit(schedulers: list[ParamScheduler], duration: Duration, sampled: list) -> Iterator[None]:
    """Yield once for each sampled iteration, when the groups hold the values that it uses."""
    epoch_length = duration.epoch_length if duration.epochs else None
    if duration.iterations > _MOST_ITERATIONS or not schedulers:  # ours can jump to any step
        for t in sampled:
            epoch = t // epoch_length if epoch_length else 0
            for scheduler in schedulers:
                scheduler.seek(epoch if scheduler.by_epoch else t)
            yield
        return
    wanted, info = set(sampled), MessageHub.get_current_instance().runtime_info
    before = dict(info)
    try:  # some projects' schedulers read the time from the message hub
        for t in iterate(schedulers, duration.iterations, epoch_length):
            info.update(iter=t, epoch=t // epoch_length if epoch_length else 0)
            if t in wanted:
                yield
    finally:
        info.clear()
        info.update(before)


def _curves(explanation: Explanation, member: Member, duration: Duration) -> Curves | None:
    groups, schedulers = _build_schedulers(explanation, member, duration)
    is_stepped = explanation.hooks_of(ParamSchedulerHook)
    schedulers = [s for s in schedulers if is_stepped and not waits_for_validation(s)]
    stepwise = [type(s).__name__ for s in schedulers if not isinstance(s, ClosedFormScheduler)]
    if stepwise and duration.iterations > _MOST_ITERATIONS:
        explanation.notes.append(
            f'{stepwise[0]} is followed for at most {_MOST_ITERATIONS:,} iterations, and this run '
            f'has {duration.iterations:,}.'
        )
        return None
    # Half of the samples crowd at the start, where a warm-up may be a thousandth of the run.
    even = np.linspace(0, duration.iterations - 1, _SAMPLES)
    early = np.geomspace(1, duration.iterations, _SAMPLES) - 1
    sampled = np.union1d(even.round(), early.round()).astype(int)
    scheduled = ['betas' if getattr(s, 'use_betas', False) else s.param_name for s in schedulers]
    rows: dict[str, list] = {key: [] for key in ('lr', 'weight_decay', *scheduled)}
    try:
        for _ in _visit(schedulers, duration, sampled.tolist()):
            for key in rows:
                rows[key].append(_by_group(groups, key))
    except Exception as error:
        explanation.notes.append(f'A scheduler fails outside a real run: {error!r}.')
        return None
    if is_branch := any(getattr(s, 'from_present', False) and not s.begin for s in schedulers):
        explanation.notes.append("The cool-down starts at a checkpoint, from that file's lr.")
    return Curves(duration, sampled, {key: np.array(rows[key]) for key in rows}, groups, is_branch)


def simulate(explanation: Explanation) -> list[Curves | None]:
    """Return each optimizer's curves. None: it trains nothing, or a note says what went wrong."""
    duration, members, notes = explanation.duration(), explanation.members, explanation.notes
    if duration is None:
        notes.append('train_cfg has no max_epochs or max_iters to run a schedule over.')
    elif duration.assumed:
        notes.append(ASSUMED_NOTE)
    if names := sorted({cfg['type'] for cfg in explanation.not_simulated(*members)}):
        notes.append(f'The curves leave out {some(names)}, which only a real run can step.')
    return [
        _curves(explanation, member, duration) if duration and member.plan.groups() else None
        for member in members
    ]
