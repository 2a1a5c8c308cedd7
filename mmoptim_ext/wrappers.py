"""What we need to know of an optimizer wrapper, and MMEngine does not expose."""

import gc
from collections.abc import Callable
from typing import Any

from mmengine.logging import MessageHub
from mmengine.optim import BaseOptimWrapper, OptimWrapperDict, _ParamScheduler


def named_wrappers(wrapper: Any) -> dict[str, Any]:
    """Return the members of an OptimWrapperDict, or a lone wrapper under the name ''."""
    return dict(wrapper.items()) if isinstance(wrapper, OptimWrapperDict) else {'': wrapper}


def real_groups(optimizer: Any) -> list[dict]:
    """Return the groups of an optimizer or a wrapper, less the stand-in for `base_lr`."""
    if isinstance(optimizer, BaseOptimWrapper):
        optimizer = optimizer.optimizer
    return optimizer.param_groups


def accumulation(wrapper: Any) -> int:
    """Return the number of iterations in one update."""
    if hasattr(wrapper, '_accumulative_counts'):
        return wrapper._accumulative_counts
    engine = getattr(wrapper, 'model', None)  # DeepSpeed accumulates in its engine
    return engine.gradient_accumulation_steps() if engine is not None else 1


def run_length(wrapper: Any) -> int | None:
    """Return the number of iterations in the run, once a Runner has started it."""
    known = getattr(wrapper, '_max_counts', None)
    if known is None:
        return MessageHub.get_current_instance().get_info('max_iters')
    return known if known > 0 else None


def schedulers_of(wrapper: Any) -> list[Any]:
    """Return the live schedulers that act on `wrapper`.

    A scheduler knows its wrapper but not the reverse, and a plugin is never handed the Runner,
    so the garbage collector is asked. That takes tens of milliseconds: never call it per step.
    """
    holders = gc.get_referrers(wrapper)
    # Where an instance has a dict of its own, the dict is what refers to the wrapper.
    attributes = [h for h in holders if type(h) is dict and 'param_name' in h]
    if attributes:
        holders += gc.get_referrers(*attributes)
    found = {id(h): h for h in holders if issubclass(type(h), _ParamScheduler)}
    return [s for s in found.values() if s.optimizer is wrapper]


class _FirstUse:
    """Stands in for some methods of an object until one of them is called."""

    def __init__(self, target: Any, methods: tuple[str, ...]) -> None:
        self.callbacks: list[Callable[[Any], None]] = []
        self.target = target
        self.shadowed = {name: vars(target).get(name) for name in methods if hasattr(target, name)}
        for name in self.shadowed:
            setattr(target, name, self._trigger(getattr(target, name)))

    def _trigger(self, method: Callable) -> Callable:
        def trigger(*args: Any, **kwargs: Any) -> Any:
            fire_first_use(self.target)
            return method(*args, **kwargs)

        return trigger

    def fire(self) -> None:
        for name, shadowed in self.shadowed.items():
            if shadowed is None:
                delattr(self.target, name)
            else:
                setattr(self.target, name, shadowed)
        for callback in self.callbacks:
            callback(self.target)


def before_first_use(
    target: Any,
    callback: Callable[[Any], None],
    *,
    methods: tuple[str, ...] = ('get_lr', 'backward'),
    first: bool = False,
) -> None:
    """Call `callback(target)` once, just before the next call of one of its `methods`.

    The default methods open every iteration of a wrapper. By then all schedulers are built and
    all state is loaded, whichever runner and whichever order the train script uses.
    """
    if '_first_use' not in vars(target):
        target._first_use = _FirstUse(target, methods)
    callbacks = target._first_use.callbacks
    if callback not in callbacks:
        callbacks.insert(0 if first else len(callbacks), callback)


def fire_first_use(target: Any) -> None:
    """Run now whatever `before_first_use` has left waiting on `target`."""
    waiting = vars(target).pop('_first_use', None)
    if waiting is not None:
        waiting.fire()
