"""Makes an optimizer's saved state follow tensor names, where torch goes by position."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..checks import ConfigError, some
from ..compat.modules import TRANSPARENT
from ..grouping.groups import KERNEL_KEYS, params_of
from ..grouping.plan import Plan
from ..grouping.tensors import TensorInfo
from ..logs import warn
from ..optimizers.arguments import signature_defaults
from ..optimizers.zero import ZeroShardedOptimizer
from ..update.part import Part
from .nameless import misshapen, names_by_order

# Older versions of torch, and of FastMuon, lack these options.
_NEWER_KEYS = {'maximize', 'decoupled_weight_decay', 'split', 'stacked'}
# An option of Adam or RMSprop, the moment that it adds, and one that is always there.
_OPTIONAL_MOMENTS = (
    ('amsgrad', 'max_exp_avg_sq', 'exp_avg_sq'),
    ('centered', 'grad_avg', 'square_avg'),
    ('momentum', 'momentum_buffer', 'square_avg'),
)


class _Saved(NamedTuple):
    """What a checkpoint has on one tensor. `state` is None if it never had a gradient."""

    name: str
    state: dict | None
    group: int


def saved_names(group: Mapping[str, Any]) -> list[str]:
    """mmpretrain's layer decay records `param_name`; we, mmdet and torch `param_names`."""
    return [group['param_name']] if 'param_name' in group else group.get('param_names', [])


def _with_missing_moments(state: dict | None, group: Mapping[str, Any]) -> dict | None:
    """Add zero moments for an option, such as amsgrad, that the saved run had switched off."""
    for option, key, like in _OPTIONAL_MOMENTS:
        if state and group.get(option) and like in state and key not in state:
            state = state | {key: torch.zeros_like(state[like])}
    return state


def _optimizer_class(optimizer: Optimizer) -> type:
    """A sharded optimizer saves its state as the one inside it would."""
    return type(optimizer.local if isinstance(optimizer, ZeroShardedOptimizer) else optimizer)


def _check_same_optimizer(optimizer: Optimizer, saved_kind: str | None, group: Mapping) -> None:
    """Refuse another optimizer's state. If its type was not saved, compare the groups' options."""
    cls = _optimizer_class(optimizer)
    if saved_kind is None:
        settings = optimizer.defaults.keys() & signature_defaults(cls)[0]
        decoupled = optimizer.defaults.get('decoupled_weight_decay')
        if missing := settings - KERNEL_KEYS - _NEWER_KEYS - group.keys():
            saved_kind = f'an optimizer with no {min(missing)!r}'
        elif decoupled is not None and group.get('decoupled_weight_decay', decoupled) != decoupled:
            saved_kind = 'Adam' if decoupled else 'AdamW'
    if saved_kind not in (None, cls.__name__):
        raise ConfigError(
            f'The checkpoint has the state of {saved_kind}, and the config has {cls.__name__}. To '
            'change the optimizer, start from the weights: use load_from without resume.'
        )


