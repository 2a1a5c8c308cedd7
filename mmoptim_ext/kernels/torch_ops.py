"""The back end of torch's own operations, for any device, dtype and layout.

A fused kernel of torch walks raw memory, and on a CPU checks almost nothing. So only a batch whose
route is 'fused' gets one.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, AdamW

from ..compat.torch_optimizers import KERNEL_OPTIONS, moment_keys
from .gate import Gate
from .layouts import dense_strides, is_dense, upload
from .master import HALVES, Masters, joined
from .scratch import Scratch
from .table import MOMENTS, Batch, Columns, Group

_JOINED = 2**12  # shorter vectors are concatenated for a norm: a call for each costs more
_THREADED = 2**15  # only from this size on does a second thread pay for its start
# Elements that are copied at once. A CPU wants them to stay in its cache; a GPU wants few launches.
_CPU_CHUNK, _CHUNK = 2**19, 2**24

Apply = Callable[[Tensor], None]


def _chunks(batch: Batch, alone: float = math.inf) -> list[slice]:
    is_cpu = batch.kind.device.type == 'cpu'
    return batch.chunks(_CPU_CHUNK, alone) if is_cpu else batch.chunks(_CHUNK)


def _widened(batch: Batch, rows: slice) -> tuple[Columns, Callable[[], None]]:
    """Return some rows in the dtype of the arithmetic, and what writes the weights back."""
    columns = batch.part(rows)
    if not batch.kind.widens:
        return columns, lambda: None
    masters = Masters(columns['weight'], columns.get('remainder'))
    if 'grad' in columns:
        _, columns['grad'] = joined(columns['grad'], masters.values, torch.float32)
    return columns | {'weight': masters.values}, masters.store


def _squares(tensor: Tensor) -> Tensor:
    flat = tensor if tensor.ndim == 1 else tensor.as_strided([tensor.numel()], [1])
    return flat.dot(flat)  # unlike a norm, this uses all threads


def norm_method(grad: Tensor) -> str:
    """Name the fastest way to the norm of a gradient. A run of rows shares one."""
    if grad.is_sparse:
        return 'sparse'
    if grad.dtype in HALVES:
        return 'widened'
    if grad.is_cpu and grad.is_floating_point():
        if grad.ndim == 1 and len(grad) < _JOINED:
            return 'joined'
        if grad.numel() >= _THREADED and is_dense(grad):
            return 'threaded'
    return 'listed'


def square_sum(batch: Batch) -> Tensor:
    """Return the sum of the squares of all gradients, in at least float32."""
    totals: list[Tensor] = []
    for rows in _chunks(batch) if batch.kind.dtype in HALVES else batch.runs:
        grads = batch.columns['grad'][rows]
        method = norm_method(grads[0])
        if method == 'sparse':
            totals += [grad.coalesce().values().float().square().sum() for grad in grads]
        elif method == 'widened':
            totals.append(_squares(joined(grads, grads, torch.float32)[0]))
        elif method == 'listed':
            totals.append(torch.stack(torch._foreach_norm(grads)).square().sum())
        else:
            totals += map(_squares, [torch.cat(grads)] if method == 'joined' else grads)
    return torch.stack(totals).sum()


def average(batch: Batch, momentum: float) -> None:
    """Move the averages in the column 'first' toward the weights."""
    for rows in _chunks(batch) if batch.kind.widens else batch.runs:
        columns, _ = _widened(batch, rows)
        averages, weights = columns['first'], columns['weight']
        if (averages[0].device, averages[0].dtype) != (weights[0].device, weights[0].dtype):
            weights = [weight.to(averages[0]) for weight in weights]
        torch._foreach_lerp_(averages, weights, momentum)


def step(batch: Batch, cls: type, groups: list[Group], gate: Gate) -> None:
    """Take a step of Adam, AdamW, SGD or Adagrad."""
    # On a device, a fused kernel clips and skips without the host.
    is_direct = batch.kind.route == 'fused' or not any(batch.sizes)
    if (batch.kind.device.type == 'cpu' or not is_direct) and gate.skips():
        return
    arguments = gate.for_fused(batch.kind.device) if is_direct else {}
    if batch.counts is not None:
        batch.counts.add_(1 - arguments.get('found_inf', 0))
    for rows in _chunks(batch) if batch.kind.widens else batch.runs:
        columns, store = _widened(batch, rows)
        group = groups[batch.owners[rows.start]]
        if batch.kind.route == 'fused':
            _fused_step(cls, group, batch.steps[rows], columns, arguments, batch)
        elif any(batch.sizes[rows]):
            _plain_step(cls, group, batch.steps[rows], columns, gate)
        store()


def _fused_step(
    cls: type, group: Group, steps: Sequence[Tensor], columns: Columns, gated: dict, batch: Batch
) -> None:
    """Call a fused kernel. `steps` include this one."""
    if batch.has_odd_strides:  # up to torch 2.4, CUDA refuses other strides even for a size of 1
        like = columns['weight']
        columns = {
            name: [t.as_strided(w.shape, w.stride()) for t, w in zip(column, like)]
            for name, column in columns.items()
        }
    tensors = columns['weight'], columns['grad'], columns.get('first', [])
    options = {key: float(group[key]) for key in ('lr', 'weight_decay')} | gated
    options['maximize'] = bool(group.get('maximize'))
    kernel: Any
    if cls is SGD:
        kernel, own = torch._fused_sgd_, {key: group[key] for key in ('momentum', 'dampening')}
        kernel(*tensors, **options, **own, nesterov=bool(group['nesterov']), is_first_step=False)
    elif cls is Adagrad:
        kernel = torch._fused_adagrad_
        kernel(*tensors, steps, **options, lr_decay=group['lr_decay'], eps=group['eps'])
    else:
        is_decoupled = group.get('decoupled_weight_decay', cls is AdamW)
        kernel = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
        own = dict(zip(('beta1', 'beta2'), map(float, group['betas'])), eps=group['eps'])
        moments = columns['second'], columns.get('third', [])
        kernel(*tensors, *moments, steps, **options, **own, amsgrad='third' in columns)


@functools.cache
def _defaults(cls: type) -> dict[str, Any]:
    return cls([{'params': []}], lr=0.0).defaults


def _plain_step(
    cls: type, group: Group, steps: Sequence[Tensor], columns: Columns, gate: Gate
) -> None:
    """Run torch's own unfused step on some rows, with none of the optimizer's hooks."""
    gate.clip(columns['grad'])
    params = columns['weight'][:]
    for row, grad in enumerate(columns['grad']):
        if not params[row].is_leaf or params[row].grad is not grad:
            params[row] = params[row].detach()
            params[row].grad = grad
    state: dict[str, Any] = dict(zip(moment_keys(cls, group), map(columns.get, MOMENTS)))
    if steps:
        state['step'] = (torch.stack(list(steps)) - 1).unbind()  # torch counts the step again
    optimizer: Any = object.__new__(cls)
    optimizer.defaults = _defaults(cls)
    own = {key: value for key, value in group.items() if key not in KERNEL_OPTIONS}
    optimizer.param_groups = [optimizer.defaults | own | {'params': params}]
    optimizer.state = {p: {k: v[row] for k, v in state.items()} for row, p in enumerate(params)}
    inspect.unwrap(cls.step)(optimizer)  # type: ignore[attr-defined]


def lamb(batch: Batch, groups: list[Group], gate: Gate) -> Iterator[tuple[slice, Tensor, Apply]]:
    """Advance the moments of some rows at a time. Each run has one shape and one set of options.

    Yield the rows, the squared norms of their weights and updates, and a function that takes
    those of the whole tensors and finishes the step.
    """
    if gate.skips():
        return
    assert batch.counts is not None
    batch.counts.add_(1)
    arguments = gate.for_fused(batch.kind.device)
    # Each operation divides a lone tensor among threads alike, so each finds its part in its cache.
    for rows in _chunks(batch, alone=_THREADED):
        columns, store = _widened(batch, rows)
        weights, group = columns['weight'], groups[batch.owners[rows.start]]
        count, first = len(weights), weights[0]
        # A shard's update is kept until the ranks have added up their norms.
        scratch = Scratch() if batch.kind.holders else batch.scratch['updates']
        shape, strides = (count, *first.shape), dense_strides(first)
        stacked, updates = scratch.take(shape, first.dtype, first.device, strides)
        flat = stacked.as_strided((count, first.numel()), (first.numel(), 1))
        torch.stack(weights, out=stacked) if count > 1 else updates[0].copy_(first)
        before = _row_squares(flat)

        # AdamW computes w * (1 - lr * decay) - lr * m^ / (sqrt(v^) + eps). That is LAMB's update
        # when lr is -1 and one is taken off the decay. An infinite count corrects no bias.
        adamw = dict(lr=-1.0, weight_decay=group['weight_decay'] - 1, amsgrad=False)
        adamw |= dict(betas=group['betas'], eps=group['eps'])
        steps = batch.steps[rows]
        if not group['bias_correction']:
            steps = [torch.full_like(steps[0], math.inf)] * count
        columns['weight'] = [*updates]
        if batch.kind.route == 'fused':
            _fused_step(AdamW, adamw, steps, columns, arguments, batch)
        else:
            _plain_step(AdamW, adamw, steps, columns, gate)
        rates = [float(groups[owner]['lr']) for owner in batch.owners[rows]]
        apply = functools.partial(_apply_lamb, weights, flat, updates, rates, group, store)
        yield rows, torch.stack([before, _row_squares(flat)], 1), apply


def _row_squares(flat: Tensor) -> Tensor:
    if len(flat) == 1:
        return _squares(flat).view(1)
    return torch.linalg.vector_norm(flat, dim=1).square_()


def _apply_lamb(
    weights: list[Tensor],
    flat: Tensor,
    updates: Sequence[Tensor],
    rates: list[float],
    group: Group,
    store: Callable[[], None],
    squares: Tensor,
) -> None:
    adapts, cap = (
        group['always_adapt'] or group['weight_decay'],
        group['max_weight_norm'] or math.inf,
    )
    if flat.is_cpu and len(weights) == 1:  # reading numbers costs less than operations on them
        weight_norm, update_norm = map(math.sqrt, squares.tolist()[0])
        ratio = min(weight_norm, cap) / update_norm if adapts and weight_norm and update_norm else 1
        weights[0].add_(updates[0], alpha=-rates[0] * ratio)
    else:
        factors = upload(rates, flat.dtype, flat.device)
        if adapts:
            weight_norms, update_norms = squares.sqrt().unbind(1)
            factors *= (weight_norms.clamp(max=cap) / update_norms).where(squares.amin(1) > 0, 1.0)
        flat *= factors[:, None]
        torch._foreach_sub_(weights, list(updates))
    store()


def muon(batch: Batch, groups: list[Group], gate: Gate, turn: Any) -> None:
    """Take Muon's step. `turn` is the job's `Turn`, which orthogonalizes a stack of momenta."""
    for rows in turn.chunks():
        columns, store = _widened(batch, rows)
        owners, like = [groups[owner] for owner in batch.owners[rows]], columns['first'][0]
        shape = len(owners), *like.shape
        stacked, updates = batch.scratch['updates'].take(shape, like.dtype, like.device)
        if gate.skips():
            if batch.kind.holders:  # a rank with Triton does not know of the skip, and gathers
                turn(rows, stacked.zero_())
            continue
        gate.clip(columns['grad'])
        for grad, momentum, update, group in zip(
            columns['grad'], columns['first'], updates, owners
        ):
            momentum.lerp_(grad, 1 - group['momentum'])
            torch.lerp(grad, momentum, group['momentum'] if group['nesterov'] else 1, out=update)
        directions, scale = turn(rows, stacked)
        rates = upload([-scale * float(group['lr']) for group in owners], like.dtype, like.device)
        torch.mul(directions, rates.view(-1, *[1] * like.ndim), out=stacked)
        for weight, update, group in zip(columns['weight'], updates, owners):
            kept = 1 - float(group['lr']) * group['weight_decay']
            torch.add(update, weight, alpha=kept, out=weight)
        store()
