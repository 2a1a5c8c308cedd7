"""Builds a config's model and optimizer, and reads the plan off them."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from mmengine import registry
from mmengine.config import Config, ConfigDict
from mmengine.hooks import ParamSchedulerHook
from mmengine.optim import BaseOptimWrapper, DefaultOptimWrapperConstructor
from torch import nn

from ...checks import ConfigError, as_list, some
from ...compat.wrappers import accumulation
from ...constructors.base import GroupedOptimWrapperConstructor
from ...grouping.adopt import WatchedKeys, plan_from_groups
from ...grouping.plan import Base, Plan
from ...grouping.rules.yolo import check_bias_warmup
from ...grouping.tensors import TensorInfo, list_tensors
from ...registry import find, full_name, lookup, namesakes
from ...update.wrappers import named_wrappers, real_groups
from . import schedule
from .averaging import check_averages
from .explanation import Explanation, Member
from .foreign import add_reasons
from .phrases import fold
from .stand_ins import for_cpu, may_need_weights, without_weights

_TABLE_OR_TOKEN = re.compile(
    r'pos(ition|itional)?_emb|rel(ative)?_pos|class_embedding|(cls|mask|dist|reg|register)_token'
)


def _build_model(cfg: Config) -> nn.Module:
    model_cfg = copy.deepcopy(cfg.model)
    if cfg.get('data_preprocessor') is not None:  # as the Runner does
        model_cfg.setdefault('data_preprocessor', cfg.data_preprocessor)
    return registry.MODELS.build(model_cfg)


def _read_member(
    cfg: Config, name: str, wrapper: BaseOptimWrapper, tensors: list[TensorInfo], author: str
) -> Member:
    defaults, groups = dict(wrapper.optimizer.defaults), real_groups(wrapper)
    if isinstance(plan := getattr(wrapper, 'plan', None), Plan):
        # A member of an OptimWrapperDict saw one child only. Show the whole model's names.
        by_param = {tensor.param: tensor for tensor in tensors}
        for entry in plan.entries:
            entry.tensor = by_param.get(entry.tensor.param, entry.tensor)
    else:
        base = Base(defaults.get('lr'), defaults.get('weight_decay'), defaults)
        plan = plan_from_groups(tensors, groups, base, author)
        plan.entries = [entry for entry in plan.entries if not entry.frozen]
    strategy = cfg.get('strategy')  # DeepSpeed accumulates in its engine
    steps = strategy.get('gradient_accumulation_steps') if isinstance(strategy, Mapping) else None
    optimizer = type(wrapper.optimizer).__name__
    return Member(name, plan, optimizer, defaults, steps or accumulation(wrapper), len(groups))


def _add_untrained(members: list[Member], tensors: list[TensorInfo], author: str) -> list[str]:
    """List every tensor that will not train as frozen. Return a warning if some were forgotten."""
    planned = {entry.tensor for member in members for entry in member.plan.entries}
    rest = [tensor for tensor in tensors if tensor not in planned]
    forgotten = [tensor.name for tensor in rest if tensor.param.requires_grad]
    last = members[-1].plan
    last.entries += plan_from_groups(rest, [], last.base, author).entries
    order = {tensor: index for index, tensor in enumerate(tensors)}
    for member in members:
        member.plan.entries.sort(key=lambda entry: order.get(entry.tensor, len(order)))
        for entry in member.plan.entries:
            entry.frozen |= not entry.tensor.param.requires_grad
    # With several optimizers, leaving out an EMA copy is usual.
    if forgotten and len(members) == 1:
        return [f'{author} leaves {some(forgotten)} out of the optimizer: they will not train.']
    return []


def _run_constructor(cfg: Config, model: nn.Module) -> tuple[str, list[Member], list[str]]:
    """Run the config's constructor. Return its full name, its optimizers, and warnings."""
    wrapper_cfg = for_cpu(copy.deepcopy(cfg.optim_wrapper))
    named = wrapper_cfg.pop('constructor', 'DefaultOptimWrapperConstructor')
    cls = lookup(registry.OPTIM_WRAPPER_CONSTRUCTORS, named)
    author, paramwise_cfg = cls.__name__, wrapper_cfg.pop('paramwise_cfg', None)
    is_ours = isinstance(cls, type) and issubclass(cls, GroupedOptimWrapperConstructor)
    # Other constructors ignore unknown keys without a word, so we record the keys that they read.
    is_watched = isinstance(paramwise_cfg, Mapping) and not is_ours
    watched = WatchedKeys(paramwise_cfg if is_watched else {})
    constructor = cls(
        optim_wrapper_cfg=copy.deepcopy(wrapper_cfg), paramwise_cfg=watched or paramwise_cfg
    )
    if type(constructor).__init__ is DefaultOptimWrapperConstructor.__init__:
        watched.read.clear()  # it has read `custom_keys` only to check its type

    tensors = list_tensors(model)
    flags = [tensor.param.requires_grad for tensor in tensors]
    wrappers = named_wrappers(constructor(model))
    if is_ours:  # undo `freeze=True`, so that the rule is given as the reason
        for tensor, flag in zip(tensors, flags):
            tensor.param.requires_grad_(flag)

    def build_again(changes: Mapping[str, Any]) -> BaseOptimWrapper:
        changed = ConfigDict({**paramwise_cfg, **changes})
        arguments = dict(optim_wrapper_cfg=wrapper_cfg, paramwise_cfg=changed)
        return cls(**copy.deepcopy(arguments))(model)

    members = [_read_member(cfg, name, wrappers[name], tensors, author) for name in wrappers]
    warnings = [message for member in members for message in member.plan.warnings]
    for wrapper in wrappers.values():
        warnings += check_bias_warmup(_hook_cfgs(cfg), model, wrapper)
    if foreign := [member for member in members if not hasattr(wrappers[member.name], 'plan')]:
        warnings += add_reasons(foreign, model, watched, build_again, author)
    model.train()  # many backbones act on `frozen_stages` only now
    return full_name(cls), members, warnings + _add_untrained(members, tensors, author)


