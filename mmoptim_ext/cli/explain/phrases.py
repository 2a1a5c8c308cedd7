"""The numbers, folded names and phrases that the views share."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ...grouping.effects import Effect
from ...grouping.plan import Entry
from ...grouping.summary import counted
from ...grouping.tensors import common_parent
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


def _choice(segments: list[str]) -> str:
    if len(segments) == 1:
        return segments[0]
    if not all(s.isdecimal() and s == str(int(s)) for s in segments):
        return '{' + ','.join(segments) + '}'
    numbers = set(map(int, segments))
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    lasts = sorted(n for n in numbers if n + 1 not in numbers)
    return '{' + ','.join(str(a) if a == b else f'{a}-{b}' for a, b in zip(firsts, lasts)) + '}'


def fold(names: Iterable[str]) -> list[str]:
    """Merge the names that differ in one segment.

    >>> fold([f'blocks.{i}.norm.{leaf}' for i in (0, 1, 2, 5) for leaf in ('weight', 'bias')])
    ['blocks.{0-2,5}.norm.{weight,bias}']
    """
    tails = defaultdict(list)
    for name in names:
        head, _, tail = name.partition('.')
        tails[head].append(tail)
    heads = defaultdict(list)
    for head, below in tails.items():
        if '' in below:  # a name ends here
            heads[''].append(head)
        for pattern in fold(filter(None, below)):
            heads[pattern].append(head)
    return [f'{_choice(above)}.{tail}'.removesuffix('.') for tail, above in heads.items()]


def shared_prefix(names: Iterable[str]) -> str:
    """Return the modules that all names start with, and a dot.

    >>> shared_prefix(['a.b1.w', 'a.b2.w'])
    'a.'
    """
    parent = common_parent(names)
    return f'{parent}.' if parent else ''


def one_line(names: Iterable[str]) -> str:
    """Fold the names, and join the patterns under their shared prefix.

    >>> one_line(['blocks.3.qkv.weight', 'blocks.3.mlp.fc1.weight', 'blocks.3.mlp.fc2.weight'])
    'blocks.3.{qkv.weight, mlp.{fc1,fc2}.weight}'
    """
    patterns = fold(names)
    prefix = shared_prefix(patterns) if len(patterns) > 1 else ''
    rest = ', '.join(pattern.removeprefix(prefix) for pattern in patterns)
    return f'{prefix}{{{rest}}}' if prefix else rest
