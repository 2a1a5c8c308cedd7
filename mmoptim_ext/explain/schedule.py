"""Runs a config's own schedulers over the whole of training, on groups with no weights."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS, PARAM_SCHEDULERS, DefaultScope

from ..checks import ConfigError, count
from ..hooks.annealing import LrWdAnnealingHook
from ..registry import lookup
from ..schedulers.replay import iterate, waits_for_validation
from ..schedulers.windows import ends_after_one_epoch
from .explanation import Explanation, Part

_ASSUMED_EPOCH = 1000
_SHORT_EPOCH = 100
_SAMPLES = 2000
ASSUMED_NOTE = f'Schedules assume {_ASSUMED_EPOCH:,} iterations an epoch; pass --iters-per-epoch.'


@dataclass(frozen=True)
class Run:
    """`epochs` is None under the iteration loop. `assumed`: the curves rest on a guessed epoch."""

    iterations: int
    epochs: int | None
    epoch_length: int
    assumed: bool


@dataclass(frozen=True)
class Curves:
    """A row for each of `iterations`, and a column for each of the plan's groups."""

    run: Run
    iterations: np.ndarray
    lr: np.ndarray
    weight_decay: np.ndarray


class _Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        """Schedulers want an optimizer, but nothing is trained."""


def _scheduler_cfgs(explanation: Explanation, part: Part) -> list[Any]:
    cfgs = explanation.cfg.get('param_scheduler') or []
    if isinstance(cfgs, Mapping) and 'type' not in cfgs:
        if part.name not in cfgs:
            raise ConfigError(f"param_scheduler needs a 'type', or an entry for {part.name!r}.")
        cfgs = cfgs[part.name]
    return list(cfgs) if isinstance(cfgs, Sequence) else [cfgs]


def _hook_cfgs(explanation: Explanation) -> list[Any]:
    cfg = explanation.cfg
    found = []
    for hook in [*(cfg.get('default_hooks') or {}).values(), *(cfg.get('custom_hooks') or [])]:
        kind = hook.get('type') if isinstance(hook, Mapping) else None
        with HOOKS.switch_scope_and_registry(cfg.get('default_scope')) as hooks:
            cls = hooks.get(kind) if isinstance(kind, str) else kind
        if isinstance(cls, type) and issubclass(cls, LrWdAnnealingHook):
            found.append({**{k: v for k, v in hook.items() if k != 'priority'}, 'type': cls})
    return found


def recipe(explanation: Explanation) -> Any:
    """Return the settings that the curves follow from, beside the groups' start values."""
    train = explanation.cfg.get('train_cfg') or {}
    schedulers = [_scheduler_cfgs(explanation, part) for part in explanation.parts]
    per_update = any(cfg.get('per_update') for cfgs in schedulers for cfg in cfgs)
    counts = [_accumulation(explanation, part) for part in explanation.parts if per_update]
    lengths = train.get('max_epochs'), train.get('max_iters')
    hooks = _hook_cfgs(explanation)
    by_role = any(
        cfg.keys() & {'groups', 'final_weight_decay'} for cfg in chain(hooks, *schedulers)
    )
    # Which schedule a tensor follows, and where its decay ends.
    roles = {e.name: (e.group, e.weight_decay_scale) for _, e in explanation.tensors() if by_role}
    return schedulers, hooks, lengths, counts, roles


def _accumulation(explanation: Explanation, part: Part) -> int:
    strategy = explanation.cfg.get('strategy')  # DeepSpeed accumulates in its engine
    steps = strategy.get('gradient_accumulation_steps') if isinstance(strategy, Mapping) else None
    return steps or part.accumulation


def measure_run(explanation: Explanation) -> Run | None:
    train = explanation.cfg.get('train_cfg') or {}
    cfgs = [cfg for part in explanation.parts for cfg in _scheduler_cfgs(explanation, part)]
    hooks = _hook_cfgs(explanation)
    given = explanation.iters_per_epoch
    length = given or _ASSUMED_EPOCH
    if train.get('max_epochs') is not None:
        epochs = count('train_cfg.max_epochs', train['max_epochs'], at_least=1)
        mixed = any(not c.get('by_epoch', True) for c in cfgs) or any(
            hook.get('warmup_iters') for hook in hooks
        )
        if not (given or mixed):  # all is in epochs, so any length draws the same curves
            length = _SHORT_EPOCH
        return Run(epochs * length, epochs, length, assumed=mixed and not given)
    if train.get('max_iters') is not None:
        mixed = any(c.get('convert_to_iter_based') for c in cfgs) or any(
            hook.get('warmup_epochs') for hook in hooks
        )
        iterations = count('train_cfg.max_iters', train['max_iters'], at_least=1)
        return Run(iterations, None, length, assumed=mixed and not given)
    return None


