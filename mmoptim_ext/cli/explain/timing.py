"""Reads from a config how long its run is, and which schedulers and hooks act on its groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config
from mmengine.hooks import ParamSchedulerHook
from mmengine.registry import HOOKS, PARAM_SCHEDULERS

from ...checks import ConfigError, count
from ...hooks.annealing import LrWdAnnealingHook
from ...registry import find
from ...schedulers.stock import waits_for_validation
from .explanation import Explanation, Member

_ASSUMED_EPOCH = 1000
_SHORT_EPOCH = 100  # where the length does not matter, a short epoch is quicker to step through
ASSUMED_NOTE = f'Schedules assume {_ASSUMED_EPOCH:,} iterations an epoch; pass --iters-per-epoch.'


@dataclass(frozen=True)
class Duration:
    iterations: int
    epochs: int | None  # None under the iteration loop
    epoch_length: int
    assumed: bool  # True if the curves depend on `epoch_length`, and it is a guess


def measure_duration(explanation: Explanation) -> Duration | None:
    """Return the length of the config's run, or None if `train_cfg` gives none."""
    train = explanation.cfg.get('train_cfg') or {}
    cfgs = scheduler_cfgs(explanation, *explanation.members)
    cfgs += hooks_of(explanation.cfg, LrWdAnnealingHook)
    given = explanation.iters_per_epoch
    # The length of an epoch matters only if the run and a schedule count in different units.
    if train.get('max_epochs') is not None:
        epochs = count('train_cfg.max_epochs', train['max_epochs'], at_least=1)
        matters = any(not cfg.get('by_epoch', True) or cfg.get('warmup_iters') for cfg in cfgs)
        length = given or (_ASSUMED_EPOCH if matters else _SHORT_EPOCH)
        return Duration(epochs * length, epochs, length, assumed=matters and not given)
    if train.get('max_iters') is not None:
        iterations = count('train_cfg.max_iters', train['max_iters'], at_least=1)
        matters = any(cfg.get('convert_to_iter_based') or cfg.get('warmup_epochs') for cfg in cfgs)
        return Duration(iterations, None, given or _ASSUMED_EPOCH, assumed=matters and not given)
    return None


def scheduler_cfgs(explanation: Explanation, *members: Member) -> list[Any]:
    """Return the entries of `param_scheduler` that apply to these optimizers."""
    found: list[Any] = []
    for member in members:
        cfgs = explanation.cfg.get('param_scheduler') or []
        if isinstance(cfgs, Mapping) and 'type' not in cfgs:
            if member.name not in cfgs:
                raise ConfigError(
                    f"param_scheduler needs a 'type', or an entry for {member.name!r}."
                )
            cfgs = cfgs[member.name]
        found += cfgs if isinstance(cfgs, Sequence) else [cfgs]
    return found


def hook_cfgs(cfg: Config) -> list[Mapping[str, Any]]:
    """Return the config's default and custom hooks, and the scheduler hook that a Runner adds."""
    default = {'param_scheduler': dict(type=ParamSchedulerHook), **(cfg.get('default_hooks') or {})}
    custom = cfg.get('custom_hooks') or []
    custom = [custom] if isinstance(custom, Mapping) else custom
    return [hook for hook in [*default.values(), *custom] if isinstance(hook, Mapping)]


def hooks_of(cfg: Config, base: type = object) -> list[dict[str, Any]]:
    """Return the arguments of each hook that derives from `base`, with its class as `type`."""
    found = []
    for hook in hook_cfgs(cfg):
        cls = find(HOOKS, hook.get('type'), hook.get('_scope_') or cfg.get('default_scope'))
        if isinstance(cls, type) and issubclass(cls, base):
            arguments = {key: hook[key] for key in hook if key not in ('priority', '_scope_')}
            found.append(arguments | {'type': cls})
    return found


def _may_schedule(hook: type) -> bool:
    """Does another project's code in this hook step schedulers, or name the optimizer's groups?"""
    known = 'mmengine.', 'mmoptim_ext.'
    foreign = [cls for cls in hook.__mro__ if not cls.__module__.startswith(known)]
    methods = [f for cls in foreign for f in vars(cls).values() if hasattr(f, '__code__')]
    if methods and issubclass(hook, ParamSchedulerHook):
        return True
    return any({'param_groups', 'param_schedulers'} & {*f.__code__.co_names} for f in methods)


def not_simulated(explanation: Explanation, *members: Member) -> list[dict[str, Any]]:
    """Return the configs of the hooks and schedulers that only a real run can step."""
    hooks = [hook for hook in hooks_of(explanation.cfg) if _may_schedule(hook['type'])]
    found = [dict(hook, type=hook['type'].__name__) for hook in hooks]
    for cfg in scheduler_cfgs(explanation, *members):
        scope = cfg.get('_scope_') or explanation.cfg.get('default_scope')
        cls = find(PARAM_SCHEDULERS, cfg.get('type'), scope)
        if waits_for_validation(cls):
            found.append(dict(cfg, type=cls.__name__))
    return found
