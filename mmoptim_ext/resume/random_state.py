"""The state of this process's random generators."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.runner import Runner

from .run import RunPart


def capture(device: bool = True) -> dict[str, Any]:
    """Return the state as plain data."""
    name, keys, *rest = np.random.get_state()
    state = dict(
        python=random.getstate(),
        numpy=(name, np.asarray(keys).tolist(), *rest),
        torch=torch.get_rng_state().numpy().tobytes(),
    )
    if device and hasattr(module := getattr(torch, get_device(), None), 'get_rng_state'):
        state[get_device()] = module.get_rng_state()  # type: ignore[union-attr]
    return state


def restore(state: dict[str, Any]) -> None:
    random.setstate(state['python'])
    np.random.set_state(state['numpy'])
    saved = state['torch']  # a tensor in format 1
    is_bytes = isinstance(saved, bytes)
    torch.set_rng_state(
        torch.frombuffer(bytearray(saved), dtype=torch.uint8) if is_bytes else saved.cpu()
    )
    if get_device() in state:
        getattr(torch, get_device()).set_rng_state(state[get_device()].cpu())


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    state = capture()
    try:
        yield
    finally:
        restore(state)


class RandomState(RunPart):
    """Resumes the generators. Validation leaves them as they were, since a resume may skip it."""

    name = 'random'
    _before_validation: dict | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._before_validation or capture()

    def before_train(self, runner: Runner) -> None:
        if self.saved:
            restore(self.saved)

    def before_train_epoch(self, runner: Runner) -> None:
        if self.saved and self.run.repeats_epoch_start:
            restore(self.saved)

    def before_val(self, runner: Runner) -> None:
        self._before_validation = capture()

    def after_val(self, runner: Runner) -> None:
        if self._before_validation is not None:
            restore(self._before_validation)
        self._before_validation = None
