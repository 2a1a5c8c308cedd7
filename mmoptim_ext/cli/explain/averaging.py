"""Reports the horizon of a config's EMA, and what is wrong with it."""

import math
from collections.abc import Mapping

from mmengine.hooks import EMAHook
from mmengine.registry import HOOKS
from torch import nn

from ...checks import ConfigError
from ...ema.hook import FastEMAHook
from ...ema.momentum import Momentum
from ...ema.stock import faults
from ...registry import class_name
from ..runners import has_flexible_runner
from .explanation import Explanation

_LATE = 10**9  # a step by which every momentum has settled


def _describe(explanation: Explanation, hook: EMAHook, momentum: Momentum) -> None:
    name, length = type(hook).__name__, explanation.iters_per_epoch
    accumulation = min(member.accumulation for member in explanation.members)
    batches_per_step = accumulation if isinstance(hook, FastEMAHook) else 1
    duration, moves = explanation.duration(), None
    if duration and (length or not (duration.epochs or hook.begin_epoch)):
        begin = max(hook.begin_iter - 1, (hook.begin_epoch - 1) * duration.epoch_length, 0)
        moves = math.ceil((duration.iterations - begin) / batches_per_step / momentum.interval)
    last = momentum(max(_LATE if moves is None else moves - 1, 1) * momentum.interval)
    if last * _LATE < 2:  # as in StochasticWeightAverage, whose momentum is 1 / step
        explanation.notes.append(f'{name} averages over the whole run.')
        return
    batches = momentum.interval / last * batches_per_step
    epochs = f', or {batches / length:,.1f} epochs' if length else ''
    hint = '' if length else ' Pass --iters-per-epoch to see it in epochs.'
    explanation.notes.append(
        f"{name}'s average has a horizon of {batches / accumulation:,.0f} updates{epochs}.{hint}"
    )
    if moves is None or not (left := momentum.excess(moves * momentum.interval)):
        return
    share = f'the first weights would still make up {left:.0%} of the average at the end'
    if getattr(hook, 'debias', False) is False:
        explanation.warnings.append(
            f"The run is too short for {name}'s horizon: {share}. Raise the momentum to "
            f'{5 / max(moves, 10):.1g}, or use FastEMAHook with its default `debias`.'
        )
    else:
        explanation.notes.append(f'{name} debiases, since {share}.')


def check_averages(explanation: Explanation, model: nn.Module) -> None:
    """Add the notes and warnings on each averaging hook of the config."""
    cfg = explanation.cfg
    strategy = cfg.get('strategy') if isinstance(cfg.get('strategy'), Mapping) else {}
    kind = class_name(strategy.get('type', ''))
    sharded = 'FSDP' in kind or (strategy.get('zero_optimization') or {}).get('stage') == 3
    ddp = kind == 'DDPStrategy' or (not kind and cfg.get('launcher', 'none') != 'none')
    ddp &= has_flexible_runner(cfg)
    for hook in map(HOOKS.build, explanation.hooks_of(EMAHook)):
        explanation.warnings += faults(hook, model, sharded=sharded, flexible_ddp=ddp)
        try:
            _describe(explanation, hook, Momentum(hook.ema_cfg))
        except Exception as error:  # an `ema_type` may need a run, or be no weighted mean
            if isinstance(hook, FastEMAHook) and isinstance(error, ConfigError):
                raise
