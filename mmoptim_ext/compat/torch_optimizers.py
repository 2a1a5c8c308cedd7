"""What torch's optimizers keep to themselves. Read in torch 2.1 and 2.13."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer

#: The options that choose among torch's implementations of a step.
KERNEL_OPTIONS = 'fused', 'foreach', 'capturable'
#: GradScaler does not wait for the device if an optimizer has this set. It passes `found_inf`.
TAKES_FOUND_INF = '_step_supports_amp_scaling'
_MARKS_LISTS = torch.__version__ >= '2.6'


def moment_keys(cls: type, group: Mapping[str, Any]) -> tuple[str, ...]:
    """Name the tensors in the state of Adam, AdamW, SGD or Adagrad."""
    if cls is SGD:
        return ('momentum_buffer',) if group['momentum'] else ()
    if cls is Adagrad:
        return ('sum',)
    return ('exp_avg', 'exp_avg_sq') + ('max_exp_avg_sq',) * bool(group.get('amsgrad'))


def has_step_hooks(optimizer: Optimizer) -> bool:
    module = sys.modules[Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or module._global_optimizer_pre_hooks)


def mark_changed(tensors: Sequence[Tensor]) -> None:
    """Tell autograd that a kernel has written to `tensors`, as the kernel does not."""
    for some in [tensors] if _MARKS_LISTS else tensors:
        torch.autograd.graph.increment_version(some)
