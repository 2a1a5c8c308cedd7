"""What Runner and FlexibleRunner keep to themselves. Read in mmengine 0.10.6 to 0.11."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mmengine.runner import BaseLoop, FlexibleRunner, Runner
from mmengine.runner.checkpoint import CheckpointLoader

from .strategies import DeepSpeedStrategy, FSDPStrategy

# The modules that have imported MMEngine's functions for checkpoint files by name.
_USERS = ('runner.checkpoint', 'runner.runner', 'runner._flexible_runner', '_strategy.deepspeed')


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Give one object or module another attribute for a while."""
    attributes = vars(owner)
    hidden, attributes[name] = attributes.get(name, attributes), value
    try:
        yield
    finally:
        attributes[name] = hidden
        if hidden is attributes:
            del attributes[name]


@contextlib.contextmanager
def replaced_function(name: str, function: Callable) -> Iterator[None]:
    """Replace a function of `mmengine.runner.checkpoint` wherever runners call it."""
    with contextlib.ExitStack() as stack:
        for module in (sys.modules.get(f'mmengine.{user}') for user in _USERS):
            if hasattr(module, name):
                stack.enter_context(replaced(module, name, function))
        yield


def registered_loader(prefix: str) -> Callable:
    return CheckpointLoader._schemes[prefix]


def calling_runner() -> Runner | None:
    """Return the runner on whose behalf this code runs. A checkpoint loader is not told."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(runner := frame.f_locals.get('self'), Runner | FlexibleRunner):
            return runner if hasattr(runner, '_hooks') else None  # it may still be being built
        frame = frame.f_back
    return None


def has_train_loop(runner: Runner) -> bool:
    """`runner.train_loop` would build it, and the training data with it."""
    return isinstance(runner._train_loop, BaseLoop)


def is_about_to_load(runner: Runner) -> bool:
    """Does the config's `load_from` or `resume` still have to be acted on?"""
    return bool(runner._resume or runner._load_from) and not runner._has_loaded


def is_about_to_resume(runner: Runner) -> bool:
    return bool(runner._resume) and not runner._has_loaded


def is_sharding(runner: Runner | None) -> bool:
    """Does it have a strategy from strategies/? Only FlexibleRunner has one at all."""
    return getattr(getattr(runner, 'strategy', None), 'is_sharding', False)


def saves_on_all_ranks(runner: Runner) -> bool:
    """Ours gather the shards, and MMEngine's own write them into one folder."""
    strategy = getattr(runner, 'strategy', None)
    return is_sharding(runner) or isinstance(strategy, FSDPStrategy | DeepSpeedStrategy)


def auto_scale_lr(runner: Runner) -> dict:
    return getattr(runner, 'auto_scale_lr', None) or getattr(runner, '_auto_scale_lr', None) or {}


def configured_seed(runner: Runner) -> int | None:
    strategy = getattr(runner, 'strategy', None)
    return (strategy._randomness if strategy else runner._randomness_cfg).get('seed')


def val_interval(runner: Runner) -> int:
    """Return the interval that holds now, under `dynamic_intervals` too."""
    runner.train_loop._decide_current_val_interval()
    return runner.train_loop.val_interval
