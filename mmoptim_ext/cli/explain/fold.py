"""Writes many tensor names in few lines, and loses none."""

from collections import defaultdict
from collections.abc import Iterable

from ...grouping.tensors import common_parent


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
