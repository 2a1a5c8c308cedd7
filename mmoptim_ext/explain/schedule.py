"""Runs a config's own schedulers over the whole of training, on groups with no weights."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS, PARAM_SCHEDULERS, DefaultScope

from ..checks import ConfigError, some
from ..compat.schedulers import ParamScheduler
from ..registry import class_name, lookup
from ..schedulers.base import ClosedFormScheduler
from ..schedulers.replay import iterate, waits_for_validation
from ..schedulers.windows import ends_after_one_epoch
from .explanation import Explanation, Member
from .run import ASSUMED_NOTE, Run, accumulation, measure_run, names_not_simulated, scheduler_cfgs
from .scheduler_checks import scheduler_warnings
from .scheduling_hooks import annealing_hooks, steps_schedulers

_SAMPLES = 2000
_MOST_ITERATIONS = 5_000_000  # for schedulers that must be stepped through each one


@dataclass(frozen=True)
class Curves:
    """`values` has a table for lr, weight decay and each other key that a scheduler sets.

    A table has a row for each of `iterations`, and a column for each of the plan's `groups`.
    """

    run: Run
    iterations: np.ndarray
    values: dict[str, np.ndarray]
    groups: list[dict[str, Any]]

    @property
    def lr(self) -> np.ndarray:
        return self.values['lr']

    @property
    def weight_decay(self) -> np.ndarray:
        return self.values['weight_decay']

    def of(self, key: str) -> np.ndarray:
        if key in self.values:
            return self.values[key]
        return np.tile(_row(self.groups, key), (len(self.iterations), 1))


def _row(groups: list[dict[str, Any]], key: str) -> list[float]:
    """A momentum scheduler sets the first of Adam's `betas`."""
    return [float(group[key][0] if key == 'betas' else group.get(key) or 0) for group in groups]


class _NoOpOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        """Schedulers want an optimizer, but nothing is trained."""


def _build(
    explanation: Explanation, member: Member, run: Run
) -> tuple[list[dict], list[ParamScheduler]]:
    """Do as the Runner does, but on merged groups: a thousand would take minutes to step."""
    groups = [
        {'params': [torch.zeros(1)], **copy.deepcopy(group[0].settings())}
        for group in member.plan.groups()
    ]
    optimizer = _NoOpOptimizer(groups, dict(member.defaults))
    wrapper = OptimWrapper(optimizer, accumulative_counts=accumulation(explanation, member))
    wrapper.initialize_count_status(torch.nn.Module(), 0, run.iterations)
    epochs = run.epochs or 1  # the iteration loop calls its whole run one epoch
    schedulers = []
    with DefaultScope.overwrite_default_scope(explanation.cfg.get('default_scope', 'mmengine')):
        for cfg in copy.deepcopy(scheduler_cfgs(explanation, member)):
            if '_scope_' not in cfg:
                lookup(PARAM_SCHEDULERS, cfg.get('type'))  # for its better message
            cfg.setdefault('end', epochs if cfg.get('by_epoch', True) else run.iterations)
            arguments = dict(optimizer=wrapper, epoch_length=run.epoch_length)
            schedulers.append(PARAM_SCHEDULERS.build(cfg, default_args=arguments))
        for cfg in annealing_hooks(explanation.cfg):
            hook = HOOKS.build(cfg)
            schedulers += hook.build_schedulers(wrapper, run.iterations, run.epoch_length)
    wrapper.get_lr()  # each iteration opens with this, and our schedulers wait for the first
    return optimizer.param_groups, schedulers


def _why_not_built(error: Exception, run: Run | None) -> str:
    guess = ' An epoch was assumed; pass --iters-per-epoch.' if run and run.assumed else ''
    return f'The schedule cannot be built: {str(error).rstrip(".")}.{guess}'


