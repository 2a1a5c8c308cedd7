"""Finds the hooks of a config that affect its schedule."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config
from mmengine.hooks import ParamSchedulerHook
from mmengine.registry import HOOKS

from ..hooks.annealing import LrWdAnnealingHook
from ..registry import find

_NOT_ARGUMENTS = ('type', 'priority', '_scope_')


def hook_cfgs(cfg: Config) -> list[Mapping[str, Any]]:
    """Return the config's default and custom hooks, and the scheduler hook that a Runner adds."""
    default = {'param_scheduler': dict(type=ParamSchedulerHook), **(cfg.get('default_hooks') or {})}
    custom = cfg.get('custom_hooks') or []
    custom = [custom] if isinstance(custom, Mapping) else custom
    return [hook for hook in [*default.values(), *custom] if isinstance(hook, Mapping)]


def _hooks(cfg: Config) -> Iterator[tuple[type, dict[str, Any]]]:
    """Yield each hook's class and arguments."""
    for hook in hook_cfgs(cfg):
        cls = find(HOOKS, hook.get('type'), hook.get('_scope_') or cfg.get('default_scope'))
        if isinstance(cls, type):
            yield cls, {key: hook[key] for key in hook if key not in _NOT_ARGUMENTS}


def _touches_groups(cls: type) -> bool:
    """Tell whether a hook's own code schedules, or names the optimizer's groups."""
    others = [c for c in cls.__mro__ if not c.__module__.startswith(('mmengine.', 'mmoptim_ext.'))]
    codes = [f.__code__ for c in others for f in vars(c).values() if hasattr(f, '__code__')]
    names = {name for code in codes for name in code.co_names}
    is_scheduler_hook = codes and issubclass(cls, ParamSchedulerHook)
    return bool(is_scheduler_hook or names & {'param_groups', 'param_schedulers'})


def annealing_hooks(cfg: Config) -> list[dict[str, Any]]:
    return [dict(own, type=cls) for cls, own in _hooks(cfg) if issubclass(cls, LrWdAnnealingHook)]


def other_hooks(cfg: Config) -> list[dict[str, Any]]:
    """Return the hooks that may set the lr or an option, and need a real run to do it."""
    return [dict(type=cls.__name__, **own) for cls, own in _hooks(cfg) if _touches_groups(cls)]


def steps_schedulers(cfg: Config) -> bool:
    return any(issubclass(cls, ParamSchedulerHook) for cls, _ in _hooks(cfg))