class StateByName(Part):
    """Rewrites a saved state for the present groups.

    Attributes:
        saved_groups: The groups of the state that was loaded last.
        sources: For each present group, its tensors' names with their index in `saved_groups`.
            None if that state was left as it was.
    """

    name = 'names'

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.tensors: dict[Tensor, TensorInfo] = {
            entry.tensor.param: entry.tensor for entry in plan.entries
        }
        self.added: dict[Tensor, str] = {}
        self.saved_groups: list[dict] = []
        self.sources: list[dict[str, int]] | None = None

    def on_new_group(self, group: dict[str, Any]) -> None:
        """Name the tensors of a new group, since torch refuses a nameless one beside named ones."""
        params = group['params']
        group['params'] = params = [params] if isinstance(params, Tensor) else list(params)
        for item in params:
            name, param = item if isinstance(item, tuple) else (f'added.{len(self.added)}', item)
            if param not in self.tensors:
                self.added[param] = name
        if all(isinstance(item, Tensor) for item in params):
            group.setdefault('param_names', [self._name(param) for param in params])

    def _name(self, param: Tensor) -> str:
        return self.tensors[param].name if param in self.tensors else self.added[param]

    def _own_params(self) -> list[Tensor] | None:
        """Return the tensors, or None if DeepSpeed or the like has put its own in their place."""
        params = list(self.controller.params())
        return params if all(p in self.tensors or p in self.added for p in params) else None

    def _shape(self, param: Tensor) -> tuple[int, ...]:
        if param in self.tensors and self.tensors[param].shape:
            return self.tensors[param].shape
        return tuple(param.shape)  # it was added later, or belongs to a lazy module

    def state_dict(self) -> dict[str, Any]:
        return dict(
            optimizer=_optimizer_class(self.controller.optimizer).__name__,
            shapes={self._name(param): self._shape(param) for param in self._own_params() or ()},
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def before_load(self, saved: dict[str, Any]) -> None:
        optimizer, params, self.sources = self.controller.optimizer, self._own_params(), None
        if params is None or not saved.keys() >= {'state', 'param_groups'}:
            return
        self.saved_groups, own_groups = saved['param_groups'], optimizer.param_groups
        _check_same_optimizer(optimizer, self._saved.get('optimizer'), self.saved_groups[0])
        found, not_in_model = self._match(saved)
        self._check_shapes(params, found, self._saved.get('shapes', {}))
        self._report_membership(params, found, not_in_model)
        self.sources = [
            {self._name(p): found[p].group for p in group['params'] if p in found}
            for group in own_groups
        ]
        indices = itertools.count()
        groups = [{**g, 'params': [next(indices) for _ in g['params']]} for g in own_groups]
        # A new tensor keeps what it has: Adagrad gives each some state from the start.
        states = [
            _with_missing_moments(found[p].state, group) if p in found else optimizer.state.get(p)
            for group in own_groups
            for p in group['params']
        ]
        # Some optimizers also keep state under keys that stand for no tensor.
        listed = set(params_of(saved['param_groups']))
        state = {key: value for key, value in saved['state'].items() if key not in listed}
        state.update({index: value for index, value in enumerate(states) if value})
        saved.update(state=state, param_groups=groups)

    def _match(self, saved: Mapping[str, Any]) -> tuple[dict[Tensor, _Saved], list[_Saved]]:
        """Return what is saved for the model's tensors, and for those that it does not have."""
        groups = saved['param_groups']
        listed = [saved_names(group) for group in groups]
        if any(len(names) != len(group['params']) for names, group in zip(listed, groups)):
            listed = names_by_order(self.plan, saved)
        by_name = {name: param for param, tensor in self.tensors.items() for name in tensor.names}
        by_name.update({name: param for param, name in self.added.items()})
        found, not_in_model = {}, []
        for index, (names, group) in enumerate(zip(listed, groups)):
            for name, key in zip(names, group['params']):
                bare = '.'.join(part for part in name.split('.') if part not in TRANSPARENT)
                param = by_name.get(bare, by_name.get(bare.removeprefix('module.')))
                item = _Saved(name, saved['state'].get(key), index)
                if param is None:
                    not_in_model.append(item)
                else:
                    found[param] = item
        if not found:
            raise ConfigError(
                "The checkpoint's optimizer state is for another model: this one has none of "
                f'{some(item.name for item in not_in_model)}.'
            )
        return found, not_in_model

    def _check_shapes(
        self, params: list[Tensor], found: Mapping[Tensor, _Saved], shapes: Mapping[str, Any]
    ) -> None:
        for param in (param for param in params if param in found):
            name, state, _ = found[param]
            now = self._shape(param)
            before = shapes.get(name, misshapen(state or {}, now, tuple(param.shape)))
            if before is not None and tuple(before) != now:
                raise ConfigError(
                    f'{name} has the shape {tuple(before)} in the checkpoint and {now} in the '
                    'model, so its optimizer state cannot be resumed. To start afresh from the '
                    'weights, use load_from without resume.'
                )

    def _report_membership(
        self, params: list[Tensor], found: Mapping[Tensor, _Saved], not_in_model: list[_Saved]
    ) -> None:
        trained = set(params)
        dropped = [item for param, item in found.items() if param not in trained] + not_in_model
        gained = sorted(self._name(param) for param in params if param not in found)
        lost = sorted(item.name for item in dropped if item.state)
        if gained:
            warn(f'Resuming: these tensors start with new optimizer state: {some(gained, 20)}.')
        if lost:
            warn(f'Resuming: these are no longer trained, and lose their state: {some(lost, 20)}.')
