"""Names the tensors in a stock optimizer's state, from the order that its constructor used."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..checks import ConfigError
from ..grouping.groups import params_of
from ..grouping.plan import Entry, Plan
from ..grouping.rules.yolo import is_known_to_mmyolo, yolo_kind

_MOMENTS = ('exp_avg', 'exp_avg_sq', 'momentum_buffer', 'square_avg', 'sum', 'exp_inf', 'state1')


def misshapen(state: Mapping[str, Any], *allowed: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape of a moment that has none of the allowed shapes."""
    shapes = (tuple(state[key].shape) for key in _MOMENTS if hasattr(state.get(key), 'shape'))
    return next((shape for shape in shapes if shape not in allowed), None)


def _split(entries: list[Entry], no_decay: list[Entry]) -> list[list[Entry]]:
    chosen = {id(entry) for entry in no_decay}
    return [no_decay, [entry for entry in entries if id(entry) not in chosen]]


def _has_no_decay_in_mar(entry: Entry) -> bool:
    return entry.tensor.ndim == 1 or entry.name.endswith('.bias') or 'diffloss' in entry.name


def _orders(plan: Plan, saved: Mapping[str, Any]) -> Iterator[tuple[str, list[list[Entry]]]]:
    """Yield the layouts that known constructors would have given this model."""
    groups = saved['param_groups']
    # A constructor may have left out the tensors that the model freezes, or all frozen ones.
    trainable = [entry for entry in plan.entries if not entry.frozen_by_model]
    trained = [entry for entry in plan.entries if not entry.frozen]
    for entries in (plan.entries, trainable, trained):
        yield 'one group', [entries]
        yield 'a group for each tensor', [[entry] for entry in entries]
        if len(groups) == 2 and not groups[0].get('weight_decay'):
            yield "MAR's two groups", _split(entries, list(filter(_has_no_decay_in_mar, entries)))
            ours = [entry for entry in entries if entry.weight_decay_scale == 0]
            yield "the config's no-decay split", _split(entries, ours)
        if len(groups) == 3 and len(entries) > 3:
            v7 = [entry for entry in entries if is_known_to_mmyolo(entry.tensor)]
            v5 = [entry for entry in v7 if not entry.name.endswith('implicit')]
            for held in (v7, v5):
                kinds = [[e for e in held if yolo_kind(e.tensor) == kind] for kind in range(3)]
                yield "YOLO's three groups", kinds


def names_by_order(plan: Plan, saved: Mapping[str, Any]) -> list[list[str]]:
    """Return the names in each saved group, or refuse with the reason."""
    groups, state = saved['param_groups'], saved['state']
    sizes = [len(group['params']) for group in groups]
    keys = params_of(groups)
    fits: dict[tuple[str, ...], list[list[str]]] = {}
    problem = (
        f'it has {len(keys)} tensors in {len(groups)} groups, which is no layout that the stock, '
        f"MAR's or YOLO's constructor would give this model of {len(plan.entries)} tensors"
    )
    for label, layout in _orders(plan, saved):
        if [len(group) for group in layout] != sizes:
            continue
        in_order = [entry for group in layout for entry in group]
        pairs = [(entry, state[key]) for entry, key in zip(in_order, keys) if key in state]
        for entry, moments in pairs:
            shape = misshapen(moments, entry.tensor.shape)
            if shape is not None:
                problem = (
                    f'read as {label}, it gives {entry.name} {entry.tensor.shape} a state of '
                    f'shape {shape}'
                )
                break
        else:
            names = [[entry.name for entry in group] for group in layout]
            # Two layouts are as good as one if they give each tensor the same state.
            fits.setdefault(tuple(entry.name for entry, _ in pairs), names)
    if len(fits) == 1:
        return next(iter(fits.values()))
    if fits:
        problem = 'it fits this model in more than one order'
    raise ConfigError(
        f"The checkpoint's optimizer state has no names and cannot be matched: {problem}. Resume "
        'with the constructor that wrote it, or use load_from without resume.'
    )
