"""Gradient clipping for a CPU, where torch's own costs as much as a fused step."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from . import fused

__all__ = ['clip_grad_norm_', 'speed_up_clipping']

_SMALL = 4096  # shorter vectors are joined: a call costs more than copying them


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
    if grads and norm_type == 2 and foreach is None and all(map(_is_plain, grads)):
        norm = _total_norm(grads)
        if math.isfinite(norm):
            factor = float(max_norm) / (norm + 1e-6)
            if factor < 1:  # a GPU could not ask this without waiting
                fused.scale(grads, factor)
            return norm
    return torch.nn.utils.clip_grad_norm_(
        parameters, max_norm, norm_type, error_if_nonfinite, foreach
    )


def _is_plain(grad: Tensor) -> bool:
    is_dense = type(grad) is Tensor and grad.layout is torch.strided
    return is_dense and grad.is_cpu and grad.dtype is torch.float32


def _total_norm(grads: list[Tensor]) -> Tensor:
    small, squares = [], []
    for grad in grads:
        if grad.ndim == 1 and grad.numel() < _SMALL:
            small.append(grad)
        elif grad.is_contiguous():
            flat = grad.view(-1)
            squares.append(flat.dot(flat))  # unlike a norm, this uses all threads
        else:
            squares.append(torch.linalg.vector_norm(grad).square())
    if small:
        flat = torch.cat(small)
        squares.append(flat.dot(flat))
    return torch.stack(squares).sum().sqrt()
