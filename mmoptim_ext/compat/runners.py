"""What Runner and FlexibleRunner keep to themselves. Read in mmengine 0.10.6 to 0.11."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mmengine.hooks import DistSamplerSeedHook
from mmengine.runner import BaseLoop, FlexibleRunner, Runner

from .strategies import DeepSpeedStrategy, FSDPStrategy

_ABSENT = object()
# The modules that have imported MMEngine's functions for checkpoint files by name.
_USERS = (
    'runner',
    'runner.checkpoint',
    'runner.runner',
    'runner._flexible_runner',
    '_strategy.deepspeed',
)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of an object, class or module for the length of the block."""
    hidden = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if hidden is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, hidden)


@contextlib.contextmanager
def replaced_function(name: str, function: Callable) -> Iterator[None]:
    """Replace a function of `mmengine.runner.checkpoint` wherever runners call it."""
    with contextlib.ExitStack() as stack:
        for module in (sys.modules.get(f'mmengine.{user}') for user in _USERS):
            if hasattr(module, name):
                stack.enter_context(replaced(module, name, function))
        yield


def has_train_loop(runner: Runner) -> bool:
    """`runner.train_loop` would build it, and the training data with it."""
    return isinstance(runner._train_loop, BaseLoop)


def has_loaded(runner: Runner) -> bool:
    return runner._has_loaded


def start_settings(runner: Runner) -> tuple[bool, str | None]:
    """Return `resume` and `load_from`. FlexibleRunner's `resume` may be the path itself."""
    if isinstance(runner, FlexibleRunner) and isinstance(runner._resume, str):
        return True, runner._resume
    return bool(runner._resume), runner._load_from


def set_start(runner: Runner, resume: bool, load_from: str | None) -> None:
    """Say what the next `load_or_resume` does."""
    runner._resume, runner._load_from, runner._has_loaded = resume, load_from, False


def resuming(runner: Runner) -> contextlib.AbstractContextManager:
    """`EMAHook` restores its state only under this flag, which `runner.resume` does not set."""
    return replaced(runner, '_resume', True)


def is_sharding(runner: Runner | None) -> bool:
    """Does it have a strategy from strategies/? Only FlexibleRunner has one at all."""
    return getattr(getattr(runner, 'strategy', None), 'is_sharding', False)


def saves_on_all_ranks(runner: Runner) -> bool:
    """Ours gather the shards, and MMEngine's own write them into one folder."""
    strategy = getattr(runner, 'strategy', None)
    return is_sharding(runner) or isinstance(strategy, FSDPStrategy | DeepSpeedStrategy)


def auto_scale_lr(runner: Runner) -> dict:
    return getattr(runner, 'auto_scale_lr', None) or getattr(runner, '_auto_scale_lr', None) or {}


def randomness(runner: Runner) -> dict[str, Any]:
    """Return the config's `randomness`."""
    return dict(runner._randomness_cfg or {})


def set_seed(runner: Runner, seed: int) -> None:
    settings = randomness(runner) | dict(seed=seed)
    if isinstance(runner, FlexibleRunner):
        runner.strategy._set_randomness(**settings)
    else:
        runner.set_randomness(**settings)


def rebuilt_train_loader(runner: Runner) -> Any:
    """Return a new loader over the same data set, or None if the runner was given no config."""
    cfg = runner._train_dataloader
    if not isinstance(cfg, dict):
        return None
    # A function is not copied with the config, as a data set would be.
    cfg = dict(cfg) | dict(dataset=dict(type=lambda: runner.train_dataloader.dataset))
    return runner.build_dataloader(
        cfg, runner.seed, randomness(runner).get('diff_rank_seed', False)
    )


def has_seed_hook(runner: Runner) -> bool:
    return any(isinstance(hook, DistSamplerSeedHook) for hook in runner.hooks)


def val_interval(runner: Runner) -> int:
    """Return the interval that holds now, under `dynamic_intervals` too."""
    runner.train_loop._decide_current_val_interval()
    return runner.train_loop.val_interval
