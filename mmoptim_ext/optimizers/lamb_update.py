"""The arithmetic of LAMB, twice: in batches through a fused kernel, and in public operations."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import fused
from ..kernels.fused_step import kernel_works
from ..kernels.layouts import PLAIN_TYPES, restride
from .scratch import Scratch

# Elements handled at once. A CPU wants them to stay in its cache; a GPU wants few launches.
_CPU_BATCH = 2**19
_CPU_ALONE = 2**15  # on a CPU, batching does not speed up a tensor of this size
_MAX_BATCH = 2**21  # 8 MB in float32, and no path holds more than four such temporaries
#: A scratch block of more bytes is freed before other temporaries are made, to bound the peak.
SMALL_SCRATCH = 4 * _MAX_BATCH


class Settings(NamedTuple):
    """All that an update depends on, apart from the tensors and the learning rate."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_weight_norm: float | None
    adapt: bool
    step: float  # infinite for no bias correction: beta ** step is then 0


class Slot(NamedTuple):
    """A weight and the tensors of its shape."""

    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


def trust_ratio(weight_norm: Tensor, update_norm: Tensor, cap: float | None) -> Tensor:
    """Return min(|w|, cap) / |u|, or 1 where either norm is 0."""
    capped = weight_norm if cap is None else weight_norm.clamp(max=cap)
    return torch.where(torch.minimum(weight_norm, update_norm) > 0, capped / update_norm, 1.0)


# The plain path: any device, dtype and strides.


def update(slot: Slot, settings: Settings, lr: float) -> None:
    """Take one step on a whole tensor."""
    if slot.weight.numel() > _batch_size(slot.weight):
        apply(slot, settings, lr, advance(slot, settings))
        return
    _update_moments(slot, settings)
    direction = _direction(slot, settings)
    if settings.adapt:
        norms = _norm(slot.weight, direction.dtype), _norm(direction, direction.dtype)
        direction.mul_(trust_ratio(*norms, settings.max_weight_norm))
    slot.weight.add_(direction, alpha=-lr)


def advance(slot: Slot, settings: Settings) -> Tensor:
    """Update the moments; return the squared norms of the weight and of its update."""
    dtype = slot.exp_avg.dtype
    squares = slot.exp_avg.new_zeros(2)
    for piece in _pieces(slot):
        _update_moments(piece, settings)
        if settings.adapt:
            norms = _norm(piece.weight, dtype), _norm(_direction(piece, settings), dtype)
            squares += torch.stack(norms).square()
    return squares


def apply(slot: Slot, settings: Settings, lr: float, squares: Tensor) -> None:
    """Finish what `advance` began. The update is computed again, as keeping it costs memory."""
    weight_norm, update_norm = squares.sqrt()
    trust = trust_ratio(weight_norm, update_norm, settings.max_weight_norm)
    for piece in _pieces(slot):
        piece.weight.add_(_direction(piece, settings).mul_(trust), alpha=-lr)


def _update_moments(slot: Slot, settings: Settings) -> None:
    grad = slot.grad.to(slot.exp_avg.dtype)
    slot.exp_avg.lerp_(grad, 1 - settings.beta1)
    slot.exp_avg_sq.mul_(settings.beta2).addcmul_(grad, grad, value=1 - settings.beta2)


def _direction(slot: Slot, settings: Settings) -> Tensor:
    """Return u = m^ / (sqrt(v^) + eps) + decay * w."""
    correction1 = 1 - settings.beta1**settings.step
    correction2 = math.sqrt(1 - settings.beta2**settings.step)
    root = slot.exp_avg_sq.sqrt().add_(settings.eps * correction2)
    direction = torch.div(slot.exp_avg, root, out=root).mul_(correction2 / correction1)
    if settings.weight_decay:
        direction.add_(slot.weight, alpha=settings.weight_decay)
    return direction


def _norm(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=dtype)


def _batch_size(tensor: Tensor) -> int:
    return _CPU_BATCH if tensor.is_cpu else _MAX_BATCH * 4 // max(4, tensor.element_size())


def _pieces(slot: Slot) -> Iterator[Slot]:
    """Halve a slot until its pieces are no larger than a batch."""
    weight = slot.weight
    if weight.numel() <= _batch_size(weight):
        yield slot
        return
    outermost = max(range(weight.ndim), key=lambda dim: (weight.shape[dim] > 1, weight.stride(dim)))
    for half in zip(*(tensor.chunk(2, outermost) for tensor in slot)):
        yield from _pieces(Slot(*half))


# The fast path: contiguous tensors of one shape, stacked so that most operations run once a batch.


def batch_kind(slot: Sequence[Tensor]) -> tuple | None:
    """Return what the slots of one `update_alike` must share, or None if it cannot take this."""
    weight = slot[0]
    if type(weight) not in PLAIN_TYPES or not all(map(Tensor.is_contiguous, slot)):
        return None
    if weight.element_size() < 4 and weight.numel() > _MAX_BATCH:
        return None  # the float32 copies would be several times the size of the tensor
    fits = weight.numel() > 0 and _kernel_works(weight.device, weight.dtype)
    return (weight.shape, weight.dtype, weight.device) if fits else None


