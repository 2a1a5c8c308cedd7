"""The short table that a constructor logs."""

from .plan import Entry, Plan

_MOST_ROWS = 12


def _size(entries: list[Entry]) -> str:
    elements = sum(entry.tensor.numel for entry in entries)
    return f'{len(entries):,} tensor{"s" * (len(entries) > 1)} ({elements:,} elements)'


def _value(value: float | None) -> str:
    return '-' if value is None else f'{float(value):.4g}'


def _row(index: int, group: list[Entry]) -> str:
    first = group[0]
    name = f'[{first.group}] ' if first.group else ''
    return (
        f'{index:>5} {_value(first.lr):>10} {_value(first.weight_decay):>8} {len(group):>7,} '
        f'{sum(e.tensor.numel for e in group):>13,}  {name}{first.name}'
    )


def totals(plan: Plan) -> str:
    live = [entry for entry in plan.entries if not entry.frozen]
    kinds = {
        'decayed': [entry for entry in live if entry.weight_decay],
        'not decayed': [entry for entry in live if not entry.weight_decay],
        'frozen': [entry for entry in plan.entries if entry.frozen],
    }
    return '; '.join(f'{kind}: {_size(entries)}' for kind, entries in kinds.items() if entries)


def summarize(plan: Plan) -> str:
    groups = plan.groups()
    rows = [_row(index, group) for index, group in enumerate(groups)]
    if len(rows) > _MOST_ROWS:
        half = _MOST_ROWS // 2
        rows[half:-half] = [f'  ... {len(rows) - 2 * half} more; `mmoptim explain` shows them all']
    return '\n'.join(
        [
            f'{len(groups)} parameter group{"s" * (len(groups) > 1)}; {totals(plan)}',
            *(f'layer decay: {source}' for source in plan.layer_sources),
            f'{"group":>5} {"lr":>10} {"decay":>8} {"tensors":>7} {"elements":>13}  first tensor',
            *rows,
        ]
    )