def check(explanation: Explanation) -> list[str]:
    """Build the schedulers, which is quick, and return warnings. A failure to build is one."""
    run, schedulers = None, []
    try:
        run = measure_run(explanation)
        for member in explanation.members:
            if run and member.plan.groups():
                schedulers += _build(explanation, member, run)[1]
    except Exception as error:
        return [_why_not_built(error, run)]
    found = list(scheduler_warnings(schedulers, has_epochs=bool(run and run.epochs)))
    if schedulers and not steps_schedulers(explanation.cfg):
        found.append('No hook steps the schedulers: default_hooks.param_scheduler is missing.')
    cut_short = [
        ends_after_one_epoch(class_name(cfg['type']))
        for member in explanation.members
        for cfg in scheduler_cfgs(explanation, member)
        if run and not run.epochs and cfg.get('convert_to_iter_based') and 'end' not in cfg
    ]
    return list(dict.fromkeys(found + cut_short))


def _visit(schedulers: list[ParamScheduler], run: Run, sampled: list[int]) -> Iterator[None]:
    """Pause at each of the sampled iterations, while the groups hold its values."""
    epoch = run.epoch_length if run.epochs else run.iterations
    if run.iterations > _MOST_ITERATIONS or not schedulers:
        for t in sampled:
            for scheduler in schedulers:
                scheduler.seek(t // epoch if scheduler.by_epoch else t)
            yield
        return
    wanted, info = set(sampled), MessageHub.get_current_instance().runtime_info
    before = dict(info)
    try:  # some projects' schedulers read the time from the message hub
        for t in iterate(schedulers, run.iterations, run.epochs and run.epoch_length):
            info['iter'], info['epoch'] = t, t // epoch
            if t in wanted:
                yield
    finally:
        info.clear()
        info.update(before)


def _replay(explanation: Explanation, member: Member, run: Run) -> Curves | None:
    try:
        groups, schedulers = _build(explanation, member, run)
    except Exception as error:
        raise ConfigError(_why_not_built(error, run)) from error
    steps = steps_schedulers(explanation.cfg)
    schedulers = [s for s in schedulers if steps and not waits_for_validation(s)]
    stepwise = [type(s).__name__ for s in schedulers if not isinstance(s, ClosedFormScheduler)]
    if stepwise and run.iterations > _MOST_ITERATIONS:
        explanation.notes.append(
            f'{stepwise[0]} is followed for at most {_MOST_ITERATIONS:,} iterations, and this run '
            f'has {run.iterations:,}.'
        )
        return None
    # Half of the samples go to the start, where a warm-up may be a thousandth of the run.
    last = run.iterations - 1
    spaced = [np.linspace(0, last, _SAMPLES), np.geomspace(1, last + 1, _SAMPLES) - 1]
    sampled = np.unique(np.concatenate(spaced).round().astype(int))
    scheduled = ['betas' if getattr(s, 'use_betas', False) else s.param_name for s in schedulers]
    keys = dict.fromkeys(['lr', 'weight_decay', *scheduled])
    try:
        rows = [[_row(groups, k) for k in keys] for _ in _visit(schedulers, run, sampled.tolist())]
    except Exception as error:
        explanation.notes.append(f'A scheduler fails outside a real run: {error!r}.')
        return None
    return Curves(run, sampled, dict(zip(keys, np.array(rows).swapaxes(0, 1))), groups)


def simulate(explanation: Explanation) -> list[Curves | None]:
    """Return the curves of each member; None if it trains nothing, or if a note says why not."""
    run = measure_run(explanation)
    if run is None:
        explanation.notes.append('train_cfg has no max_epochs or max_iters to run a schedule over.')
    elif run.assumed:
        explanation.notes.append(ASSUMED_NOTE)
    if names := names_not_simulated(explanation):
        explanation.notes.append(
            f'The curves leave out {some(sorted(names))}, which only a real run can step.'
        )
    return [
        _replay(explanation, member, run) if run and member.plan.groups() else None
        for member in explanation.members
    ]