def update_alike(
    slots: Sequence[Sequence[Tensor]], lrs: Sequence[float], settings: Settings, scratch: Scratch
) -> None:
    """Take one step on contiguous slots of one shape, dtype and device."""
    weight = slots[0][0]
    step = weight.new_full((), settings.step, dtype=torch.float32)
    if weight.is_cpu and weight.numel() >= _CPU_ALONE and weight.element_size() >= 4:
        _update_in_turn(slots, lrs, settings, step, scratch)
        return
    size = max(1, _batch_size(weight) // weight.numel())
    for start in range(0, len(slots), size):
        part = slice(start, start + size)
        _update_batch(slots[part], lrs[part], settings, step, scratch)


def _update_batch(
    slots: Sequence[Sequence[Tensor]],
    lrs: Sequence[float],
    settings: Settings,
    step: Tensor,
    scratch: Scratch,
) -> None:
    weights, grads, exp_avgs, exp_avg_sqs = zip(*slots)
    dtype = exp_avgs[0].dtype
    like = (len(slots), *weights[0].shape), dtype, weights[0].device
    if weights[0].dtype == dtype:
        stacked, updates = scratch.take(*like)
        torch.stack(weights, out=stacked)
    else:
        scratch.trim(SMALL_SCRATCH)
        stacked, updates = scratch.take(*like)
        stacked.copy_(torch.stack(weights))
        grads = torch.stack(grads).to(dtype).unbind()
    rows = stacked.view(len(slots), -1)
    weight_norms = torch.linalg.vector_norm(rows, dim=1)
    _turn_into_updates(settings, step, updates, grads, exp_avgs, exp_avg_sqs)
    rates = torch.tensor(lrs, dtype=dtype, device='cpu').to(rows.device, non_blocking=True)
    if settings.adapt:
        update_norms = torch.linalg.vector_norm(rows, dim=1)
        rates *= trust_ratio(weight_norms, update_norms, settings.max_weight_norm)
    rows *= rates.unsqueeze(1)
    fused.subtract(weights, updates)


def _update_in_turn(
    slots: Sequence[Sequence[Tensor]],
    lrs: Sequence[float],
    settings: Settings,
    step: Tensor,
    scratch: Scratch,
) -> None:
    """Update large tensors one by one on a CPU, where reading a number back costs nothing.

    Every operation divides one tensor among the threads in the same way, so each core finds its
    part in its own cache. In a batch, some operations divide by rows and others by columns.
    """
    first = slots[0][0]
    _, (update,) = scratch.take((1, *first.shape), first.dtype, first.device)
    flat, cap = update.view(-1), settings.max_weight_norm or math.inf
    for (weight, grad, exp_avg, exp_avg_sq), lr in zip(slots, lrs):
        update.copy_(weight)
        weight_norm = math.sqrt(flat.dot(flat))  # unlike a norm, this uses all threads
        _turn_into_updates(settings, step, [update], [grad], [exp_avg], [exp_avg_sq])
        if settings.adapt and weight_norm > 0 and (update_norm := math.sqrt(flat.dot(flat))) > 0:
            lr *= min(weight_norm, cap) / update_norm
        weight.add_(update, alpha=-lr)


def _turn_into_updates(settings: Settings, step: Tensor, *columns: Sequence[Tensor]) -> None:
    """Advance the moments, and overwrite copies of the weights with LAMB's u.

    AdamW computes w * (1 - lr * decay) - lr * m^ / (sqrt(v^) + eps). That is u when lr is -1 and
    one is taken off the decay.
    """
    options = {
        'lr': -1.0,
        'weight_decay': settings.weight_decay - 1,
        'betas': (settings.beta1, settings.beta2),
        'eps': settings.eps,
    }
    if 1 in (first := columns[0][0]).shape:  # CUDA wants equal strides, even for a size of 1
        columns = tuple([restride(tensor, first) for tensor in column] for column in columns)
    try:
        fused.adam(options, [step] * len(columns[0]), *columns, decoupled=True)
    except fused.REFUSALS as error:
        fused.report_refusal(error)
        for slot in map(Slot, *columns):
            _update_moments(slot, settings)
            slot.weight.copy_(_direction(slot, settings))


@functools.cache
def _kernel_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Try the fast path against the plain one, once for each device and dtype."""
    wide = torch.promote_types(dtype, torch.float32)
    if not kernel_works(torch.optim.AdamW, device, wide):
        return False
    ramp = torch.linspace(0.5, 1.5, 150, dtype=wide, device=device).view(2, -1)
    whole = ramp.to(dtype), ramp.cos().to(dtype), ramp.sin(), ramp.square()
    fast, plain = ([Slot(*(t[i].clone() for t in whole)) for i in range(2)] for _ in range(2))
    for step in (2, math.inf):
        settings = Settings(0.8, 0.9, 1e-3, 0.3, None, True, step)
        try:
            update_alike(fast, [0.25, 0.25], settings, Scratch())
        except fused.REFUSALS:
            return False
        for slot in plain:
            update(slot, settings, 0.25)
    return all(fused.agree(ours, theirs) for ours, theirs in zip(fast, plain))
