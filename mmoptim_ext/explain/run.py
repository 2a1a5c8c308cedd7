"""What a config says of its run: its length, and what schedules it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mmengine.registry import PARAM_SCHEDULERS

from ..checks import ConfigError, count
from ..registry import find
from ..schedulers.replay import waits_for_validation
from .explanation import Explanation, Part
from .scheduling_hooks import annealing_hooks, other_hooks, steps_schedulers

_ASSUMED_EPOCH = 1000
_SHORT_EPOCH = 100
ASSUMED_NOTE = f'Schedules assume {_ASSUMED_EPOCH:,} iterations an epoch; pass --iters-per-epoch.'


@dataclass(frozen=True)
class Run:
    """`epochs` is None under the iteration loop. `assumed`: the curves rest on a guessed epoch."""

    iterations: int
    epochs: int | None
    epoch_length: int
    assumed: bool


def scheduler_cfgs(explanation: Explanation, part: Part) -> list[Any]:
    cfgs = explanation.cfg.get('param_scheduler') or []
    if isinstance(cfgs, Mapping) and 'type' not in cfgs:
        if part.name not in cfgs:
            raise ConfigError(f"param_scheduler needs a 'type', or an entry for {part.name!r}.")
        cfgs = cfgs[part.name]
    return list(cfgs) if isinstance(cfgs, Sequence) else [cfgs]


def left_out(explanation: Explanation, part: Part) -> list[dict[str, Any]]:
    """Return the configs of the hooks and schedulers that only a real run can step."""
    found, scope = other_hooks(explanation.cfg), explanation.cfg.get('default_scope')
    for cfg in scheduler_cfgs(explanation, part):
        cls = find(PARAM_SCHEDULERS, cfg.get('type'), cfg.get('_scope_') or scope)
        if waits_for_validation(cls):
            found.append(dict(cfg, type=cls.__name__))
    return found


def recipe(explanation: Explanation) -> Any:
    """Return the settings that the curves follow from, beside the groups' start values."""
    train = explanation.cfg.get('train_cfg') or {}
    schedulers = [scheduler_cfgs(explanation, part) for part in explanation.parts]
    per_update = any(cfg.get('per_update') for cfgs in schedulers for cfg in cfgs)
    counts = [accumulation(explanation, part) for part in explanation.parts if per_update]
    lengths = train.get('max_epochs'), train.get('max_iters')
    hooks = annealing_hooks(explanation.cfg)
    by_role = any(
        cfg.keys() & {'groups', 'final_weight_decay'} for cfg in chain(hooks, *schedulers)
    )
    # Which schedule a tensor follows, and where its decay ends.
    roles = {e.name: (e.group, e.weight_decay_scale) for _, e in explanation.tensors() if by_role}
    order = []
    if any(isinstance(c.get('eta_max'), list | tuple) for c in chain(*schedulers)):  # by position
        order = [[e.name for e in g] for part in explanation.parts for g in part.plan.groups()]
    return schedulers, hooks, lengths, counts, roles, order, steps_schedulers(explanation.cfg)


def accumulation(explanation: Explanation, part: Part) -> int:
    strategy = explanation.cfg.get('strategy')  # DeepSpeed accumulates in its engine
    steps = strategy.get('gradient_accumulation_steps') if isinstance(strategy, Mapping) else None
    return steps or part.accumulation


def measure_run(explanation: Explanation) -> Run | None:
    train = explanation.cfg.get('train_cfg') or {}
    cfgs = [cfg for part in explanation.parts for cfg in scheduler_cfgs(explanation, part)]
    hooks = annealing_hooks(explanation.cfg)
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
