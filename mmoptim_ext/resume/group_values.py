"""Sorts the values in saved groups into settings, which the config wins, and progress."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..checks import ConfigError, some
from ..logs import log
from ..optimizers.arguments import signature_defaults
from ..optimizers.zero import ZeroShardedOptimizer
from ..wrappers import schedulers_of

# How the step is computed, not what it computes. torch's versions differ in these.
_KERNEL_KEYS = {'foreach', 'fused', 'capturable', 'differentiable'}
_NEWER_KEYS = {'maximize', 'decoupled_weight_decay'}
# Numbers that constructors and schedulers keep in groups.
_BOOKKEEPING = {'params', 'lr_mult', 'decay_mult', 'lr_scale', 'weight_decay_scale', 'layer_id'}
_BOOKKEEPING |= {'momentum', 'max_lr', 'min_lr', 'max_momentum', 'base_momentum'}


def optimizer_class(optimizer: Any) -> type:
    """A sharded optimizer saves its state as the one inside it would."""
    return type(optimizer.local if isinstance(optimizer, ZeroShardedOptimizer) else optimizer)


def _arguments(optimizer: Any) -> set[str]:
    return set(signature_defaults(optimizer_class(optimizer))[0])


def _setting_names(optimizer: Any) -> set[str]:
    return (optimizer.defaults.keys() & _arguments(optimizer)) - _KERNEL_KEYS


def check_same_optimizer(optimizer: Any, saved_kind: str | None, saved: Mapping) -> None:
    """Other constructors do not record the optimizer's type, but its settings give it away."""
    kind = optimizer_class(optimizer).__name__
    if saved_kind is None:
        group = saved['param_groups'][0]
        decoupled = optimizer.defaults.get('decoupled_weight_decay')
        if missing := _setting_names(optimizer) - _NEWER_KEYS - group.keys():
            saved_kind = f'an optimizer with no {min(missing)!r}'
        elif decoupled is not None and group.get('decoupled_weight_decay', decoupled) != decoupled:
            saved_kind = 'Adam' if decoupled else 'AdamW'
    if saved_kind not in (None, kind):
        raise ConfigError(
            f'The checkpoint has the state of {saved_kind}, and the config has {kind}. To change '
            'the optimizer, start from the weights: use load_from without resume.'
        )


def _start(group: Mapping[str, Any], key: str) -> Any:
    """Return a setting as it was before any scheduler moved it."""
    value = group.get(f'initial_{key}', group.get(key))
    if key == 'betas' and 'initial_momentum' in group:
        value = (group['initial_momentum'], value[1])
    if isinstance(value, Tensor):
        value = value.tolist()
    return tuple(value) if isinstance(value, list) else value


def report_changes(optimizer: Any, tensors: Iterable[tuple[str, Mapping, Mapping]]) -> None:
    """Log how settings differ. `tensors` has each name with its saved and its present group."""
    keys = sorted(_setting_names(optimizer))
    changes: dict[str, list[str]] = defaultdict(list)
    for name, saved, group in tensors:
        for key in keys:
            if key in saved and (before := _start(saved, key)) != (now := _start(group, key)):
                changes[f'{key} {before} -> {now}'].append(name)
    if changes:
        lines = [f'  {change}: {some(names)}' for change, names in changes.items()]
        log('\n'.join(["Resuming with the config's settings, which differ:", *lines]))


def carry_counters(
    optimizer: Any, group: dict, saved: Mapping, options: Collection[str] | None
) -> None:
    """Keep what an optimizer counts in its groups, such as timm's `step` or Prodigy's `d`.

    `options` are the keys that rules had put in the saved groups, if that is known.
    """
    settings = {
        *_arguments(optimizer),
        *_BOOKKEEPING,
        *_NEWER_KEYS,
        *_KERNEL_KEYS,
        *(options or ()),
    }
    for key, value in saved.items():
        if key in settings or key.startswith('initial_'):
            continue
        is_counter = type(value) in (int, float) or isinstance(value, Tensor)
        if key in optimizer.defaults or (is_counter and key not in group):
            group[key] = value


def carry_schedule(group: dict, candidates: Sequence[Mapping]) -> None:
    """Put each scheduled value as far from its start as it was in the saved run.

    Stock schedulers compute the next value from the present one, so this is their progress.
    """
    for start_key in [key for key in group if key.startswith('initial_')]:
        key, start = start_key.removeprefix('initial_'), group[start_key]
        scheduled = (saved for saved in candidates if start_key in saved and key in saved)
        source = next((saved for saved in scheduled if saved[start_key] or not start), None)
        if source is None:
            continue
        unchanged = source[start_key] == start
        group[key] = source[key] if unchanged else start and start * source[key] / source[start_key]
        if key == 'momentum' and 'betas' in group:
            group['betas'] = (group[key], group['betas'][1])


def refit_schedulers(wrapper: Any) -> None:
    """Stock schedulers load lists with one value for each saved group, and zip them with ours."""
    groups = wrapper.param_groups
    for scheduler in schedulers_of(wrapper):
        start_key = f'initial_{scheduler.param_name}'
        if hasattr(scheduler, 'base_values') and all(start_key in group for group in groups):
            scheduler.base_values = [group[start_key] for group in groups]
        floors = getattr(scheduler, 'min_values', None)  # ReduceOnPlateau
        if floors is not None and len(floors) != len(groups):
            if len(set(floors)) > 1:
                raise ConfigError(
                    "The checkpoint's ReduceOnPlateau has a min_value for each group, and the "
                    'groups have changed. Resume with --new-schedule.'
                )
            scheduler.min_values = floors[:1] * len(groups)
