"""Makes an optimizer's saved state follow tensor names, where torch goes by position."""

import functools
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoints.version import FORMAT_VERSION, KEY, check_version
from ..checks import ConfigError, some
from ..grouping.plan import Plan
from ..grouping.tensors import TRANSPARENT, TensorInfo
from ..logs import warn
from ..wrappers import before_first_use, fire_first_use
from .group_values import carry_counters, check_same_optimizer, optimizer_class, report_changes
from .nameless import misshapen, names_by_order
from .progress import Progress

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
    group: dict


def _saved_names(group: Mapping[str, Any]) -> list[str]:
    """mmpretrain's layer decay records `param_name`; we, mmdet and torch `param_names`."""
    return [group['param_name']] if 'param_name' in group else group.get('param_names', [])


def _completed(state: dict | None, group: Mapping[str, Any]) -> dict | None:
    """Start the moments of an option that has been turned on. torch does so only at step one."""
    for option, key, like in _OPTIONAL_MOMENTS:
        if state and group.get(option) and like in state and key not in state:
            state = state | {key: torch.zeros_like(state[like])}
    return state


class StateByName:
    """Hooks into `state_dict` and `load_state_dict` of a wrapper's optimizer.

    Progress comes from the checkpoint, and settings from the config. `clock` has the number of
    `updates` that `freeze_until` goes by.
    """

    def __init__(self, wrapper: Any, plan: Plan, clock: Any) -> None:
        optimizer = wrapper.optimizer
        if not isinstance(optimizer, torch.optim.Optimizer):
            return
        self.wrapper = weakref.ref(wrapper)
        self.stand_in = getattr(wrapper, 'base_param_settings', None)
        self.plan, self.clock = plan, clock
        self.tensors: dict[Tensor, TensorInfo] = {e.tensor.param: e.tensor for e in plan.entries}
        self.options = sorted({key for entry in plan.entries for key in entry.settings()})
        self.added: dict[Tensor, str] = {}
        self.has_loaded = False
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._load)

        def add_param_group(optimizer: Any, group: dict[str, Any]) -> None:
            type(optimizer).add_param_group(optimizer, self._with_names(group))

        optimizer.add_param_group = types.MethodType(add_param_group, optimizer)  # type: ignore[method-assign]

    def _with_names(self, group: dict[str, Any]) -> dict[str, Any]:
        """torch refuses a nameless group beside named ones, and scripts that add one don't know."""
        params = group['params']
        group['params'] = params = [params] if isinstance(params, Tensor) else list(params)
        for item in params:
            name, param = item if isinstance(item, tuple) else (f'added.{len(self.added)}', item)
            if param not in self.tensors:
                self.added[param] = name
        if all(isinstance(item, Tensor) for item in params):
            group.setdefault('param_names', [self._name(param) for param in params])
        return group

    def _name(self, param: Tensor) -> str:
        return self.tensors[param].name if param in self.tensors else self.added[param]

    def _own_params(self, optimizer: Any) -> list[Tensor] | None:
        """Return the tensors, or None if DeepSpeed or the like has put its own in their place."""
        params = [param for group in optimizer.param_groups for param in group['params']]
        return params if all(p in self.tensors or p in self.added for p in params) else None

    def _shape(self, param: Tensor) -> tuple[int, ...]:
        known = self.tensors[param].shape if param in self.tensors else ()
        return known or tuple(param.shape)  # a lazy module had none when it was planned

    def _save(self, optimizer: Any, state_dict: dict[str, Any]) -> None:
        params = self._own_params(optimizer)
        if params is not None:
            state_dict[KEY] = dict(
                version=FORMAT_VERSION,
                optimizer=optimizer_class(optimizer).__name__,
                shapes={self._name(param): self._shape(param) for param in params},
                options=self.options,
                updates=self.clock.updates if self.clock.held else None,
            )

    def _load(self, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
        params = self._own_params(optimizer)
        if params is None:
            return None
        record = saved.get(KEY, {})
        check_version(record)
        check_same_optimizer(optimizer, record.get('optimizer'), saved)
        found, strangers = self._match(saved)
        self._check_shapes(params, found, record.get('shapes', {}))
        self._report_membership(params, found, strangers)
        own_groups = optimizer.param_groups
        report_changes(
            optimizer,
            [
                (self._name(p), found[p].group, g)
                for g in own_groups
                for p in g['params']
                if p in found
            ],
        )

        indices = iter(range(len(params)))
        groups = [{**g, 'params': [next(indices) for _ in g['params']]} for g in own_groups]
        # For each group, the saved groups of its own tensors; then the others, to fall back on.
        sources = [
            [*(found[p].group for p in group['params'] if p in found), *saved['param_groups']]
            for group in own_groups
        ]
        for group, candidates in zip(groups, sources):
            carry_counters(optimizer, group, candidates[0], record.get('options'))
        self._carry_progress(optimizer, groups, sources, saved)

        # A new tensor keeps what it has: Adagrad gives each some state from the start.
        states = [
            _completed(found[p].state, group) if p in found else optimizer.state.get(p)
            for group in own_groups
            for p in group['params']
        ]
        listed = {key for group in saved['param_groups'] for key in group['params']}
        state = {key: value for key, value in saved['state'].items() if key not in listed}
        state.update({index: value for index, value in enumerate(states) if value})
        return {**saved, 'state': state, 'param_groups': groups}

    def _match(self, saved: Mapping[str, Any]) -> tuple[dict[Tensor, _Saved], list[_Saved]]:
        """Return what is saved for the model's tensors, and for those that it does not have."""
        groups = saved['param_groups']
        listed = [_saved_names(group) for group in groups]
        if any(len(names) != len(group['params']) for names, group in zip(listed, groups)):
            listed = names_by_order(self.plan, saved)
        by_name = {name: param for param, tensor in self.tensors.items() for name in tensor.names}
        by_name.update({name: param for param, name in self.added.items()})
        found, strangers = {}, []
        for names, group in zip(listed, groups):
            for name, key in zip(names, group['params']):
                bare = '.'.join(part for part in name.split('.') if part not in TRANSPARENT)
                param = by_name.get(bare, by_name.get(bare.removeprefix('module.')))
                item = _Saved(name, saved['state'].get(key), group)
                if param is None:
                    strangers.append(item)
                else:
                    found[param] = item
        if not found:
            raise ConfigError(
                "The checkpoint's optimizer state is for another model: this one has none of "
                f'{some(item.name for item in strangers)}.'
            )
        return found, strangers

    def _check_shapes(
        self, params: list[Tensor], found: Mapping[Tensor, _Saved], shapes: Mapping[str, Any]
    ) -> None:
        for param in (p for p in params if p in found):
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
        self, params: list[Tensor], found: Mapping[Tensor, _Saved], strangers: list[_Saved]
    ) -> None:
        trained = set(params)
        dropped = [item for param, item in found.items() if param not in trained] + strangers
        if gained := sorted(self._name(param) for param in params if param not in found):
            warn(f'Resuming: these tensors start with new optimizer state: {some(gained, 20)}.')
        if lost := sorted(item.name for item in dropped if item.state):
            warn(f'Resuming: these are no longer trained, and lose their state: {some(lost, 20)}.')

    def _carry_progress(
        self, optimizer: Any, groups: list[dict], sources: list[list], saved: Mapping
    ) -> None:
        wrapper = self.wrapper()
        if wrapper is not None and self.stand_in is not None:
            theirs = (
                []
                if wrapper.base_param_settings is self.stand_in
                else [wrapper.base_param_settings]
            )
            groups, sources = [*groups, self.stand_in], [*sources, theirs + saved['param_groups']]
        progress = Progress(sources, saved, saved.get(KEY, {}).get('updates'))
        progress.apply(groups, self.clock)
        if wrapper is None:
            return
        # The wrapper has just put the saved stand-in group in the place of the config's.
        wrapper.base_param_settings = self.stand_in
        before_first_use(wrapper, functools.partial(progress.finish, self.clock), first=True)
        if not self.has_loaded:
            optimizer.register_step_pre_hook(self._before_step)
        self.has_loaded = True

    def _before_step(self, *_: Any) -> None:
        """Finish loading for a loop that calls neither the wrapper's get_lr nor its backward."""
        if (wrapper := self.wrapper()) is not None:
            fire_first_use(wrapper)
