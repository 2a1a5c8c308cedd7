"""Give torch's own optimizers a fused step, for each tensor on which that is valid.

torch's `fused=True` is all or nothing, and goes wrong without a word on some layouts and dtypes.
Models are also moved, cast and re-laid after their optimizer is built. So the choice is made
afresh for each tensor at each step, and what does not fit goes through torch's plain step.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from . import fused, layouts

__all__ = ['speed_up']

Group = dict[str, Any]

_PROBE_OPTIONS: dict[type, Group] = {
    Adagrad: {},
    Adam: {},
    AdamW: {},
    SGD: {'momentum': 0.9, 'nesterov': True},
}


def speed_up(optimizer: Optimizer) -> None:
    """Turn on fused kernels in a freshly built Adam, AdamW, SGD or Adagrad.

    The optimizer keeps its class, its hooks and the layout of its state. Nothing is done if it is
    of another class (a subclass too), if `fused` or `foreach` is set anywhere, or if no kernel
    works for its tensors. torch then chooses: `foreach` on a GPU, and on a CPU a plain loop, which
    `foreach` does not beat.
    """
    cls = type(optimizer)
    if cls not in _PROBE_OPTIONS or 'step' in vars(optimizer):
        return
    if not all(map(_leaves_choice, [optimizer.defaults, *optimizer.param_groups])):
        return
    params = (param for group in optimizer.param_groups for param in group['params'])
    kinds = {(p.device, p.dtype) for p in params if type(p) in layouts.PLAIN_TYPES}
    if not any(_kernel_works(cls, *kind) for kind in kinds):
        return

    # Set after construction, the flag leaves unscaling to GradScaler, as the plain step needs.
    optimizer.defaults['fused'] = True
    _set_flags(optimizer)
    step = torch.compiler.disable(Optimizer.profile_hook_step(_make_step()))
    optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]

    # The flag is safe only beside our step, so it stays out of checkpoints and copies.
    optimizer.register_state_dict_post_hook(_save_without_flags)
    optimizer.register_load_state_dict_post_hook(_set_flags)
    vars(optimizer)['__getstate__'] = functools.partial(_copy_without_flags, optimizer)


def _leaves_choice(group: Group) -> bool:
    special = group.get('differentiable') or group.get('capturable')
    return group.get('fused') is None and group.get('foreach') is None and not special


def _set_flags(optimizer: Optimizer) -> None:
    for group in filter(_leaves_choice, optimizer.param_groups):
        group['fused'] = True


def _without_flags(groups: Iterable[Group]) -> list[Group]:
    return [group | {'fused': None} if group.get('fused') else group for group in groups]


def _save_without_flags(_: Optimizer, saved: dict[str, Any]) -> None:
    saved['param_groups'] = _without_flags(saved['param_groups'])


def _copy_without_flags(optimizer: Optimizer) -> dict[str, Any]:
    defaults, *groups = _without_flags([optimizer.defaults, *optimizer.param_groups])
    return type(optimizer).__getstate__(optimizer) | {'defaults': defaults, 'param_groups': groups}


def _make_step() -> Callable[..., Any]:
    known_to_fit: dict[tuple, Callable[..., bool]] = {}

    def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            left = []
            for index, group in enumerate(optimizer.param_groups):
                if params := _step_fused(optimizer, group, known_to_fit, index):
                    left.append(group | {'params': params})
            if left:
                _step_plain(optimizer, _without_flags(left))
        return loss

    return step


def _step_plain(optimizer: Optimizer, groups: list[Group]) -> None:
    """Run torch's own step on `groups` alone, without running the step hooks again."""
    whole, optimizer.param_groups = optimizer.param_groups, groups
    try:
        inspect.unwrap(type(optimizer).step)(optimizer)
    finally:
        optimizer.param_groups = whole


