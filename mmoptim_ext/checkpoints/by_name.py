"""Makes an optimizer's saved state follow tensor names, where torch goes by position."""

import functools
import types
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..checks import ConfigError, some
from ..grouping.plan import Plan
from ..grouping.tensors import TRANSPARENT
from ..wrappers import accumulation, before_first_use, fire_first_use, warn
from .group_values import (
    carry_counters,
    carry_schedule,
    check_same_optimizer,
    refit_schedulers,
    report_changes,
)
from .nameless import misshapen, names_by_order

KEY = 'mmoptim_ext'
FORMAT_VERSION = 1


def check_version(record: Mapping[str, Any]) -> None:
    if record.get('version', FORMAT_VERSION) > FORMAT_VERSION:
        raise ConfigError(
            f'The checkpoint has format {record["version"]}, and this mmoptim_ext reads up to '
            f'{FORMAT_VERSION}. Upgrade it to resume.'
        )


def _kind(optimizer: Any) -> str:
    return type(getattr(optimizer, 'local', optimizer)).__name__  # ZeRO saves as its inner one


def _saved_names(group: Mapping[str, Any]) -> list[str] | None:
    names = [group['param_name']] if 'param_name' in group else group.get('param_names')
    return names if names is not None and len(names) == len(group['params']) else None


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
        self.tensors = {entry.tensor.param: entry.tensor for entry in plan.entries}
        self.options = sorted({key for entry in plan.entries for key in entry.settings()})
        self.added: dict[Tensor, str] = {}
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
                optimizer=_kind(optimizer),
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
        check_same_optimizer(optimizer, _kind(optimizer), record.get('optimizer'), saved)
        found = self._match(saved)
        self._check_shapes(params, found, saved['state'], record.get('shapes', {}))
        self._report_membership(params, found, saved['state'])

        state = {}
        for index, param in enumerate(params):
            if param in found and found[param][1] in saved['state']:
                state[index] = saved['state'][found[param][1]]
            elif param not in found and optimizer.state.get(param):  # Adagrad starts with some
                state[index] = optimizer.state[param]
        listed = {key for group in saved['param_groups'] for key in group['params']}
        state.update(
            {k: v for k, v in saved['state'].items() if isinstance(k, str) and k not in listed}
        )

        # For each group: the saved groups of its tensors, then the rest, to fall back on.
        sources = [
            list({id(found[p][2]): found[p][2] for p in group['params'] if p in found}.values())
            for group in optimizer.param_groups
        ]
        pairs = [
            (self._name(p), found[p][2], group)
            for group in optimizer.param_groups
            for p in group['params']
            if p in found
        ]
        report_changes(optimizer, pairs)
        indices = iter(range(len(params)))
        groups = [
            {**g, 'params': [next(indices) for _ in g['params']]} for g in optimizer.param_groups
        ]
        for group, own in zip(groups, sources):
            carry_counters(optimizer, group, own or saved['param_groups'], record.get('options'))
        self._carry_progress(optimizer, groups, sources, saved)
        return {**saved, 'state': state, 'param_groups': groups}

    def _match(self, saved: Mapping[str, Any]) -> dict[Tensor, tuple[str, Any, dict]]:
        """Return the saved name, state key and group of each tensor that the checkpoint knows."""
        groups = saved['param_groups']
        listed = [_saved_names(group) for group in groups]
        if any(names is None and group['params'] for names, group in zip(listed, groups)):
            listed = list(names_by_order(self.plan, saved))
        by_name = {name: t.param for t in self.tensors.values() for name in t.names}
        by_name.update({name: param for param, name in self.added.items()})
        found, self._unknown = {}, []
        for names, group in zip(listed, groups):
            for name, key in zip(names or (), group['params']):
                bare = '.'.join(part for part in name.split('.') if part not in TRANSPARENT)
                param = by_name.get(bare, by_name.get(bare.removeprefix('module.')))
                if param is not None:
                    found[param] = name, key, group
                elif key in saved['state']:
                    self._unknown.append(name)
        if not found:
            raise ConfigError(
                "The checkpoint's optimizer state is for another model: this one has none of "
                f'{some(name for names in listed for name in names or ())}.'
            )
        return found

    def _check_shapes(
        self, params: list[Tensor], found: Mapping, state: Mapping, shapes: Mapping[str, Any]
    ) -> None:
        for param in (p for p in params if p in found):
            name, key, _ = found[param]
            now = self._shape(param)
            before = shapes.get(name) or misshapen(state.get(key, {}), now, tuple(param.shape))
            if before is not None and tuple(before) != now:
                raise ConfigError(
                    f'{name} has the shape {tuple(before)} in the checkpoint and {now} in the '
                    'model, so its optimizer state cannot be resumed. To start afresh from the '
                    'weights, use load_from without resume.'
                )

    def _report_membership(self, params: list[Tensor], found: Mapping, state: Mapping) -> None:
        trained = set(params)
        gained = [self._name(param) for param in params if param not in found]
        lost = [name for p, (name, key, _) in found.items() if p not in trained and key in state]
        if gained:
            warn(f'Resuming: these tensors start with new optimizer state: {some(gained, 20)}.')
        if lost := lost + self._unknown:
            warn(f'Resuming: these are no longer trained, and lose their state: {some(lost, 20)}.')

    def _carry_progress(
        self, optimizer: Any, groups: list[dict], sources: list[list[dict]], saved: Mapping
    ) -> None:
        """Carry over how far schedules have come, now and again once all schedulers are built."""
        updates = saved.get(KEY, {}).get('updates')
        steps = (s.get('step', 0) for s in saved['state'].values() if isinstance(s, dict))
        self.clock.updates = int(max(map(float, steps), default=0)) if updates is None else updates
        sources = [own + saved['param_groups'][:64] for own in sources]
        wrapper = self.wrapper()
        if self.stand_in is not None and wrapper is not None:
            # The wrapper has already put the saved stand-in in the place of the config's.
            theirs = wrapper.base_param_settings
            sources.append([theirs] * (theirs is not self.stand_in) + saved['param_groups'])
            groups = [*groups, self.stand_in]
        for group, candidates in zip(groups, sources):
            carry_schedule(group, candidates)
        if wrapper is None:
            return
        if hasattr(wrapper, 'base_param_settings'):
            wrapper.base_param_settings = self.stand_in
        late = [not any(key.startswith('initial_') for key in group) for group in groups]
        finish = functools.partial(self._finish, sources, late, updates is None)
        before_first_use(wrapper, finish, first=True)

        def on_step(*_: Any) -> None:  # for a loop that calls neither get_lr nor backward
            if (wrapper := self.wrapper()) is not None:
                fire_first_use(wrapper)

        if not hasattr(self, '_step_hook'):
            self._step_hook = optimizer.register_step_pre_hook(on_step)

    def _finish(self, sources: list, late: list[bool], count_unknown: bool, wrapper: Any) -> None:
        for group, candidates, is_late in zip(wrapper.param_groups, sources, late):
            if is_late:  # runner.resume() builds the schedulers after it loads the optimizer
                carry_schedule(group, candidates)
        refit_schedulers(wrapper)
        if count_unknown:  # SGD keeps no step, but the Runner has told the wrapper the iteration
            done = getattr(wrapper, 'inner_count', 0) // accumulation(wrapper)
            self.clock.updates = max(self.clock.updates, done)
