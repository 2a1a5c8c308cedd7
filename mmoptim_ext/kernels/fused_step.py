"""A step for Adam, AdamW, SGD and Adagrad that fuses the tensors which fit a kernel.

Flat weights and gradients would be faster still on many small tensors. But that takes over the
model's memory: `.to()`, `zero_grad` and DDP's buckets would undo it, and no tensor could go without
a gradient. Copying them into one flat tensor at each step costs more than it saves.
"""

import functools
import inspect
import operator
from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from . import fused, layouts

Group = dict[str, Any]
Keys = tuple[str, ...]

CLASSES = (Adagrad, Adam, AdamW, SGD)


class FusedStep:
    """Steps an optimizer, and remembers how its tensors were sorted the last time."""

    def __init__(self) -> None:
        self._sortings: dict[Keys, _Sorting] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()  # a copy sorts its own tensors

    @torch.no_grad()
    def __call__(self, optimizer: Optimizer) -> None:
        plain: list[Group] = []
        by_keys: dict[Keys, list[Group]] = defaultdict(list)
        for group in optimizer.param_groups:
            if _may_fuse(group):
                by_keys[_state_keys(type(optimizer), group)].append(group)
            else:
                plain.append(group)

        for keys, groups in by_keys.items():
            live = [[p for p in group['params'] if p.grad is not None] for group in groups]
            sorting = self._sortings.get(keys)
            columns = sorting.reuse(optimizer, live) if sorting else None
            if sorting is None or columns is None:
                sorting = self._sortings[keys] = _Sorting(optimizer, live, keys)
                _, columns = _gather(optimizer, sorting.fitting(live), keys)
            refused = sorting.run(type(optimizer), groups, columns)
            left = [*sorting.left(live).items(), *refused]
            plain += [groups[g] | {'params': params} for g, params in left]
        if plain:
            _step_plain(optimizer, plain)


class _Sorting:
    """Which tensors go into which kernel call, and which into none.

    Sorting costs as much as the step of a small tensor, so the result is used again for as long
    as it holds. It goes by position, and keeps no weight or gradient alive.
    """

    def __init__(self, optimizer: Optimizer, live: list[list[Tensor]], keys: Keys) -> None:
        self._keys, self._sizes = keys, list(map(len, live))
        self._fit: list[tuple[int, int]] = []  # (group, place in it)
        self._unfit: list[tuple[int, int]] = []
        self._calls: list[tuple[int, slice]] = []  # (group, its part of `_fit`)
        for g, params in enumerate(live):
            by_kind: dict[tuple, list[tuple[int, int]]] = defaultdict(list)
            for i, param in enumerate(params):
                fits = _prepare(optimizer, param, keys)
                (by_kind[param.device, param.dtype] if fits else self._unfit).append((g, i))
            for places in by_kind.values():
                self._calls.append((g, slice(len(self._fit), len(self._fit) + len(places))))
                self._fit += places

        states, columns = _gather(optimizer, self.fitting(live), keys)
        self._same_layouts = layouts.snapshot([*chain(*columns)])
        self._odd_strides = [
            (c, i)
            for c, column in enumerate(columns)
            for i, tensor in enumerate(column)
            if tensor.stride() != columns[0][i].stride()
        ]
        is_counted = type(optimizer) is not SGD
        self._counters = _pool_counters(states, columns[0]) if is_counted else []
        self._steps = [state['step'] for state in states] if is_counted else []

    def fitting(self, live: list[list[Tensor]]) -> list[Tensor]:
        return [live[g][i] for g, i in self._fit]

    def left(self, live: list[list[Tensor]]) -> dict[int, list[Tensor]]:
        by_group = defaultdict(list)
        for g, i in self._unfit:
            by_group[g].append(live[g][i])
        return by_group

    def reuse(self, optimizer: Optimizer, live: list[list[Tensor]]) -> list[list] | None:
        """Return the kernels' arguments, or None if sorting afresh could give another result."""
        if list(map(len, live)) != self._sizes:
            return None
        if any(_prepare(optimizer, live[g][i], self._keys) for g, i in self._unfit):
            return None
        states, columns = _gather(optimizer, self.fitting(live), self._keys)
        same_steps = all(map(operator.is_, self._steps, (state.get('step') for state in states)))
        return columns if same_steps and self._same_layouts(*chain(*columns)) else None

    def run(self, cls: type, groups: list[Group], columns: list[list]) -> list[tuple[int, list]]:
        """Call the kernels. Return the group and the tensors of each call that was refused."""
        for c, i in self._odd_strides:
            columns[c][i] = layouts.restride(columns[c][i], columns[0][i])
        for counters in self._counters:
            counters += 1
        refused = []
        for g, part in self._calls:
            try:
                _run_kernel(cls, groups[g], self._steps[part], [column[part] for column in columns])
            except fused.REFUSALS as error:
                fused.report_refusal(error)
                refused.append((g, columns[0][part]))
                for step in self._steps[part]:
                    step -= 1
        fused.mark_changed(columns[0])
        return refused


