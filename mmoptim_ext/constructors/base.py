"""From a config to an optimizer wrapper, by way of a plan."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from mmengine.dist import is_main_process
from mmengine.optim import BaseOptimWrapper, DefaultOptimWrapperConstructor, OptimWrapperDict
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS
from torch import nn

from ..checks import ConfigError, flag, nearest, number, read_numbers, some, suggest, unknown
from ..grouping.adopt import WatchedKeys, plan_from_groups, reconcile
from ..grouping.effects import Rule
from ..grouping.paramwise import PARAMWISE_KEYS, Paramwise
from ..grouping.plan import Base, Entry, Plan, make_plan, require_true_shapes
from ..grouping.rules.stock import is_mmcv_dcn
from ..grouping.summary import summarize
from ..grouping.tensors import children, join, list_tensors, modules_by_path, shard_groups, unwrap
from ..logs import log, warn
from ..optimizers.arguments import OptimizerSpec, check_clipping
from ..optimizers.master_weights import MasterWeights
from ..optimizers.traits import StockEngine
from ..registry import lookup, register
from ..saved_state.by_name import StateByName
from ..saved_state.group_values import GroupValues
from ..update.clipping import Clipping
from ..update.controller import Controller
from ..update.engines import STOCK_WRAPPERS
from ..update.freezing import Freezing
from ..update.guard import Guard, guard_settings
from ..update.kernel import speed_up, stepper_of
from ..update.modes import Modes, has_modes
from ..update.release import Release


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class GroupedOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """The stock constructor's values in as few groups as possible, and the base of all recipes.

    A recipe overrides `default_rules`, and may set the class attributes below. Overriding
    `add_params` works as it does in MMEngine.

    Args:
        optim_wrapper_cfg: The wrapper's config with its `optimizer`, or one such for each child.
        paramwise_cfg: Rules and factors; docs/keys.md lists the keys.
    """

    #: Values for `paramwise_cfg` keys that the config leaves out.
    paramwise_defaults: Mapping[str, Any] = {}
    #: What an absent `weight_decay` means. None: the optimizer's own default.
    default_weight_decay: float | None = None

    paramwise_cfg: dict
    base_lr: Any
    base_wd: Any
    # With several optimizers each sees one child, but freezing must reach the DDP around all.
    _whole_model: nn.Module | None = None

    def __init__(self, optim_wrapper_cfg: dict, paramwise_cfg: dict | None = None) -> None:
        for key, value in (('optim_wrapper', optim_wrapper_cfg), ('paramwise_cfg', paramwise_cfg)):
            if not isinstance(value, dict | None):
                raise TypeError(f'{key} must be a dict, not {value!r}.')
        self._members = self._member_constructors(optim_wrapper_cfg, paramwise_cfg)
        if not self._members:
            super().__init__(read_numbers(optim_wrapper_cfg), paramwise_cfg)

    def _member_constructors(self, cfg: dict, paramwise_cfg: dict | None) -> dict[str, Any]:
        """With no `optimizer`, each key names a child of the model and holds its own config."""
        if 'optimizer' in cfg:
            return {}
        members = {}
        for name, member in cfg.items():
            if not (isinstance(member, Mapping) and 'optimizer' in member):
                raise ConfigError(
                    f"optim_wrapper needs an 'optimizer', but has {name!r}. For several "
                    'optimizers, give each child of the model a dict with its own.'
                )
            member = dict(member)
            cls = lookup(OPTIM_WRAPPER_CONSTRUCTORS, member.pop('constructor', type(self)))
            own_paramwise = member.pop('paramwise_cfg', paramwise_cfg)
            members[name] = cls(member, own_paramwise)
        if not members:
            raise ConfigError("optim_wrapper needs an 'optimizer'.")
        return members

    def _validate_cfg(self) -> None:
        """Replaces MMEngine's checks, which it runs at the end of `__init__`."""
        if not isinstance(self.optimizer_cfg, Mapping):
            raise ConfigError(f'optim_wrapper.optimizer must be a dict: {self.optimizer_cfg!r}.')
        spec = OptimizerSpec(self.optimizer_cfg)
        if self.base_lr is None and 'lr' not in self.optimizer_cfg:
            self.base_lr = spec.defaults.get('lr')
        if isinstance(self.base_lr, int | float | str):
            self.base_lr = number('optimizer.lr', self.base_lr)
        if self.base_wd is None and 'weight_decay' in spec.defaults:
            default = self.default_weight_decay
            self.base_wd = spec.defaults['weight_decay'] if default is None else default
        if self.base_wd is not None:
            self.base_wd = number('optimizer.weight_decay', self.base_wd)
        # This finds its mistakes now. `plan` reads it afresh, in case a subclass has edited it.
        self._has_layer_decay = self._paramwise(spec).has_layer_decay

    def default_rules(self) -> list[Rule]:
        """Return the rules that make the recipe. The config's come after them."""
        return []

    @property
    def _has_own_add_params(self) -> bool:
        return type(self).add_params is not GroupedOptimWrapperConstructor.add_params

    def _paramwise(self, spec: OptimizerSpec) -> Paramwise:
        cfg = {**self.paramwise_defaults, **self.paramwise_cfg}
        if self._has_own_add_params:  # it may read keys of its own, and give `depths` any meaning
            cfg = {key: cfg[key] for key in cfg if key in PARAMWISE_KEYS and key != 'depths'}
        return Paramwise(cfg, spec.option_names)

    def _plan_by_rules(self, model: nn.Module) -> Plan:
        spec = OptimizerSpec(self.optimizer_cfg)
        base = Base(self.base_lr, self.base_wd, spec.defaults | spec.arguments)
        defaults = [*spec.default_rules(), *self.default_rules()]
        paramwise = self._paramwise(spec)
        plan = make_plan(model, [*defaults, *paramwise.rules], base)
        if defaults or paramwise.cfg.keys() - {'strict', 'bypass_duplicate'}:
            require_true_shapes(plan)
        for first, *_ in plan.groups():
            rules = some(effect.source.label for effect in first.effects if effect.options)
            spec.check_options(first.options, rules)
        plan.warnings = list(dict.fromkeys([*paramwise.warnings, *plan.warnings]))
        return plan

    def plan(self, model: nn.Module) -> Plan:
        """Say what each tensor would get, and why. The model is not changed."""
        plan = self._plan_by_rules(model)
        if self._has_own_add_params:
            plan = self._plan_by_add_params(model, plan)
        if plan.warnings and {**self.paramwise_defaults, **self.paramwise_cfg}.get('strict'):
            raise ConfigError('With strict=True these are errors: ' + ' '.join(plan.warnings))
        return plan

    def _plan_by_add_params(self, model: nn.Module, plan: Plan) -> Plan:
        """Run a subclass's `add_params`. Its calls of `super()` add the groups of `plan`."""
        self._not_added = not_added = {id(entry.tensor.param): entry for entry in plan.entries}
        groups: list[dict] = []
        cfg = self.paramwise_cfg
        self.paramwise_cfg = watched = WatchedKeys(cfg)
        try:
            self.add_params(groups, unwrap(model))
        finally:
            self.paramwise_cfg = cfg
            del self._not_added
        author = f'{type(self).__name__}.add_params'
        adopted = plan_from_groups((e.tensor for e in plan.entries), groups, plan.base, author)
        # We cannot see which keys its own __init__ reads, so then warn only of likely typos.
        has_init = type(self).__init__ is not GroupedOptimWrapperConstructor.__init__
        known = {*PARAMWISE_KEYS, *watched.read}
        for key in watched.unread():
            if key not in known and (not has_init or nearest(key, known, cutoff=0.8)):
                plan.warnings.append(f'{author} does not read {key!r}.{suggest(key, known)}')
        read = cfg.keys() - {'rules'} if has_init else watched.read
        return reconcile(adopted, plan, not_added, read, author)

    def add_params(
        self, params: list[dict], module: nn.Module, prefix: str = '', is_dcn_module: Any = None
    ) -> None:
        """Append a group for each planned tensor, and recurse, as MMEngine's method does.

        This is here for subclasses that override it. Equal groups are merged afterwards.
        """
        if not hasattr(self, '_not_added'):  # called directly, so `module` is the whole model
            entries = self._plan_by_rules(module).entries
            params.extend(_own_group(entry) for entry in entries if not entry.frozen)
            return
        for param in module.parameters(recurse=False):
            entry = self._not_added.pop(id(param), None)  # a tied tensor is added once
            if entry is not None and not entry.frozen:
                params.append(_own_group(entry))
        is_dcn = is_mmcv_dcn(module)
        for name, child in children(module):
            self.add_params(params, child, prefix=join(prefix, name), is_dcn_module=is_dcn)

    def _build_members(self, model: nn.Module) -> OptimWrapperDict:
        modules = modules_by_path(model)
        tensors = list_tensors(model)  # first, as only the whole model shows FSDP1's shapes
        if missing := [name for name in self._members if name not in modules]:
            choices = dict(children(unwrap(model)))
            raise unknown('child of the model in optim_wrapper:', missing[0], choices)
        wrappers = {}
        for name, constructor in self._members.items():
            constructor._whole_model = model
            wrappers[name] = constructor(modules[name])
        covered = {id(param) for name in wrappers for param in modules[name].parameters()}
        trainable = (tensor for tensor in tensors if tensor.param.requires_grad)
        if idle := [tensor.name for tensor in trainable if id(tensor.param) not in covered]:
            warn(f'No optimizer has {some(idle)}, so they will not train.')
        return OptimWrapperDict(**wrappers)

    def __call__(self, model: nn.Module) -> BaseOptimWrapper:
        if self._members:
            return self._build_members(model)
        plan = self.plan(model)
        whole = model if self._whole_model is None else self._whole_model
        values = dict(lr=self.base_lr, weight_decay=self.base_wd)
        resolved = {key: value for key, value in values.items() if value is not None}
        optimizer = OptimizerSpec(self.optimizer_cfg).build(plan.param_groups(), **resolved)
        speed_up(optimizer)
        # OptimWrapper pops keys from its `clip_grad`, so it gets a copy.
        wrapper_cfg = {'type': 'OptimWrapper', **read_numbers(self.optim_wrapper_cfg)}
        guarding = guard_settings(wrapper_cfg.pop('skip_bad_updates', None))
        has_masters = flag('master_weights', wrapper_cfg.pop('master_weights', True))
        wrapper = OPTIM_WRAPPERS.build(wrapper_cfg, default_args={'optimizer': optimizer})
        check_clipping(wrapper)
        wrapper.plan = plan
        if stepper := stepper_of(optimizer):
            stepper.shard_groups = shard_groups(whole)
        controller = Controller.of(wrapper)
        if has_modes(optimizer):  # first, as it changes the groups
            controller.add(Modes(optimizer))
        plan.memory = controller.add(MasterWeights(self.optimizer_cfg, has_masters)).cost()
        names = controller.add(StateByName(plan))
        written = {*self.optimizer_cfg, *(key for entry in plan.entries for key in entry.options)}
        controller.add(GroupValues(names, written))
        clipping = controller.add(Clipping(whole))
        if isinstance(wrapper, tuple(STOCK_WRAPPERS)):  # their engines hide the gradients
            controller.add(StockEngine(self.optimizer_cfg))
        elif guarding is not None:
            controller.add(Guard(model, plan, clipping, **guarding))
        if any(entry.frozen_by_model for entry in plan.entries):
            plan_again = partial(self.plan, unwrap(model)) if self._has_own_add_params else None
            controller.add(Release(whole, plan, plan_again))
        # Last, so that a mistake in the config leaves the model as it was.
        controller.add(Freezing(whole, plan))
        if is_main_process():
            for message in plan.warnings:
                warn(message)
            log(f'{type(self).__name__}: {summarize(plan)}')
        return wrapper


def _own_group(entry: Entry) -> dict[str, Any]:
    # No factors: they would be stale once a subclass has changed the values.
    settings = {k: v for k, v in entry.settings().items() if not k.endswith('_scale')}
    return {'params': [entry.tensor.param], **copy.deepcopy(settings)}
