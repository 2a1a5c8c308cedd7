"""LAMB (You et al. 2020): Adam's direction, with a step in proportion to each tensor's norm."""

from collections.abc import Iterable
from typing import Any

from mmengine.registry import OPTIMIZERS
from torch import Tensor

from ..checks import flag, number
from ..kernels.steps import LambStep
from ..registry import register
from .base import TableOptimizer, checked_adam_options


@register(OPTIMIZERS)
class FastLamb(TableOptimizer):
    """LAMB, with no gradient clipping of its own.

        u = m^ / (sqrt(v^) + eps) + weight_decay * w
        w -= lr * u * min(|w|, max_weight_norm) / |u|       (the ratio is 1 if a norm is 0)

    Half-precision weights get float32 moments and master weights. Under FSDP the norms are those
    of the whole tensor.

    Args:
        bias_correction: False uses the raw moments in place of m^ and v^.
        max_weight_norm: A cap on |w| in the ratio.
        always_adapt: False leaves out the ratio for groups with no weight decay.

    >>> import torch
    >>> weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    >>> weight.grad = torch.tensor([1.0, 0.0])
    >>> FastLamb([weight], lr=0.1, weight_decay=0).step()
    >>> weight.data
    tensor([2.5000, 4.0000])
    """

    leaves_gradients_alone = True

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        bias_correction: bool = True,
        max_weight_norm: float | None = None,
        always_adapt: bool = True,
    ) -> None:
        defaults = {
            'lr': lr,
            'betas': betas,
            'eps': eps,
            'weight_decay': weight_decay,
            'bias_correction': bias_correction,
            'max_weight_norm': max_weight_norm,
            'always_adapt': always_adapt,
        }
        super().__init__(params, _checked(defaults))
        self.stepper = LambStep()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        param_group.update(_checked(self.defaults | param_group))
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # timm counts the steps of a whole group
            shared_step = group.pop('step', 0)
            for saved in filter(None, map(self.state.get, group['params'])):
                saved.setdefault('step', shared_step)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Return FastLamb's own options from `options`, or say which is wrong."""
    cap = options['max_weight_norm']
    return {
        **checked_adam_options(options),
        **{key: flag(key, options[key]) for key in ('bias_correction', 'always_adapt')},
        'max_weight_norm': None if cap is None else number('max_weight_norm', cap, positive=True),
    }
