"""The numbers and phrases that the terminal and the page share."""

from collections import defaultdict
from typing import Any

from ...grouping.effects import Effect
from ...grouping.plan import Entry
from ...grouping.summary import counted
from .explanation import Member, jsonable


def format_value(value: Any) -> str:
    value = jsonable(value)
    if value is None:
        return '-'
    return f'{value:.4g}' if isinstance(value, float) else str(value)


def format_lr(value: Any) -> str:
    """Write an lr as in `1.25e-04`, so that it lines up in a column."""
    return '-' if value is None else f'{float(value):.2e}'


def extras(member: Member, entry: Entry) -> str:
    """Return a group's name, and the options in which it differs from the optimizer's."""
    options = [f'{key}={value!r}' for key, value in member.options(entry).items()]
    return ', '.join([f'[{entry.group}]', *options] if entry.group else options)


def headline(member: Member) -> str:
    base, groups = member.plan.base, len(member.plan.groups())
    built = f' (built as {member.groups_built:,})' if member.groups_built > groups else ''
    name = f'{member.name}: ' if member.name else ''
    return (
        f'{name}{member.optimizer}, lr {format_value(base.lr)}, '
        f'decay {format_value(base.weight_decay)}, {counted(groups, "group")}{built}'
    )


def rules_used(member: Member) -> list[tuple[str, int]]:
    """Say what each rule did, and to how many tensors that it froze or that train."""
    by_rule: dict[str, list[Effect]] = defaultdict(list)
    for entry in member.plan.entries:
        for effect in entry.effects:
            if effect.freeze or not entry.frozen:
                by_rule[effect.source.label].append(effect)
    return [(_span(label, effects), len(effects)) for label, effects in by_rule.items()]


def _span(rule: str, effects: list[Effect]) -> str:
    if all(effect == effects[0] for effect in effects):
        return str(effects[0])
    spans = []
    for label, key in (('lr', 'lr_mult'), ('decay', 'decay_mult')):
        factors = sorted({getattr(effect, key) for effect in effects})
        if factors != [1]:
            ends = dict.fromkeys(f'{factor:.4g}' for factor in (factors[0], factors[-1]))
            spans.append(f'{label} x {" to ".join(ends)}')
    return f'{rule}: {", ".join(spans) or "various values"}'
