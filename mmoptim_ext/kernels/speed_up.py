"""Give torch's own optimizers a fused step, for each tensor on which that is valid.

torch's `fused=True` is all or nothing, and goes wrong without a word on some layouts and dtypes.
Models are also moved, cast and re-laid after their optimizer is built. So the choice is made
afresh for each tensor at each step, and what does not fit goes through torch's plain step.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .fused_step import CLASSES, FusedStep, Group, kernel_works, without_flags
from .layouts import PLAIN_TYPES


def speed_up(optimizer: Optimizer) -> None:
    """Turn on fused kernels in a freshly built Adam, AdamW, SGD or Adagrad.

    The optimizer keeps its class, its hooks and the layout of its state. Nothing is done if it is
    of another class (a subclass too), if `fused` or `foreach` is set anywhere, or if no kernel
    works for its tensors. torch then chooses: `foreach` on a GPU, and on a CPU a plain loop, which
    `foreach` does not beat.
    """
    cls = type(optimizer)
    if cls not in CLASSES or 'step' in vars(optimizer):
        return
    if not all(map(_leaves_choice, [optimizer.defaults, *optimizer.param_groups])):
        return
    params = (param for group in optimizer.param_groups for param in group['params'])
    kinds = {(p.device, p.dtype) for p in params if type(p) in PLAIN_TYPES}
    if not any(kernel_works(cls, *kind) for kind in kinds):
        return

    # Set after construction, the flag leaves unscaling to GradScaler, as the plain step needs.
    optimizer.defaults['fused'] = True
    _set_flags(optimizer)
    step = torch.compiler.disable(Optimizer.profile_hook_step(_make_step()))
    optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]

    # The flag is safe only beside our step, so it stays out of checkpoints and copies.
    optimizer.register_state_dict_post_hook(_save_as_plain)
    optimizer.register_load_state_dict_post_hook(_set_flags)
    vars(optimizer)['__getstate__'] = functools.partial(_copy_without_flags, optimizer)


def _make_step() -> Callable[..., Any]:
    fused_step = FusedStep()

    def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:  # first, as it makes the gradients that have to fit
            with torch.enable_grad():
                loss = closure()
        fused_step(optimizer)
        return loss

    return step


def _leaves_choice(group: Group) -> bool:
    special = group.get('differentiable') or group.get('capturable')
    return group.get('fused') is None and group.get('foreach') is None and not special


def _set_flags(optimizer: Optimizer) -> None:
    for group in filter(_leaves_choice, optimizer.param_groups):
        group['fused'] = True


def _save_as_plain(_: Optimizer, saved: dict[str, Any]) -> None:
    saved['param_groups'] = without_flags(saved['param_groups'])
    for index, state in saved['state'].items():
        if isinstance(state, dict) and torch.is_tensor(state.get('step')):
            # The live counts share one block of memory, which some file formats refuse.
            saved['state'][index] = state | {'step': state['step'].to('cpu', copy=True)}


def _copy_without_flags(optimizer: Optimizer) -> dict[str, Any]:
    defaults, *groups = without_flags([optimizer.defaults, *optimizer.param_groups])
    return type(optimizer).__getstate__(optimizer) | {'defaults': defaults, 'param_groups': groups}