def _build(explanation: Explanation, part: Part, run: Run) -> tuple[list[dict], list[Any]]:
    """Do as the Runner does, but on merged groups: a thousand would take minutes to step."""
    groups = [
        {'params': [torch.zeros(1)], **copy.deepcopy(group[0].settings())}
        for group in part.plan.groups()
    ]
    optimizer = _Idle(groups, dict(part.defaults))
    wrapper = OptimWrapper(optimizer, accumulative_counts=_accumulation(explanation, part))
    wrapper.initialize_count_status(torch.nn.Module(), 0, run.iterations)
    schedulers = []
    with DefaultScope.overwrite_default_scope(explanation.cfg.get('default_scope', 'mmengine')):
        for cfg in copy.deepcopy(_scheduler_cfgs(explanation, part)):
            if '_scope_' not in cfg:
                lookup(PARAM_SCHEDULERS, cfg.get('type'))  # for its better message
            # The iteration loop calls its whole run one epoch.
            cfg.setdefault('end', run.epochs or 1 if cfg.get('by_epoch', True) else run.iterations)
            arguments = dict(optimizer=wrapper, epoch_length=run.epoch_length)
            schedulers.append(PARAM_SCHEDULERS.build(cfg, default_args=arguments))
        for cfg in _hook_cfgs(explanation):
            hook = HOOKS.build(cfg)
            schedulers += hook.build_schedulers(wrapper, run.iterations, run.epoch_length)
    wrapper.get_lr()  # each iteration opens with this, and our schedulers wait for the first
    return optimizer.param_groups, schedulers


def _fault(error: Exception, run: Run | None) -> str:
    guess = ' An epoch was assumed; pass --iters-per-epoch.' if run and run.assumed else ''
    return f'The schedule cannot be built: {str(error).rstrip(".")}.{guess}'


def faults(explanation: Explanation) -> list[str]:
    """Build the schedulers, which is quick, and say if that fails. The groups still stand."""
    run, schedulers = None, []
    try:
        run = measure_run(explanation)
        for part in explanation.parts:
            if run and part.plan.groups():
                schedulers += _build(explanation, part, run)[1]
    except Exception as error:
        return [_fault(error, run)]
    if run is None or run.epochs:
        return []
    idle = [
        f'{type(scheduler).__name__} never steps: it counts epochs, and this run has none. Give it '
        'by_epoch=False.'
        for scheduler in schedulers
        if scheduler.by_epoch and not waits_for_validation(scheduler)
    ]
    cut_short = [
        ends_after_one_epoch(getattr(cfg['type'], '__name__', cfg['type']))
        for part in explanation.parts
        for cfg in _scheduler_cfgs(explanation, part)
        if cfg.get('convert_to_iter_based') and 'end' not in cfg
    ]
    return idle + cut_short


def _replay(explanation: Explanation, part: Part, run: Run) -> Curves:
    try:
        groups, schedulers = _build(explanation, part, run)
    except Exception as error:
        raise ConfigError(_fault(error, run)) from error
    if any(map(waits_for_validation, schedulers)):
        explanation.notes.append('The curves leave out schedulers that wait for validation.')
    # Half of the samples go to the start, where a warm-up may be a thousandth of the run.
    last = run.iterations - 1
    spaced = [np.linspace(0, last, _SAMPLES), np.geomspace(1, last + 1, _SAMPLES) - 1]
    sampled = np.unique(np.concatenate(spaced).round().astype(int))
    wanted, rows = set(sampled.tolist()), []
    for t in iterate(schedulers, run.iterations, run.epochs and run.epoch_length):
        if t in wanted:
            rows.append([[float(g.get(k) or 0) for g in groups] for k in ('lr', 'weight_decay')])
    values = np.array(rows)
    return Curves(run, sampled, values[:, 0], values[:, 1])


def simulate(explanation: Explanation) -> list[Curves | None]:
    """Return the curves of each part; None if it trains nothing or the run has no length."""
    run = measure_run(explanation)
    if run is None:
        explanation.notes.append('train_cfg has no max_epochs or max_iters to run a schedule over.')
    elif run.assumed:
        explanation.notes.append(ASSUMED_NOTE)
    return [
        _replay(explanation, part, run) if run and part.plan.groups() else None
        for part in explanation.parts
    ]