def _hook_cfgs(cfg: Config) -> list[dict[str, Any]]:
    """Return the config's default and custom hooks, and the scheduler hook that a Runner adds."""
    default = {'param_scheduler': dict(type=ParamSchedulerHook), **(cfg.get('default_hooks') or {})}
    hooks = [*default.values(), *as_list(cfg.get('custom_hooks'))]
    return [hook for hook in hooks if isinstance(hook, dict)]


def _scheduler_cfgs(cfg: Config, name: str) -> list[dict[str, Any]]:
    """Return the entries of `param_scheduler` that apply to the optimizer of this name."""
    cfgs: Any = cfg.get('param_scheduler') or []
    if isinstance(cfgs, Mapping) and 'type' not in cfgs:
        if name not in cfgs:
            raise ConfigError(f"param_scheduler needs a 'type', or an entry for {name!r}.")
        cfgs = cfgs[name]
    return as_list(cfgs)


def _with_classes(root: registry.Registry, cfgs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replace each `type` by its class now, as the other config of a diff may reuse the name."""
    for cfg in cfgs:
        cfg['type'] = find(root, cfg.get('type'), cfg.get('_scope_')) or cfg.get('type')
    return [{key: cfg[key] for key in cfg if key not in ('priority', '_scope_')} for cfg in cfgs]


def explain(cfg: Config, path: str, iters_per_epoch: int | None = None) -> Explanation:
    """Work out what a config does to each tensor. No data set is built, and nothing is trained."""
    for key in ('model', 'optim_wrapper'):
        if not isinstance(cfg.get(key), Mapping):
            raise ConfigError(f'{path} has no `{key}`, so there is nothing to explain.')
    notes = []
    with registry.DefaultScope.overwrite_default_scope(cfg.get('default_scope', 'mmengine')):
        try:
            model = without_weights(lambda: _build_model(cfg))
            author, members, warnings = _run_constructor(cfg, model)
        except Exception as error:
            if not may_need_weights(error):
                raise
            model = _build_model(cfg)
            author, members, warnings = _run_constructor(cfg, model)
            notes.append('The model does not build on the meta device, so it was given weights.')
        warnings += namesakes(cfg)
        for member in members:
            cfgs = _scheduler_cfgs(cfg, member.name)
            member.schedulers = _with_classes(registry.PARAM_SCHEDULERS, cfgs)
        hooks = _with_classes(registry.HOOKS, _hook_cfgs(cfg))
        hooks = [hook for hook in hooks if isinstance(hook['type'], type)]
        explanation = Explanation(path, cfg, author, members, hooks, iters_per_epoch, notes)
        explanation.warnings += warnings + schedule.check(explanation)
        check_averages(explanation, model)
    if base_size := explanation.auto_scale_lr:
        notes.append(
            'auto_scale_lr is on: training multiplies each lr shown here by the total batch size '
            f'over {base_size}.'
        )
    return explanation


def decayed_tables(explanation: Explanation) -> list[str]:
    """Return a note on position tables and tokens with weight decay: many recipes spare them."""
    decayed = [e.name for _, e in explanation.tensors() if e.weight_decay and not e.frozen]
    tables = some(fold(filter(_TABLE_OR_TOKEN.search, decayed)))
    return [f'These position tables or tokens get weight decay: {tables}.'] if tables else []
