"""LAMB (You et al. 2020): Adam's direction, with a step in proportion to each tensor's norm."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor

from ..checks import flag, number
from ..compat.wrappers import never_compiled
from ..kernels.layouts import PLAIN_TYPES, snapshot
from ..registry import register
from ..update.closure import run_closure
from . import lamb_update, shards
from .base import Float32StateOptimizer, checked_adam_options
from .lamb_update import SMALL_SCRATCH, Settings, Slot
from .scratch import Scratch


@register(OPTIMIZERS)
class FastLamb(Float32StateOptimizer):
    """LAMB, with no gradient clipping of its own.

        u = m^ / (sqrt(v^) + eps) + weight_decay * w
        w -= lr * u * min(|w|, max_weight_norm) / |u|       (the ratio is 1 if a norm is 0)

    The moments are float32 beside half-precision weights. Under FSDP the norms are those of the
    whole tensor.

    Args:
        bias_correction: False uses the raw moments in place of m^ and v^.
        max_weight_norm: A cap on |w| in the ratio.
        always_adapt: False leaves out the ratio for groups with no weight decay.

    Attributes:
        shard_groups: For FSDP1, the process group over which each parameter is split.

    >>> weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    >>> weight.grad = torch.tensor([1.0, 0.0])
    >>> FastLamb([weight], lr=0.1, weight_decay=0).step()
    >>> weight.data
    tensor([2.5000, 4.0000])
    """

    float32_state = ('exp_avg', 'exp_avg_sq')

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        bias_correction: bool = True,
        max_weight_norm: float | None = None,
        always_adapt: bool = True,
    ) -> None:
        defaults = {
            'lr': lr,
            'betas': betas,
            'eps': eps,
            'weight_decay': weight_decay,
            'bias_correction': bias_correction,
            'max_weight_norm': max_weight_norm,
            'always_adapt': always_adapt,
        }
        super().__init__(params, _checked(defaults))
        self.shard_groups: dict[Tensor, Any] = {}
        self._clear_caches()

    def _clear_caches(self) -> None:
        self._scratch = Scratch()
        self._kinds: list[tuple | None] = []
        self._same_layouts: Callable[..., bool] | None = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        param_group.update(_checked(self.defaults | param_group))
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault('shard_groups', {})
        self._clear_caches()
        for group in self.param_groups:  # timm's groups lack some options, and hold `step`
            for key, value in self.defaults.items():
                group.setdefault(key, value)
            shared_step = group.pop('step', 0)
            for param in group['params']:
                if saved := self.state.get(param):
                    saved['step'] = int(saved.get('step', shared_step))

    @never_compiled
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)

        whole: list[tuple[list[Tensor], dict]] = []
        split: dict[tuple, list] = defaultdict(list)
        for group in self.param_groups:
            params: list[Tensor] = []
            whole.append((params, group))
            for param in group['params']:
                if holders := shards.holders(param, self.shard_groups):
                    split[holders].append((param, group))  # another rank may have its gradient
                elif param.grad is not None:
                    params.append(param)
        self._step_whole(whole)
        for holders, members in split.items():
            self._step_shards(members, holders)
        return loss

    def _step_whole(self, groups: list[tuple[list[Tensor], dict]]) -> None:
        """Update the tensors that are not sharded, in batches of the same shape and options."""
        classified = self._classify([param for params, _ in groups for param in params])
        # The learning rate is no part of the key, so layer decay does not break up batches.
        alike: dict[tuple, list] = defaultdict(list)
        for params, group in groups:
            options, lr = _options(group), float(group['lr'])
            for state, slot, kind in islice(classified, len(params)):
                alike[options, _count_step(state, group), kind].append((slot, lr))

        for (options, step, kind), members in alike.items():
            settings = Settings._make((*options, step))
            if kind is not None:
                slots, lrs = zip(*members)
                lamb_update.update_alike(slots, lrs, settings, self._scratch)
                continue
            self._scratch.trim(SMALL_SCRATCH)
            for slot, lr in members:
                lamb_update.update(Slot(*slot), settings, lr)

    def _classify(self, params: list[Tensor]) -> Iterator[tuple[dict, tuple, tuple | None]]:
        """Yield each tensor's state, its slot, and the kind of batch that it fits, if any.

        These checks cost as much as a small tensor's step, so they run only when a layout changes.
        """
        states = [self.state[param] for param in params]
        slots: list[tuple] = [
            (param, param.grad, state.get('exp_avg'), state.get('exp_avg_sq'))
            for param, state in zip(params, states)
        ]
        if not (self._same_layouts and self._same_layouts(*chain(*slots))):
            slots = [self._slot(param) for param in params]
            self._kinds = [lamb_update.batch_kind(slot) for slot in slots]
            has_views = any(slot[0] is not param for slot, param in zip(slots, params))
            self._same_layouts = None if has_views else snapshot([*chain(*slots)])
        return zip(states, slots, self._kinds)

    def _slot(self, param: Tensor) -> tuple[Tensor, ...]:
        """Start or check the state of `param`, and return this process's part of its tensors."""
        state = self._ready_state(param)
        state.setdefault('step', 0)
        slot: tuple[Any, ...] = (param, param.grad, state['exp_avg'], state['exp_avg_sq'])
        if type(param) not in PLAIN_TYPES:
            slot = tuple(shards.local(tensor, param) for tensor in slot)
        if not slot[0].is_contiguous():  # a channels-last tensor becomes so when permuted
            order = sorted(range(param.ndim), key=slot[0].stride, reverse=True)
            slot = tuple(tensor.permute(order) for tensor in slot)
        return slot

    def _step_shards(self, members: list[tuple[Tensor, dict]], holders: tuple) -> None:
        """Update tensors that are split over `holders`, with one reduction for all their norms."""
        self._scratch.trim(SMALL_SCRATCH)
        squares = torch.zeros(len(members), 2, dtype=torch.float64, device=members[0][0].device)
        begun = []
        for row, (param, group) in enumerate(members):
            if param.grad is not None:
                slot = Slot(*self._slot(param))
                settings = Settings(*_options(group), _count_step(self.state[param], group))
                squares[row] = lamb_update.advance(slot, settings)
                begun.append((row, slot, settings, float(group['lr'])))
        squares = shards.add_up(squares, holders)
        for row, slot, settings, lr in begun:
            lamb_update.apply(slot, settings, lr, squares[row].to(slot.exp_avg))


def _count_step(state: dict[str, Any], group: dict[str, Any]) -> float:
    """Count a step. Return the count for bias correction, which infinity turns off."""
    state['step'] = step = int(state['step']) + 1
    return step if group['bias_correction'] else math.inf


def _options(group: dict[str, Any]) -> tuple[float, float, float, float, float | None, bool]:
    """Return the fields of `Settings` that a group decides."""
    (beta1, beta2), decay = group['betas'], group['weight_decay']
    adapt = group['always_adapt'] or decay != 0
    return beta1, beta2, group['eps'], decay, group['max_weight_norm'], adapt


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Return FastLamb's own options from `options`, or say which is wrong."""
    cap = options['max_weight_norm']
    return {
        **checked_adam_options(options),
        **{key: flag(key, options[key]) for key in ('bias_correction', 'always_adapt')},
        'max_weight_norm': None if cap is None else number('max_weight_norm', cap, positive=True),
    }
