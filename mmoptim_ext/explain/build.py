"""Builds a config's model and optimizer, and reads the plan off them."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.registry import MODELS, OPTIM_WRAPPER_CONSTRUCTORS, DefaultScope
from torch import nn

from ..checks import ConfigError, some, walk
from ..compat.wrappers import accumulation
from ..constructors.base import GroupedOptimWrapperConstructor
from ..grouping.adopt import plan_from_groups
from ..grouping.effects import Effect
from ..grouping.plan import Base, Plan, make_entry
from ..grouping.rules.yolo import check_bias_warmup
from ..grouping.tensors import TensorInfo, list_tensors
from ..registry import OURS, full_name, lookup, namesakes
from ..runtime.wrappers import named_wrappers, real_groups
from . import schedule
from .explanation import Explanation, Part
from .fold import fold
from .foreign import WatchedKeys, add_reasons
from .meta import wants_weights, without_weights
from .stand_ins import for_cpu

_TABLE_OR_TOKEN = re.compile(
    r'pos(ition|itional)?_emb|rel(ative)?_pos|class_embedding|(cls|mask|dist|reg|register)_token'
)


def _build_model(cfg: Config) -> nn.Module:
    model_cfg = copy.deepcopy(cfg.model)
    if cfg.get('data_preprocessor') is not None:  # as the Runner does
        model_cfg.setdefault('data_preprocessor', cfg.data_preprocessor)
    return MODELS.build(model_cfg)


def _read_part(name: str, wrapper: Any, tensors: list[TensorInfo], author: str) -> Part:
    optimizer = wrapper.optimizer
    if isinstance(getattr(wrapper, 'plan', None), Plan):
        # A member of an OptimWrapperDict knows its tensors by the child's names.
        whole = {id(tensor.param): tensor for tensor in tensors}
        entries = [
            dataclasses.replace(entry, tensor=whole.get(id(entry.tensor.param), entry.tensor))
            for entry in wrapper.plan.entries
        ]
        plan = dataclasses.replace(wrapper.plan, entries=entries)
    else:
        defaults = optimizer.defaults
        base = Base(defaults.get('lr'), defaults.get('weight_decay'), defaults)
        plan = plan_from_groups(tensors, real_groups(wrapper), base, author)
        plan.entries = [entry for entry in plan.entries if not entry.frozen]
    return Part(
        name=name,
        plan=plan,
        optimizer=type(optimizer).__name__,
        defaults=dict(optimizer.defaults),
        accumulation=accumulation(wrapper),
        groups_built=len(real_groups(wrapper)),
    )


def _add_the_rest(parts: list[Part], tensors: list[TensorInfo], author: str) -> list[str]:
    """Mark all that will not train as frozen, whether or not an optimizer holds it."""
    planned = {entry.tensor for part in parts for entry in part.plan.entries}
    rest = [tensor for tensor in tensors if tensor not in planned]
    forgotten = [tensor.name for tensor in rest if tensor.param.requires_grad]
    left_out = Effect(reason=f'left out by {author}', freeze=True)
    last = parts[-1].plan
    last.entries += [
        make_entry(t, [left_out] * t.param.requires_grad, last.base, frozen=True) for t in rest
    ]
    order = {tensor: index for index, tensor in enumerate(tensors)}
    for part in parts:
        part.plan.entries.sort(key=lambda entry: order.get(entry.tensor, len(order)))
        for entry in part.plan.entries:
            entry.frozen |= not entry.tensor.param.requires_grad
    # With several optimizers, leaving out an EMA copy is usual.
    if forgotten and len(parts) == 1:
        return [f'{author} leaves {some(forgotten)} out of the optimizer: they will not train.']
    return []


def _read(cfg: Config, on_meta: bool) -> tuple[str, list[Part], list[str]]:
    model = without_weights(lambda: _build_model(cfg)) if on_meta else _build_model(cfg)
    wrapper_cfg = for_cpu(copy.deepcopy(cfg.optim_wrapper))
    cls = lookup(
        OPTIM_WRAPPER_CONSTRUCTORS, wrapper_cfg.pop('constructor', 'DefaultOptimWrapperConstructor')
    )
    author, paramwise_cfg = cls.__name__, wrapper_cfg.pop('paramwise_cfg', None)
    watched = WatchedKeys(paramwise_cfg if isinstance(paramwise_cfg, Mapping) else {})
    is_ours = isinstance(cls, type) and issubclass(cls, GroupedOptimWrapperConstructor)
    constructor = cls(
        optim_wrapper_cfg=copy.deepcopy(wrapper_cfg),
        paramwise_cfg=watched if watched and not is_ours else paramwise_cfg,
    )
    watched.forget_checks(constructor)

    tensors = list_tensors(model)
    flags = [tensor.param.requires_grad for tensor in tensors]
    wrappers = named_wrappers(constructor(model))
    if is_ours:  # undo `freeze=True`, so that the rule is given as the reason
        for tensor, flag in zip(tensors, flags):
            tensor.param.requires_grad_(flag)

    def build_again(changes: Mapping[str, Any]) -> Any:
        changed = ConfigDict({**paramwise_cfg, **changes})
        arguments = dict(optim_wrapper_cfg=wrapper_cfg, paramwise_cfg=changed)
        return cls(**copy.deepcopy(arguments))(model)

    parts = [_read_part(name, wrapper, tensors, author) for name, wrapper in wrappers.items()]
    warnings = [message for part in parts for message in part.plan.warnings]
    hooks = [*(cfg.get('default_hooks') or {}).values(), *(cfg.get('custom_hooks') or ())]
    warnings += [m for w in wrappers.values() for m in check_bias_warmup(hooks, model, w)]
    adopted = [part for part in parts if not hasattr(wrappers[part.name], 'plan')]
    if adopted:
        keys = WatchedKeys({}) if is_ours else watched
        warnings += add_reasons(adopted, model, keys, build_again, author)
    model.train()  # many backbones act on `frozen_stages` only now
    return full_name(cls), parts, warnings + _add_the_rest(parts, tensors, author)


def _pin_names(cfg: Config) -> None:
    """The schedule is run later, when the other config of a diff may have brought a namesake."""
    for _, node in walk([cfg.get(k) for k in ('param_scheduler', 'default_hooks', 'custom_hooks')]):
        if isinstance(node, dict) and (name := node.get('type')) in OURS:
            node['type'] = lookup(OURS[name][0], name)


def explain(cfg: Config, path: str, iters_per_epoch: int | None = None) -> Explanation:
    for key in ('model', 'optim_wrapper'):
        if not isinstance(cfg.get(key), Mapping):
            raise ConfigError(f'{path} has no `{key}`, so there is nothing to explain.')
    notes = []
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope', 'mmengine')):
        try:
            author, parts, warnings = _read(cfg, on_meta=True)
        except Exception as error:
            if not wants_weights(error):
                raise
            author, parts, warnings = _read(cfg, on_meta=False)
            notes.append('The model does not build on the meta device, so it was given weights.')
        explanation = Explanation(path, cfg, author, parts, iters_per_epoch, warnings, notes)
        explanation.warnings += [*schedule.faults(explanation), *namesakes(cfg)]
        _pin_names(cfg)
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
