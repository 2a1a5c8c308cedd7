"""Carries out the freezing that a plan asks for."""

import math
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..checks import ConfigError
from ..compat.checkpointing import train_behind_frozen_layers
from ..compat.ddp import rebuild_reducer
from ..compat.fsdp import is_flat_view
from ..grouping.plan import Entry, Plan
from ..grouping.tensors import fsdp_units, unwrap, walk
from .engines import engine_of
from .part import Part

_HOLD = '_statistics_hold'


def _statistics_held_until(entry: Entry) -> float:
    if not entry.freeze_stats:
        return 0
    return math.inf if entry.frozen else entry.freeze_until


def _stop_gradients(model: nn.Module, params: list[nn.Parameter]) -> list[nn.Parameter]:
    """Turn `requires_grad` off. Return the tensors for which DDP or FSDP1 needs it to stay on."""
    if fsdp_units(model):  # FSDP1 keeps the flag on its own flat tensor
        return params
    must_stay_on: list[nn.Parameter] = []
    for param in params:
        param.requires_grad_(False).grad = None
    for ddp in (m for m in model.modules() if isinstance(m, DistributedDataParallel)):
        own = {id(p) for p in ddp.parameters()}
        affected = [p for p in params if id(p) in own]
        has_trainable = any(p.requires_grad for p in ddp.parameters())
        if affected and not (has_trainable and rebuild_reducer(ddp)):
            must_stay_on += affected
    for param in must_stay_on:
        param.requires_grad_(True)
    return must_stay_on


class _StatisticsHold:
    """Puts a norm layer in eval mode for each forward pass, since loops keep calling train()."""

    def __init__(self, norm: nn.Module, until: float) -> None:
        self.norm, self.until = norm, until
        self.is_on = False  # compiled code that compared counts would compile again at each update
        self.was_training = True
        vars(norm)[_HOLD] = self
        self.hooks = [
            norm.register_forward_pre_hook(self.before),
            norm.register_forward_hook(self.after, always_call=True),
        ]

    def remove(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()
        if vars(self.norm).get(_HOLD) is self:  # a newer optimizer may have set its own
            del vars(self.norm)[_HOLD]

    def before(self, norm: nn.Module, _: Any) -> None:
        self.was_training = norm.training
        if self.is_on:
            norm.training = False

    def after(self, norm: nn.Module, *_: Any) -> None:
        norm.training = self.was_training


class Freezing(Part):
    """Freezes tensors for good, or discards their gradients until an update is reached."""

    name = 'freezing'

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.holds: list[_StatisticsHold] = []
        self.held = [(e.tensor.param, e.freeze_until) for e in plan.entries if e.freeze_until]

    def on_attach(self) -> None:
        if self.held and (engine := engine_of(self.controller.wrapper)):
            raise ConfigError(
                f'freeze_until cannot work under {engine}, which takes gradients over during the '
                'backward pass. Use freeze=True, and then a second run from its weights.'
            )
        entries = self.plan.entries
        by_rule = [e.tensor.param for e in entries if e.frozen and e.tensor.param.requires_grad]
        self.discarded = _stop_gradients(self.model, by_rule) if by_rule else []
        self._hold_norms(self.model)
        del self.model  # a copy of the wrapper must not take DDP along
        if any(e.frozen and not e.frozen_by_model for e in entries):
            train_behind_frozen_layers()

    def on_detach(self) -> None:
        for hold in self.holds:
            hold.remove()

    def _hold_norms(self, model: nn.Module) -> None:
        """Carry out `freeze_stats`. This replaces the holds that an earlier optimizer has set."""
        until = {id(e.tensor.param): _statistics_held_until(e) for e in self.plan.entries}
        if not any(until.values()) and not any(_HOLD in vars(m) for m in model.modules()):
            return
        for _, chain in walk(unwrap(model)):
            if getattr(norm := chain[-1], 'track_running_stats', False):
                # A norm with no tensors of its own goes with the nearest module that has some.
                params = next(p for module in reversed(chain) if (p := list(module.parameters())))
                if any(id(param) not in until for param in params):
                    continue  # it belongs to another optimizer
                if _HOLD in vars(norm):
                    vars(norm)[_HOLD].remove()
                if limit := min(until[id(param)] for param in params):
                    self.holds.append(_StatisticsHold(norm, limit))
        self._switch_holds()

    def _switch_holds(self) -> None:
        for hold in self.holds:
            hold.is_on = self.controller.clock.update < hold.until

    on_start = after_update = after_load = _switch_holds

    def before_update(self) -> None:
        waiting = self._discard_gradients()
        # Skip an update with no gradients at all, which GradScaler would refuse. We cannot tell
        # before a closure has run, or under FSDP1, where another rank may have gradients.
        if waiting and not self.controller.has_closure and not is_flat_view(waiting[0]):
            self.controller.skipping |= all(p.grad is None for p in self.controller.params())

    def after_closure(self) -> None:
        self._discard_gradients()

    def _discard_gradients(self) -> list[nn.Parameter]:
        """Return the tensors that `freeze_until` has not released yet."""
        waiting = [param for param, until in self.held if self.controller.clock.update < until]
        for param in waiting + self.discarded:
            param.grad = None
        return waiting
