"""What FastLamb and FastMuon share: checked options, and float32 state beside half precision."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..checks import ConfigError, number


class Float32StateOptimizer(Optimizer):
    """An optimizer whose `float32_state` is at least float32, whatever the dtype of the weights."""

    #: The keys of that state. Each holds a tensor of its weight's shape.
    float32_state: tuple[str, ...] = ()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load as torch does, but without rounding the state to the dtype of the weights."""
        final: dict[str, Any] = {}

        def restore(_: Optimizer) -> None:
            for group, saved_group in zip(self.param_groups, final['param_groups']):
                for param, index in zip(group['params'], saved_group['params']):
                    saved = final['state'].get(index, {})
                    for key in saved.keys() & self.float32_state:
                        value = saved[key].to(param.device, _state_dtype(param), copy=True)
                        self.state[param][key] = value

        # Other pre-hooks may reorder the state. Ours is registered last, so it sees their result.
        with (
            self.register_load_state_dict_pre_hook(lambda _, loaded: final.update(loaded)),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _ready_state(self, param: Tensor) -> dict[str, Any]:
        """Start or check the state of a tensor that has a gradient, and return it."""
        if param.grad.layout is not torch.strided or param.is_complex():  # type: ignore[union-attr]
            raise ConfigError(
                f'{type(self).__name__} supports neither sparse gradients nor complex weights.'
            )
        state, dtype = self.state[param], _state_dtype(param)
        for key in self.float32_state:
            if key not in state:
                state[key] = torch.zeros_like(param, dtype=dtype)
            if state[key].shape != param.shape:
                raise ConfigError(
                    f'{key} has shape {tuple(state[key].shape)} and its parameter '
                    f'{tuple(param.shape)}: the optimizer state is from another model.'
                )
            if state[key].dtype is not dtype or state[key].device != param.device:
                state[key] = state[key].to(param.device, dtype)  # the model was cast or moved
        return state


def _state_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype is torch.float64 else torch.float32


def checked_adam_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `lr`, `betas`, `eps` and `weight_decay` from `options`, or say which is wrong."""
    betas = options['betas']
    if not isinstance(betas, list | tuple) or len(betas) != 2 or 1 in betas:
        raise ConfigError(f'betas must be two numbers in [0, 1), not {betas!r}.')
    return {
        **{key: number(key, options[key]) for key in ('lr', 'eps', 'weight_decay')},
        'betas': tuple(number('betas', beta, at_most=1) for beta in betas),
    }