def _may_fuse(group: Group) -> bool:
    if not group.get('fused') or group.get('foreach'):
        return False
    options = group['lr'], group['weight_decay'], *group.get('betas', ())
    return Tensor not in map(type, options)


def _state_keys(cls: type, group: Group) -> Keys:
    if cls is SGD:
        return ('momentum_buffer',) if group['momentum'] else ()
    if cls is Adagrad:
        return ('sum',)
    return ('exp_avg', 'exp_avg_sq') + ('max_exp_avg_sq',) * bool(group['amsgrad'])


def _prepare(optimizer: Optimizer, param: Tensor, keys: Keys) -> bool:
    """Say whether `param` fits a kernel, and start Adam's state for it if so.

    SGD's first momentum is left to the plain step: its kernel starts all tensors or none. So is an
    empty tensor, which torch 2.1's CUDA kernels mishandle at the end of a list.
    """
    cls: type = type(optimizer)
    if not (param.numel() and kernel_works(cls, param.device, param.dtype)):
        return False
    state = optimizer.state[param] if keys else {}
    if not state and 'exp_avg' in keys and layouts.alike([param, param.grad]):
        state['step'] = torch.zeros((), dtype=torch.float32, device=param.device)
        state.update({key: torch.zeros_like(param) for key in keys})
    return layouts.alike([param, param.grad, *map(state.get, keys)])


def _gather(optimizer: Optimizer, params: list[Tensor], keys: Keys) -> tuple[list, list[list]]:
    """Return the state of each tensor, and the lists that a kernel takes."""
    states = list(map(optimizer.state.__getitem__, params)) if keys else []
    moments = ([state.get(key) for state in states] for key in keys)
    return states, [params, [param.grad for param in params], *moments]


def _pool_counters(states: list[dict], params: list[Tensor]) -> list[Tensor]:
    """Make the step counts views of one tensor a device, so that one addition advances all."""
    by_device = defaultdict(list)
    for state, param in zip(states, params):
        by_device[param.device].append(state)
    pools = []
    for device, members in by_device.items():
        pools.append(torch.stack([state['step'].to(device) for state in members]).float())
        for state, view in zip(members, pools[-1]):
            state['step'] = view
    return pools


def unpool_counters(saved_states: dict) -> None:
    """Give each saved step count its own memory: some file formats refuse views of one tensor."""
    for index, state in saved_states.items():
        if isinstance(state, dict) and torch.is_tensor(state.get('step')):
            saved_states[index] = state | {'step': state['step'].to('cpu', copy=True)}


def _run_kernel(cls: type, group: Group, steps: list[Tensor], columns: list[list]) -> None:
    if cls is SGD:
        fused.sgd(group, *columns)
    elif cls is Adagrad:
        fused.adagrad(group, steps, *columns)
    else:
        fused.adam(group, steps, *columns, decoupled=cls is AdamW)


def without_flags(groups: list[Group]) -> list[Group]:
    """Return the groups as torch's own step must see them."""
    return [group | {'fused': None} if group.get('fused') else group for group in groups]


def _step_plain(optimizer: Optimizer, groups: list[Group]) -> None:
    """Run torch's own step on `groups` alone, without running the step hooks again."""
    whole = optimizer.param_groups
    optimizer.param_groups = without_flags(groups)
    try:
        inspect.unwrap(type(optimizer).step)(optimizer)
    finally:
        optimizer.param_groups = whole


@functools.cache
def kernel_works(cls: type, device: torch.device, dtype: torch.dtype) -> bool:
    """Try a kernel against torch's plain step, once for each class, device and dtype."""
    if device.type not in fused.DEVICE_TYPES or not dtype.is_floating_point or dtype.itemsize < 2:
        return False
    # An odd length reaches both the vectorised part of a kernel and its tail.
    ramp = torch.linspace(0.5, 1.5, 131, dtype=torch.float32, device=device)
    weights = [ramp.to(dtype, copy=True) for _ in range(2)]
    options = {'momentum': 0.9, 'nesterov': True} if cls is SGD else {}
    fast, plain = (cls([w], lr=0.1, weight_decay=0.2, **options) for w in weights)
    group = fast.param_groups[0]
    try:
        for step in (1, 2, 3):
            for weight in weights:
                weight.grad = (ramp * (-1) ** step).to(dtype)
            _step_plain(plain, plain.param_groups)
            if step == 1:  # this starts the state
                _step_plain(fast, [group])
            else:
                _, columns = _gather(fast, weights[:1], _state_keys(cls, group))
                _run_kernel(cls, group, [ramp.new_full((), step)], columns)
    except fused.REFUSALS:
        return False
    return fused.agree(weights[:1], weights[1:])
