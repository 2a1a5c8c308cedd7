"""The same groups, for a training loop with no Runner."""

import warnings
from importlib.util import find_spec
from typing import Any

from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from ..checks import ConfigError, flag
from ..registry import lookup
from .base import GroupedOptimWrapperConstructor


def _any_optimizer(params: Any, **options: Any) -> None:
    """A signature that accepts every option, since the real optimizer is not known here."""


def param_groups(
    model: nn.Module,
    lr: float,
    weight_decay: float = 0.0,
    constructor: Any = GroupedOptimWrapperConstructor,
    *,
    optimizer: str | type | None = None,
    apply_lr_scale: bool = True,
    **paramwise_cfg: Any,
) -> list[dict[str, Any]]:
    """Return the parameter groups that a constructor would build, for any torch optimizer.

    The model is not changed: a tensor with `freeze=True` is only left out.

    Args:
        model: The model to train.
        lr: The base lr, which the rules scale.
        weight_decay: The base weight decay.
        constructor: The recipe, as a class or a registered name.
        optimizer: The optimizer's class or name. Give it if it brings rules, as FastMuon does.
        apply_lr_scale: False gives every group the base lr, for code that multiplies by the
            group's `lr_scale` itself. timm's schedulers then scale their `lr_min` too.
        **paramwise_cfg: The keys of a `paramwise_cfg`, such as `layer_decay_rate` or `rules`.

    >>> groups = param_groups(nn.Linear(2, 2), 1e-3, 0.05, 'MAROptimWrapperConstructor')
    >>> [(group['param_names'], group['weight_decay']) for group in groups]
    [(['bias'], 0.0), (['weight'], 0.05)]
    """
    cfg = {'type': optimizer or _any_optimizer, 'lr': lr, 'weight_decay': weight_decay}
    cls = lookup(OPTIM_WRAPPER_CONSTRUCTORS, constructor)
    plan = cls({'optimizer': cfg}, paramwise_cfg).plan(model)
    if any(entry.freeze_until or entry.freeze_stats for entry in plan.entries):
        raise ConfigError(
            'freeze_until and freeze_stats act during training, so groups alone cannot carry '
            'them. Call the constructor on the model, and use the wrapper that it returns.'
        )
    for message in plan.warnings:
        warnings.warn(message, stacklevel=2)
    groups = plan.param_groups()
    if flag('apply_lr_scale', apply_lr_scale):
        # torch.compile cannot trace a step over a `Group`, which is only needed beside timm.
        return groups if find_spec('timm') else list(map(dict, groups))
    return [group | {'lr': plan.base.lr} for group in groups]
