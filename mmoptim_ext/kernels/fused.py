"""Torch's fused and foreach kernels. They are private, so every call to one is in this file.

A fused kernel walks raw memory, and on a CPU checks almost nothing. The tensors of one call must
share a device and a dtype, and those at one position must be dense, not empty, and have the same
strides. Callers see to that, and try a kernel against public operations before they rely on it.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

DEVICE_TYPES = ('cpu', 'cuda')
REFUSALS = (AttributeError, RuntimeError, TypeError)  # no such kernel, device or signature
_MARKS_LISTS = torch.__version__ >= '2.6'

Tensors = Sequence[Tensor]


def agree(ours: Tensors, theirs: Tensors) -> bool:
    """Say whether two lists of tensors with values near 1 differ by rounding alone."""
    return all(
        torch.allclose(a, b, rtol=0, atol=max(1e-5, 4 * torch.finfo(ours[0].dtype).eps))
        for a, b in zip(ours, theirs, strict=True)
    )


def report_refusal(error: Exception) -> None:
    """A kernel checks its arguments before it changes any, so the plain step can take over."""
    warnings.warn(f'A fused kernel gives way to the slower plain step: {error}', stacklevel=1)


def mark_changed(tensors: Tensors) -> None:
    """Tell autograd that a fused kernel has written to `tensors`, as the kernel does not."""
    for some in [tensors] if _MARKS_LISTS else tensors:
        torch.autograd.graph.increment_version(some)


def subtract(tensors: Tensors, others: Tensors) -> None:
    """Subtract in place, pair by pair."""
    torch._foreach_sub_(tuple(tensors), tuple(others))


def norms(tensors: Tensors) -> list[Tensor]:
    """Return the 2-norm of each tensor."""
    return list(torch._foreach_norm(tuple(tensors)))


def scale(tensors: Tensors, factor: Tensor) -> None:
    """Multiply each tensor, in place, by one with no dimensions."""
    torch._foreach_mul_(tuple(tensors), factor)


def adam(
    options: Mapping[str, Any],
    steps: Tensors,
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors = (),
    *,
    decoupled: bool = False,
) -> None:
    """Take one step of Adam or AdamW. `steps` include this one."""
    decoupled = options.get('decoupled_weight_decay', decoupled)
    kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
    kernel(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs,
        steps,
        lr=options['lr'],
        beta1=options['betas'][0],
        beta2=options['betas'][1],
        weight_decay=options['weight_decay'],
        eps=options['eps'],
        amsgrad=bool(max_exp_avg_sqs),
        maximize=bool(options.get('maximize')),
    )


def adagrad(
    options: Mapping[str, Any], steps: Tensors, params: Tensors, grads: Tensors, sums: Tensors
) -> None:
    """Take one step of Adagrad. `steps` include this one."""
    kernel: Any = torch._fused_adagrad_
    kernel(
        params,
        grads,
        sums,
        steps,
        lr=options['lr'],
        lr_decay=options['lr_decay'],
        weight_decay=options['weight_decay'],
        eps=options['eps'],
        maximize=bool(options['maximize']),
    )


def sgd(options: Mapping[str, Any], params: Tensors, grads: Tensors, buffers: Tensors = ()) -> None:
    """Take one step of SGD; with momentum, any step but a tensor's first."""
    kernel: Any = torch._fused_sgd_
    kernel(
        params,
        grads,
        buffers,
        lr=options['lr'],
        momentum=options['momentum'],
        dampening=options['dampening'],
        weight_decay=options['weight_decay'],
        nesterov=bool(options['nesterov']),
        maximize=bool(options['maximize']),
        is_first_step=False,
    )
