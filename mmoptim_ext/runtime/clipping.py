"""Gradient clipping for a CPU, where torch's own costs as much as a fused step."""

import contextlib
import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..kernels import fused

_JOINED = 2**12  # shorter vectors are joined: a call costs more than copying them
_THREADED = 2**15  # a smaller tensor is done before a second thread has started
_PLAIN = Tensor, torch.strided, torch.float32, True
_kind = operator.attrgetter('__class__', 'layout', 'dtype', 'is_cpu')


def speed_up_clipping(wrapper: Any) -> None:
    """Make a wrapper that clips with torch's `clip_grad_norm_` use ours."""
    if getattr(wrapper, 'clip_func', None) is torch.nn.utils.clip_grad_norm_:
        wrapper.clip_func = clip_grad_norm_


@torch.no_grad()
def clip_grad_norm_(
    parameters: Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Do as torch's function does; faster for the 2-norm of float32 gradients on a CPU."""
    parameters = list(parameters)
    grads = [grad for param in parameters if (grad := param.grad) is not None]
    if grads and norm_type == 2 and foreach is None and {*map(_kind, grads)} == {_PLAIN}:
        with contextlib.suppress(*fused.REFUSALS):  # a kernel refuses before it changes anything
            norm = _total_norm(grads)
            if math.isfinite(norm):
                factor = float(max_norm) / (norm + 1e-6)
                if factor < 1:  # a GPU could not ask this without waiting
                    fused.scale(grads, factor)
                return norm
    return torch.nn.utils.clip_grad_norm_(
        parameters, max_norm, norm_type, error_if_nonfinite, foreach
    )


def _total_norm(grads: list[Tensor]) -> Tensor:
    vectors, others, squares = [], [], []
    for grad in grads:
        if (size := grad.numel()) < _JOINED and grad.ndim == 1:
            vectors.append(grad)
        elif size >= _THREADED and grad.is_contiguous():
            flat = grad.view(-1)
            squares.append(flat.dot(flat))  # unlike a norm, this uses all threads
        else:
            others.append(grad)
    if vectors:
        others.append(torch.cat(vectors))
    if others:
        squares.append(torch.stack(fused.norms(others)).square().sum())
    return torch.stack(squares).sum().sqrt()
