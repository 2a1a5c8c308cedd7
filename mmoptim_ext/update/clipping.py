"""Clipping by the norm: faster than torch's on a CPU, and over whole tensors under FSDP1."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from mmengine.dist import all_gather
from torch import Tensor, nn

from ..compat.fsdp import is_dtensor
from ..compat.wrappers import CLIP_METHOD
from ..grouping.tensors import shard_groups
from ..kernels import fused
from .part import Part

_JOINED = 2**12  # shorter vectors are concatenated, as a call for each costs more than the copy
_THREADED = 2**15  # only from this size on does a second thread pay for its start


class Clipping(Part):
    """Takes the place of torch's `clip_grad_norm_` in a wrapper that clips with it.

    Attributes:
        norm: The norm of this update's gradients before clipping. None until it is taken.
    """

    name = 'clipping'

    def __init__(self, model: nn.Module) -> None:
        self._groups = shard_groups(model)
        self._across_ranks: Callable[..., Tensor] | None = None
        self.norm: float | None = None

    def on_attach(self) -> None:
        if getattr(self.controller.wrapper, 'clip_func', None) is nn.utils.clip_grad_norm_:
            self.controller.override_wrapper('clip_func', self.clip)
        if self._groups:
            self.clip_across_ranks(functools.partial(_clip_shards, self._groups))

    def clip_across_ranks(self, clip: Callable[..., Tensor]) -> None:
        """Clip with a collective call, which a rank with no gradients must make too."""
        self._across_ranks = clip
        if self.takes_norm():
            self.controller.override_wrapper(CLIP_METHOD, self._clip_on_every_rank)

    def _clip_on_every_rank(self) -> None:
        wrapper: Any = self.controller.wrapper
        norm = self.clip(self._with_gradients(), **wrapper.clip_grad_kwargs)
        wrapper.message_hub.update_scalar('train/grad_norm', norm)

    def _with_gradients(self) -> list[Tensor]:
        return [param for param in self.controller.params() if param.grad is not None]

    def before_update(self) -> None:
        self.norm = None

    def takes_norm(self) -> bool:
        """Will the wrapper clip by the norm? A script that steps the optimizer bypasses that."""
        is_ours = getattr(self.controller.wrapper, 'clip_func', None) == self.clip
        return is_ours and not self.controller.is_bare_step

    def measure(self) -> float:
        """Take the norm, and clip nothing."""
        return self.clip(self._with_gradients(), math.inf)

    def clip(
        self, parameters: list[Tensor], max_norm: float, norm_type: float = 2.0, **options: Any
    ) -> float:
        """Return the norm as a number. The wrapper would wait for it anyway, to log it."""
        clip = self._across_ranks or clip_grad_norm_
        norm: Any = clip(parameters, max_norm, norm_type, **options)
        self.norm = float(norm.full_tensor() if is_dtensor(norm) else norm)
        return self.norm


@torch.no_grad()
def _clip_shards(
    groups: Mapping[Tensor, Any],
    parameters: list[Any],
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clip FSDP1's pieces. FSDP's own method would include the tensors of other optimizers."""
    norm = functools.partial(torch.linalg.vector_norm, ord=float(norm_type))
    pieces = [param for param in parameters if param.grad.numel()]
    norms: list[Tensor] = []
    for group in None, *dict.fromkeys(groups.values()):  # None: tensors that are whole
        own = [norm(p.grad.float()) for p in pieces if groups.get(p) is group]
        share = norm(torch.stack(own)).cpu() if own else torch.zeros(())
        norms += [share] if group is None else all_gather(share, group)
    total = norm(torch.stack(norms))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f'The norm of the gradients is {total}, so they cannot be clipped.')
    if (factor := float(max_norm / (total + 1e-6))) < 1:
        for param in pieces:
            param.grad.mul_(factor)
    return total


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
    if grads and norm_type == 2 and foreach is None and all(map(_is_float32_on_cpu, grads)):
        with contextlib.suppress(*fused.REFUSALS):  # a kernel refuses before it changes anything
            norm = _total_norm(grads)
            if math.isfinite(norm):
                factor = float(max_norm) / (norm + 1e-6)
                if factor < 1:  # torch always scales, since on a GPU this test would be a wait
                    fused.scale(grads, factor)
                return norm
    return torch.nn.utils.clip_grad_norm_(
        parameters, max_norm, norm_type, error_if_nonfinite, foreach
    )


def _is_float32_on_cpu(grad: Tensor) -> bool:
    is_dense = type(grad) is Tensor and grad.layout is torch.strided
    return is_dense and grad.dtype is torch.float32 and grad.is_cpu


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
