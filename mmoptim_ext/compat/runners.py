"""What Runner and FlexibleRunner keep to themselves. Read in mmengine 0.10.6 to 0.11."""

import inspect
from collections.abc import Callable

from mmengine.runner import FlexibleRunner, Runner
from mmengine.runner.checkpoint import CheckpointLoader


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


def auto_scale_lr(runner: Runner) -> dict:
    return getattr(runner, 'auto_scale_lr', None) or getattr(runner, '_auto_scale_lr', None) or {}


def start_iterator(runner: Runner) -> None:
    """onedl-mmengine starts the iteration loop's iterator late, and starting one draws a seed."""
    getattr(runner.train_loop.dataloader_iterator, '_ensure_iterator', lambda: None)()
