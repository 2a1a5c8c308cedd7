"""An update under DeepSpeed.

DeepSpeed replaces an optimizer's tensors with flat pieces, so it gets an optimizer of its own.
The wrapper's optimizer keeps the names and the scheduled values, and is the one that is saved.
"""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor

from ..checks import ConfigError, some
from ..compat import deepspeed
from ..grouping.groups import KERNEL_KEYS, NAME_KEYS
from ..optimizers.arguments import OptimizerSpec
from .whole_state import FlatPiece, WholeState


class DeepSpeedEngineOptimWrapper(OptimWrapper):
    """Accumulates and clips as `OptimWrapper` does, by means of DeepSpeed's engine."""

    engine: Any
    engine_name = 'DeepSpeed'

    @property
    def loss_scaler(self) -> SimpleNamespace:
        """Stand in for a GradScaler, so that Guard can tell an overflow from a bad update."""
        scale = self.engine.optimizer.loss_scale
        return SimpleNamespace(is_enabled=self.engine.fp16_enabled, get_scale=lambda: scale)

    def engine_config(self) -> dict[str, Any]:
        clip = {'norm_type': 2, 'max_norm': math.inf, **(self.clip_grad_kwargs or {})}
        if clip['norm_type'] != 2 or 'clip_value' in clip:
            raise ConfigError('DeepSpeed clips by the 2-norm only. Give clip_grad a max_norm.')
        limit = clip['max_norm'] if clip['max_norm'] < math.inf else 0.0
        return dict(gradient_clipping=limit, gradient_accumulation_steps=self._accumulative_counts)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.engine.set_gradient_accumulation_boundary(self.should_sync())
        self.engine.backward(loss, scale_wrt_gas=False, **kwargs)
        self._inner_count += 1

    def gradient_norm(self) -> Tensor:
        """Return the norm without clipping, since the engine clips as it steps."""
        return deepspeed.gradient_norm(self.engine.optimizer)

    def step(self, **kwargs: Any) -> None:
        if self.clip_grad_kwargs:
            self._clip_grad()
        if not (self.loss_scaler.is_enabled() and self.engine.optimizer.overflow):
            self.optimizer.step(**kwargs)  # an overflow skips this, as under a GradScaler

    def zero_grad(self, **kwargs: Any) -> None:
        """The engine does this as it steps."""


def _values(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NAME_KEYS | KERNEL_KEYS}


class EngineStep(WholeState):
    """Steps the engine in place of the wrapper's optimizer, and moves state between the two.

    Args:
        spec: The optimizer's config.
    """

    def __init__(self, spec: OptimizerSpec) -> None:
        self.spec, self.has_gradients = spec, False
        self.pieces: dict[Tensor, FlatPiece] = {}
        self._places: dict[Tensor, tuple[Tensor, slice]] = {}  # where the engine keeps each

    def on_attach(self) -> None:
        optimizer = self.controller.optimizer
        optimizer.state.clear()  # Adagrad makes state when it is built
        if fused := self.controller.parts.get('kernel'):
            self.controller.remove(fused)
        self.controller.kernel = lambda _: None  # the engine steps in `after_update`
        self._trained = [
            [p for p in g['params'] if p.requires_grad] for g in optimizer.param_groups
        ]
        groups = [_values(group) | {'params': [*params]} for group, params in self._groups()]
        self.flat_optimizer = self.spec.build(groups)

    def _groups(self) -> list[tuple[dict, list[Tensor]]]:
        """Return the groups that have tensors to train, with those tensors."""
        pairs = zip(self.controller.optimizer.param_groups, self._trained)
        return [(group, params) for group, params in pairs if params]

    def _pairs(self) -> Iterator[tuple[dict, dict]]:
        return zip((group for group, _ in self._groups()), self.flat_optimizer.param_groups)

    def connect(self, engine: Any) -> None:
        self.engine = self.controller.wrapper.engine = engine  # type: ignore[union-attr]
        deepspeed.keep_optimizer(engine.optimizer, self.flat_optimizer)
        deepspeed.join_offload_optimizers(engine.optimizer)
        for index, (_, params) in enumerate(self._groups()):
            for param in params:
                flat, offset, span = deepspeed.locate(engine.optimizer, param, index)
                self.pieces[param] = FlatPiece(getattr(param, 'ds_shape', param.shape), span)
                self._places[param] = flat, slice(offset, offset + span.stop - span.start)

    def master(self, param: Tensor) -> Tensor:
        """Return this rank's piece of the float32 weights."""
        flat, span = self._places[param]
        return flat.detach()[span]

    def after_update(self) -> None:
        for group, flat_group in self._pairs():
            flat_group.update(_values(group))
        deepspeed.step(self.engine, skip=self.controller.skipping)
        for group, flat_group in self._pairs():  # some optimizers count their steps there
            group.update(_values(flat_group))

    def saved_groups(self) -> list[dict]:
        """Return the wrapper's groups with the values that DeepSpeed has loaded by itself."""
        for group, flat_group in self._pairs():
            group.update(_values(flat_group))
        return type(self.controller.optimizer).state_dict(self.controller.optimizer)['param_groups']

    def state_dict(self) -> dict[str, Any]:
        scaler = vars(self.engine.optimizer.loss_scaler)
        return {key: scaler[key] for key in deepspeed.SCALER_PROGRESS} if scaler['dynamic'] else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (scaler := self.engine.optimizer.loss_scaler).dynamic:
            vars(scaler).update(state)

    def before_save(self, saved: dict[str, Any]) -> None:
        saved['state'] = {}
        for index, param in enumerate(self.controller.params()):
            if param in self._places and self.master(param).numel():
                flat, span = self._places[param]
                saved['state'][index] = {
                    key: value[span] if getattr(value, 'shape', None) == flat.shape else value
                    for key, value in self.flat_optimizer.state.get(flat, {}).items()
                }
        super().before_save(saved)

    def before_load(self, saved: dict[str, Any]) -> None:
        params = self.controller.params()
        self._check_steps({params[index]: state for index, state in saved['state'].items()})
        super().before_load(saved)
        for index, state in saved['state'].items():
            if params[index] not in self._places:
                continue
            flat, span = self._places[params[index]]
            own = self.flat_optimizer.state[flat]
            for key, value in state.items():
                if not getattr(value, 'ndim', 0):
                    is_fused = self.flat_optimizer.defaults.get('fused') and torch.is_tensor(value)
                    own[key] = value.to(flat.device) if is_fused else value
                    continue
                if key not in own:
                    own[key] = torch.zeros_like(flat)
                own[key][span] = value
        saved['state'] = {}

    def _check_steps(self, states: dict[Tensor, dict]) -> None:
        for group, params in self._groups():
            if len({float(states.get(param, {}).get('step', 0)) for param in params}) > 1:
                raise ConfigError(
                    f'{some(group.get("param_names", ["Some tensors"]))} have had different '
                    'numbers of updates, and DeepSpeed keeps one count for their group. Start '
                    'from the weights: use load_from without resume.'
                )
