"""YOLO's three kinds of tensors, and the group that mmyolo's warm-up takes for the biases."""

from collections.abc import Iterable, Mapping
from typing import Any

from mmengine.hooks import Hook
from mmengine.optim import BaseOptimWrapper
from torch import nn

from ...checks import ConfigError, some
from ..effects import Context, Effect, Rule
from ..plan import Entry
from ..tensors import TensorInfo, class_names, leaf_of, list_tensors

_HOOK = 'YOLOv5ParamSchedulerHook'
_WEIGHTS, _NORMS, _BIASES = range(3)  # the indices of mmyolo's groups


def yolo_kind(tensor: TensorInfo) -> int:
    """Return mmyolo's group for a tensor: 0 for weights, 2 for biases, 1 for norms and the rest."""
    leaf = leaf_of(tensor.name)
    if leaf == 'bias':
        return _BIASES
    is_weight = leaf == 'weight' and '_NormBase' not in class_names(type(tensor.module))
    return _WEIGHTS if is_weight else _NORMS


def is_known_to_mmyolo(tensor: TensorInfo) -> bool:
    """Would mmyolo's constructors train this tensor? They leave out all with other names."""
    return leaf_of(tensor.name) in ('weight', 'bias', 'implicit')


class WeightsOnly(Rule):
    """Leaves weight decay only on the weights of convolutions and linear layers."""

    stage = 1  # after the user's rules, so that it does not warn of tensors that they select

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        unknown = [
            tensor.name
            for tensor in context.tensors
            if not (is_known_to_mmyolo(tensor) or context.is_frozen(tensor))
            and all(effect.source.key != 'rules' for effect in context.effects[tensor])
        ]
        if unknown:
            leaves = sorted(set(map(leaf_of, unknown)))
            context.warn(
                f"mmyolo's constructors never train {some(unknown)}; this one does. Choose with "
                f'rules=[dict(match={leaves}, freeze=True)], or the same with freeze=False.'
            )
        effect = Effect(reason='not the weight of a convolution or linear layer', decay_mult=0)
        return [(tensor, effect) for tensor in context.tensors if yolo_kind(tensor) != _WEIGHTS]


def biases_third(groups: list[list[Entry]]) -> list[list[Entry]]:
    """Split groups by kind, in mmyolo's order, with the largest group of biases at index 2."""

    def of_kind(kind: int) -> list[list[Entry]]:
        parts = ([e for e in group if yolo_kind(e.tensor) == kind] for group in groups)
        return [part for part in parts if part]

    others, biases = of_kind(_WEIGHTS) + of_kind(_NORMS), of_kind(_BIASES)
    if biases and len(others) == 1 and len(others[0]) > 1:  # two groups must precede the biases
        others = [others[0][:1], others[0][1:]]
    biases.sort(key=len, reverse=True)
    return others[:_BIASES] + biases + others[_BIASES:]


def _warms_by_position(hook: Hook | Mapping[str, Any]) -> bool:
    """Is this hook, or this config of one, mmyolo's warm-up with an lr of its own for biases?"""
    settings = hook if isinstance(hook, Mapping) else {**vars(hook), 'type': type(hook)}
    kind = settings.get('type')
    names = class_names(kind) if isinstance(kind, type) else str(kind).split('.')
    return _HOOK in names and settings.get('warmup_bias_lr') != 0


def check_bias_warmup(
    hooks: Iterable[Hook | Mapping[str, Any] | None],
    model: nn.Module,
    wrapper: BaseOptimWrapper,
    refuse: bool = False,
) -> list[str]:
    """Return warnings of what mmyolo's warm-up would get wrong, if it is among the hooks.

    With `refuse`, it is an error if groups of ours would give weights the biases' warm-up.
    """
    if not any(map(_warms_by_position, filter(None, hooks))):
        return []
    groups = wrapper.optimizer.param_groups
    index = {param: i for i, group in enumerate(groups) for param in group['params']}
    trained = [t for t in list_tensors(model) if t.param.requires_grad and t.param in index]
    misplaced = [t for t in trained if (yolo_kind(t) == _BIASES) != (index[t.param] == _BIASES)]
    intruders = some(t.name for t in misplaced if index[t.param] == _BIASES)
    start = f'{_HOOK} warms group {_BIASES} down from warmup_bias_lr and all others up from 0.'
    if intruders or (misplaced and len(groups) <= _BIASES):
        found = f'holds {intruders}' if intruders else 'does not exist'
        message = (
            f'{start} That group should be the biases, but it {found}. '
            "Use constructor='YOLOOptimWrapperConstructor', or warmup_bias_lr=0."
        )
        if refuse and intruders and hasattr(wrapper, 'plan'):
            raise ConfigError(message)
        return [message]
    if misplaced:
        return [
            f'{start} Rules have split the biases, so {some(t.name for t in misplaced)} warm up '
            "from 0. To keep the biases together, give those rules exclude='bias'."
        ]
    return []
