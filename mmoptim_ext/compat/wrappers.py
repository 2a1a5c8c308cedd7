"""The counts that optimizer wrappers keep to themselves. Read in mmengine 0.10.6 to 0.11."""

from collections.abc import Callable
from typing import TypeVar

import torch
from mmengine.optim import BaseOptimWrapper

_Function = TypeVar('_Function', bound=Callable)

#: The method that clips. It does nothing where no tensor has a gradient.
CLIP_METHOD = '_clip_grad'
#: What a GradScaler has found out, among the keys of its state. The others are settings.
SCALER_PROGRESS = ('scale', '_growth_tracker')


def accumulation(wrapper: BaseOptimWrapper) -> int:
    """Return the number of iterations in one update."""
    if hasattr(wrapper, '_accumulative_counts'):
        return wrapper._accumulative_counts
    engine = getattr(wrapper, '_model', None)  # DeepSpeed accumulates in its engine
    return getattr(engine, 'gradient_accumulation_steps', lambda: 1)()


def max_iters(wrapper: BaseOptimWrapper) -> int | None:
    """Return the count at which the wrapper ends its last window, if it was given one."""
    known = getattr(wrapper, '_max_counts', -1)
    return known if known > 0 else None


def set_inner_count(wrapper: BaseOptimWrapper, count: int) -> None:
    wrapper._inner_count = count


def counts_its_calls(step: _Function) -> _Function:
    """Mark a `step` that calls `count_call`, so that MMEngine's schedulers do not wrap it.

    Their wrapper cannot be pickled, and in a deep copy it would step the original optimizer.
    """
    step._with_counter = True  # type: ignore[attr-defined]
    return step


def count_call(wrapper: BaseOptimWrapper) -> None:
    if hasattr(wrapper, '_global_step'):  # one of MMEngine's schedulers has set it
        wrapper._global_step += 1


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]
