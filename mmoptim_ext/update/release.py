"""Trains the tensors that a model had frozen, from the moment that a hook releases them."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from mmengine.dist import all_reduce, all_reduce_params
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..checks import ConfigError, some
from ..grouping.groups import params_of, settings_of
from ..grouping.plan import Entry, Plan
from ..logs import log
from .engines import engine_of
from .part import Part

# The start values that schedulers keep in a group, in proportion to its lr or its decay.
_STARTS = {'lr': ('initial_lr', 'max_lr', 'min_lr'), 'weight_decay': ('initial_weight_decay',)}


class Release(Part):
    """Adds released tensors to the optimizer, in new groups with their planned values.

    A new group starts where the schedule has reached. After that, schedulers and hooks set it.

    Args:
        model: The whole model, inside its DDP wrapper if it has one.
        plan: The plan that the optimizer was built from.
        plan_again: Makes a new plan, if `plan` has no values for frozen tensors.
    """

    name = 'release'

    def __init__(self, model: nn.Module, plan: Plan, plan_again: Callable[[], Plan] | None) -> None:
        self.plan, self.plan_again = plan, plan_again
        self.waiting = {e.name: e.tensor.param for e in plan.entries if e.frozen_by_model}
        self.built = [group[0] for group in plan.groups()]  # an entry for each original group
        self.added: dict[int, list[Entry]] = {}  # by the group's index
        ddps = (vars(m) for m in model.modules() if isinstance(m, DistributedDataParallel))
        self.ranks = next((ddp['process_group'] for ddp in ddps if 'process_group' in ddp), None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict(ranks=None)  # a process group cannot be copied

    def before_backward(self, loss: Tensor | None = None) -> None:
        if names := [name for name, param in self.waiting.items() if param.requires_grad]:
            added = self._add(names)
            planned = [dict(group) for group, _ in added]
            self.controller.start()  # records the config's values, and lets our schedulers set them
            for (group, present), before in zip(added, planned):
                group.update({key: present[key] for key in present if group[key] is before[key]})

    def _add(self, names: list[str]) -> list[tuple[dict, dict]]:
        """Add the groups. Return each with its values at the present step of the schedule."""
        if engine := engine_of(self.controller.wrapper):
            raise ConfigError(
                f'{some(names)} had requires_grad=False when {engine} started, so it cannot train '
                'them. Release them in a second run, from the weights of this one.'
            )
        optimizer, own = self.controller.optimizer, set(self.controller.params())
        params = {self.waiting.pop(name) for name in names} - own  # a hook may have added some
        plan = self.plan_again() if self.plan_again else self.plan
        entries = [e for e in plan.entries if e.tensor.param in params]
        entries = [replace(e, frozen=e.frozen and not e.frozen_by_model) for e in entries]
        released = Plan(plan.base, entries)
        added = []
        for members, group in zip(released.groups(), released.param_groups()):
            present = self._imitate(group, members[0])
            self.added[len(optimizer.param_groups)] = members
            optimizer.add_param_group(group)
            added.append((optimizer.param_groups[-1], present))
            log(f'Released tensors join the optimizer: {some(group["param_names"])}.')
        return added

    def _imitate(self, group: dict[str, Any], entry: Entry) -> dict[str, Any]:
        """Give `group` the state of the most similar original group. Return its present values."""

        def distance(pair: tuple[Entry, dict]) -> tuple:
            other = pair[0]  # one with no lr or no decay cannot show how far those have moved
            is_blind = not other.lr, bool(entry.weight_decay and not other.weight_decay)
            differs = other.group != entry.group, other.options != entry.options
            return is_blind, differs, abs(other.lr_scale - entry.lr_scale)

        other, leader = min(zip(self.built, self.controller.optimizer.param_groups), key=distance)
        for key in settings_of(leader).keys() - other.settings().keys() - group.keys():
            group[key] = copy.deepcopy(leader[key])
        present = {key: leader[key] for key in entry.options if other.options == entry.options}
        for name, starts in _STARTS.items():
            own, theirs = getattr(entry, name), getattr(other, name)
            for key in leader.keys() & {name, *starts}:
                value = leader[key] * (own / theirs) if theirs else own
                (present if key == name else group)[key] = value
        return present

    def before_update(self) -> None:
        self.before_backward()  # a script may have run the backward pass itself
        # timm's schedulers do not register, and set only the groups that they saw at the start.
        groups = self.controller.optimizer.param_groups
        if 'initial_lr' in groups[0] and not self.controller.schedulers():
            for index, members in self.added.items():
                groups[index]['lr'] = self._imitate(dict(groups[index]), members[0])['lr']
        self.after_closure()

    def after_closure(self) -> None:
        """Average the new gradients over the ranks. DDP knows only its original tensors."""
        if self.ranks is None or not self.added:
            return
        params = params_of(self.controller.optimizer.param_groups[index] for index in self.added)
        used = torch.tensor([int(p.grad is not None) for p in params], device=params[0].device)
        all_reduce(used, group=self.ranks)
        params = [param for param, count in zip(params, used.tolist()) if count]
        for param in params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
        all_reduce_params([p.grad for p in params], bucket_size_mb=32, op='mean', group=self.ranks)

    def state_dict(self) -> dict[str, Any]:
        """For each new group, save the `requires_grad` of its tensors by name."""
        groups = [{e.name: e.tensor.param.requires_grad for e in g} for g in self.added.values()]
        return dict(groups=groups) if groups else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Release the same tensors, since a hook that acts in one epoch will not act again."""
        for flags in state.get('groups', ()):
            params = {name: self.waiting[name] for name in flags if name in self.waiting}
            for param in params.values():
                param.requires_grad_(True)
            self._add(list(params))
            for name, param in params.items():
                param.requires_grad_(flags[name])
