"""What a config says of its run: its length, and what schedules it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mmengine.registry import PARAM_SCHEDULERS

from ..checks import ConfigError, count
from ..registry import find
from ..schedulers.replay import waits_for_validation
from .explanation import Explanation, Member
from .scheduling_hooks import annealing_hooks, other_hooks, steps_schedulers

_ASSUMED_EPOCH = 1000
_SHORT_EPOCH = 100
ASSUMED_NOTE = f'Schedules assume {_ASSUMED_EPOCH:,} iterations an epoch; pass --iters-per-epoch.'


@dataclass(frozen=True)
class Run:
    """`epochs` is None under the iteration loop. `assumed` says that `epoch_length` is a guess."""

    iterations: int
    epochs: int | None
    epoch_length: int
    assumed: bool


def scheduler_cfgs(explanation: Explanation, member: Member) -> list[Any]:
    cfgs = explanation.cfg.get('param_scheduler') or []
    if isinstance(cfgs, Mapping) and 'type' not in cfgs:
        if member.name not in cfgs:
            raise ConfigError(f"param_scheduler needs a 'type', or an entry for {member.name!r}.")
        cfgs = cfgs[member.name]
    return list(cfgs) if isinstance(cfgs, Sequence) else [cfgs]


def not_simulated(explanation: Explanation, member: Member) -> list[dict[str, Any]]:
    """Return the configs of the hooks and schedulers that only a real run can step."""
    found, scope = other_hooks(explanation.cfg), explanation.cfg.get('default_scope')
    for cfg in scheduler_cfgs(explanation, member):
        cls = find(PARAM_SCHEDULERS, cfg.get('type'), cfg.get('_scope_') or scope)
        if waits_for_validation(cls):
            found.append(dict(cfg, type=cls.__name__))
    return found


def names_not_simulated(explanation: Explanation) -> set[str]:
    members = explanation.members
    return {cfg['type'] for member in members for cfg in not_simulated(explanation, member)}


def schedule_settings(explanation: Explanation) -> tuple:
    """Return the settings that the curves follow from, beside the groups' start values."""
    train = explanation.cfg.get('train_cfg') or {}
    schedulers = [scheduler_cfgs(explanation, member) for member in explanation.members]
    per_update = any(cfg.get('per_update') for cfgs in schedulers for cfg in cfgs)
    counts = [accumulation(explanation, member) for member in explanation.members if per_update]
    lengths = train.get('max_epochs'), train.get('max_iters')
    hooks = annealing_hooks(explanation.cfg)
    by_role = any(
        cfg.keys() & {'groups', 'final_weight_decay'} for cfg in chain(hooks, *schedulers)
    )
    # Which schedule a tensor follows, and where its decay ends.
    roles = {e.name: (e.group, e.weight_decay_scale) for _, e in explanation.tensors() if by_role}
    order = []
    if any(isinstance(c.get('eta_max'), list | tuple) for c in chain(*schedulers)):  # by position
        order = [[entry.name for entry in group] for _, group in explanation.groups()]
    return schedulers, hooks, lengths, counts, roles, order, steps_schedulers(explanation.cfg)


def accumulation(explanation: Explanation, member: Member) -> int:
    strategy = explanation.cfg.get('strategy')  # DeepSpeed accumulates in its engine
    steps = strategy.get('gradient_accumulation_steps') if isinstance(strategy, Mapping) else None
    return steps or member.accumulation


def measure_run(explanation: Explanation) -> Run | None:
    train = explanation.cfg.get('train_cfg') or {}
    cfgs = [cfg for member in explanation.members for cfg in scheduler_cfgs(explanation, member)]
    hooks = annealing_hooks(explanation.cfg)
    given = explanation.iters_per_epoch
    length = given or _ASSUMED_EPOCH
    if train.get('max_epochs') is not None:
        epochs = count('train_cfg.max_epochs', train['max_epochs'], at_least=1)
        needs_length = any(not c.get('by_epoch', True) for c in cfgs) or any(
            hook.get('warmup_iters') for hook in hooks
        )
        if not (given or needs_length):  # all is in epochs, so any length draws the same curves
            length = _SHORT_EPOCH
        return Run(epochs * length, epochs, length, assumed=needs_length and not given)
    if train.get('max_iters') is not None:
        needs_length = any(c.get('convert_to_iter_based') for c in cfgs) or any(
            hook.get('warmup_epochs') for hook in hooks
        )
        iterations = count('train_cfg.max_iters', train['max_iters'], at_least=1)
        return Run(iterations, None, length, assumed=needs_length and not given)
    return None
