"""The short table that a constructor logs."""

from collections.abc import Iterable

from .plan import Entry, Plan

_MOST_ROWS = 12
_UPDATE_BY_USE_MUON: dict[object, str] = {True: 'Muon    ', False: 'AdamW   '}


def counted(number: int, noun: str) -> str:
    return f'{number:,} {noun}' if number == 1 else f'{number:,} {noun}s'


def elements(entries: Iterable[Entry]) -> int:
    return sum(entry.tensor.numel for entry in entries)


def _size(entries: list[Entry]) -> str:
    return f'{counted(len(entries), "tensor")} ({elements(entries):,} elements)'


def _value(value: float | None) -> str:
    return '-' if value is None else f'{float(value):.4g}'


def _row(index: int, group: list[Entry]) -> str:
    first = group[0]
    update = _UPDATE_BY_USE_MUON.get(first.options.get('use_muon'), '')
    name = f'[{first.group}] ' if first.group else ''
    return (
        f'{index:>5} {_value(first.lr):>10} {_value(first.weight_decay):>8} {len(group):>7,} '
        f'{elements(group):>13,}  {update}{name}{first.name}'
    )


def totals(plan: Plan) -> str:
    live = [entry for entry in plan.entries if not entry.frozen]
    kinds = {
        'decayed': [entry for entry in live if entry.weight_decay],
        'not decayed': [entry for entry in live if not entry.weight_decay],
        'frozen': [entry for entry in plan.entries if entry.frozen],
    }
    sizes = '; '.join(f'{kind}: {_size(entries)}' for kind, entries in kinds.items() if entries)
    return f'{sizes}\n{plan.memory}' if plan.memory else sizes


def summarize(plan: Plan) -> str:
    groups = plan.groups()
    rows = [_row(index, group) for index, group in enumerate(groups)]
    if len(rows) > _MOST_ROWS:
        half = _MOST_ROWS // 2
        rows[half:-half] = [f'  ... {len(rows) - 2 * half} more; `mmoptim explain` shows them all']
    last = 'update  first tensor' if 'use_muon' in groups[0][0].options else 'first tensor'
    return '\n'.join(
        [
            f'{counted(len(groups), "parameter group")}; {totals(plan)}',
            *(f'layer decay: {source}' for source in plan.layer_sources),
            f'{"group":>5} {"lr":>10} {"decay":>8} {"tensors":>7} {"elements":>13}  {last}',
            *rows,
        ]
    )