def _step_fused(optimizer: Optimizer, group: Group, known_to_fit: dict, index: int) -> list[Tensor]:
    """Update the tensors of `group` that a kernel can take, and return the others."""
    params = [param for param in group['params'] if param.grad is not None]
    if not params or not group.get('fused') or group.get('foreach') or _has_tensor_option(group):
        return params
    cls = type(optimizer)
    keys = _state_keys(cls, group)
    states, columns = _gather(optimizer, params, keys)
    same_as_before = known_to_fit.get((index, keys))
    if same_as_before and same_as_before(*chain(*columns)):
        _run_kernel(cls, group, states, columns)
        return []

    left: list[Tensor] = []
    by_kind: dict[tuple, list[Tensor]] = {}
    for param in params:
        kind = param.device, param.dtype
        if _kernel_works(cls, *kind) and _prepare(optimizer, param, keys):
            by_kind.setdefault(kind, []).append(param)
        else:
            left.append(param)
    for same in by_kind.values():
        states, columns = _gather(optimizer, same, keys)
        _run_kernel(cls, group, states, columns)
        if len(same) == len(params):
            known_to_fit[index, keys] = layouts.snapshot([*chain(*columns)])
    return left


def _gather(optimizer: Optimizer, params: list[Tensor], keys: tuple[str, ...]) -> tuple[list, list]:
    """Return the state of each tensor, and the lists that a kernel takes."""
    states = list(map(optimizer.state.__getitem__, params)) if keys else []
    moments = ([state.get(key) for state in states] for key in keys)
    return states, [params, [param.grad for param in params], *moments]


def _prepare(optimizer: Optimizer, param: Tensor, keys: tuple[str, ...]) -> bool:
    """Say whether `param` fits a kernel, and start Adam's state for it if so.

    SGD's first momentum is left to the plain step: its kernel starts all tensors or none.
    """
    if not layouts.alike([param, param.grad]):
        return False
    state = optimizer.state[param] if keys else {}
    if not state and 'exp_avg' in keys:
        state['step'] = torch.zeros((), dtype=torch.float32, device=param.device)
        state.update({key: torch.zeros_like(param) for key in keys})
    return layouts.alike([param, param.grad, *map(state.get, keys)])


def _has_tensor_option(group: Group) -> bool:
    options = group['lr'], group['weight_decay'], *group.get('betas', ())
    return any(isinstance(option, Tensor) for option in options)


def _state_keys(cls: type, group: Group) -> tuple[str, ...]:
    if cls is SGD:
        return ('momentum_buffer',) if group['momentum'] else ()
    if cls is Adagrad:
        return ('sum',)
    return ('exp_avg', 'exp_avg_sq') + ('max_exp_avg_sq',) * bool(group['amsgrad'])


def _run_kernel(cls: type, group: Group, states: list[dict], columns: list) -> None:
    if cls is SGD:
        fused.sgd(group, *columns)
        return
    param = columns[0][0]
    if not param.is_cpu:  # the plain step and checkpoints keep the count on the CPU
        for state in states:
            state['step'] = state['step'].to(param.device, torch.float32)
    steps = [state['step'] for state in states]
    fused.count(steps)
    if cls is Adagrad:
        fused.adagrad(group, steps, *columns)
    else:
        fused.adam(group, steps, *columns, decoupled=cls is AdamW)


@functools.cache
def _kernel_works(cls: type, device: torch.device, dtype: torch.dtype) -> bool:
    """Try a kernel against torch's plain step, once for each class, device and dtype."""
    if device.type not in fused.DEVICE_TYPES or not dtype.is_floating_point or dtype.itemsize < 2:
        return False
    # An odd length reaches both the vectorised part of a kernel and its tail.
    ramp = torch.linspace(0.5, 1.5, 131, dtype=torch.float32, device=device)
    weights = [ramp.to(dtype, copy=True) for _ in range(2)]
    fast, plain = (cls([w], lr=0.1, weight_decay=0.2, **_PROBE_OPTIONS[cls]) for w in weights)
    try:
        for turn in range(3):
            for weight in weights:
                weight.grad = (ramp * (-1) ** turn).to(dtype)
            group = fast.param_groups[0]
            if turn == 0:  # this starts the state
                _step_plain(fast, [group])
            else:
                _run_kernel(cls, group, *_gather(fast, weights[:1], _state_keys(cls, group)))
            _step_plain(plain, plain.param_groups)
    except fused.REFUSALS:
        return False
    return fused.agree(weights[:1], weights[1:])
