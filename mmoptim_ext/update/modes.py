"""Drives an optimizer that has `train()` and `eval()`, as the schedule-free ones do."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..checks import ConfigError, walk_nested
from .engines import engine_of
from .part import Part

_KEPT = 'training_weight'


def has_modes(optimizer: object) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ('train', 'eval'))


def holds_average(saved: Any) -> bool:
    """Was this optimizer state saved while the model held a schedule-free optimizer's average?"""
    return any(path.endswith(f'.{_KEPT}') for path, _ in walk_nested(saved))


class Modes(Part):
    """Puts the averaged weights into the model, and later restores the training weights exactly.

    The optimizer's `train()` recomputes them with rounding errors, so a run would depend on when it
    was saved. We keep a copy in the optimizer's state instead, which checkpoints then hold too.

    Args:
        optimizer: The one that has the modes; under ZeRO, the inner one.
        around: Returns a context manager, in which each switch is made.
    """

    name = 'modes'
    is_driven = False  # by SafeResumeHook, which knows when a Runner validates

    def __init__(
        self, optimizer: Any, around: Callable[[], AbstractContextManager] = nullcontext
    ) -> None:
        self.optimizer, self.around = optimizer, around
        self.is_training: bool | None = None  # None after a load, when either mode is possible

    def on_attach(self) -> None:
        if engine_of(self.controller.wrapper) == 'DeepSpeed':
            raise ConfigError(
                f'{type(self.optimizer).__name__} cannot work under DeepSpeed, which gives it '
                'copies of the weights: the model would never get their average.'
            )
        self._enter_training()

    def on_start(self) -> None:
        if self.controller.clock.max_iters and not self.is_driven:
            raise ConfigError(
                f"A Runner would validate and save {type(self.optimizer).__name__}'s training "
                'weights, and not their average. Add '
                "default_hooks.resume=dict(type='mmoptim_ext.SafeResumeHook') to the config."
            )
        self.train()

    def after_load(self) -> None:
        self.is_training = None

    def prepare_save(self) -> None:
        self.eval()

    def train(self) -> None:
        if not self.is_training:
            with self.around():
                self._enter_training()

    def _enter_training(self) -> None:
        self.optimizer.train()
        for param, state in self._states():
            if _KEPT in state:
                param.data.copy_(state.pop(_KEPT))
        self.is_training = True

    def eval(self) -> None:
        if self.is_training is False:
            return
        with self.around():
            for param, state in self._states():
                state.setdefault(_KEPT, param.detach().clone())
            self.optimizer.eval()
        self.is_training = False

    def _states(self) -> list[tuple[Any, dict]]:
        state = self.optimizer.state
        return [(param, state[param]) for param in self.controller.params() if state.get(param)]
