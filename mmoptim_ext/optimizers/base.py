"""What FastLamb and FastMuon share: checked options, and a step over the table of tensors."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ..checks import ConfigError, number
from ..compat.wrappers import never_compiled
from ..kernels.master import unrounded_loading
from ..kernels.steps import Stepper
from ..kernels.table import unpool_counts
from ..update.closure import run_closure


class TableOptimizer(Optimizer):
    """An optimizer whose `stepper` does the arithmetic."""

    stepper: Stepper

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {'stepper': self.stepper}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # the state may be from timm, or from an older release
            group.update(self.defaults | group)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        unpool_counts(saved['state'])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with unrounded_loading(self):
            super().load_state_dict(state_dict)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        self._step()
        return loss

    def _step(self) -> None:
        self.stepper(self.param_groups, self.state)


def checked_adam_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `lr`, `betas`, `eps` and `weight_decay` from `options`, or say which is wrong."""
    betas = options['betas']
    if not isinstance(betas, list | tuple) or len(betas) != 2 or 1 in betas:
        raise ConfigError(f'betas must be two numbers in [0, 1), not {betas!r}.')
    return {
        **{key: number(key, options[key]) for key in ('lr', 'eps', 'weight_decay')},
        'betas': tuple(number('betas', beta, at_most=1) for beta in betas),
    }
