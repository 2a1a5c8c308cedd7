"""The explanation in a terminal. All goes through `Text`, so a name is never read as markup."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from ...checks import printable
from ...grouping.plan import Base, Entry
from ...grouping.summary import counted, elements, totals
from .diff import Changes
from .explanation import Explanation, Member, lr_of
from .phrases import extras, fold, format_lr, format_value, headline, one_line, rules_used

_NAME_LINES = 32  # lines of names in the whole table, shared among the groups
_BAR = 8  # characters in the bar of the highest lr


class _Console(Console):
    def render(self, *args: Any, **kwargs: Any) -> Iterator[Segment]:
        """All text passes here before it is styled, so no name can send a control character."""
        for segment in super().render(*args, **kwargs):
            yield segment._replace(text=printable(segment.text, keep='\n'))

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means a difference


def open_console() -> Console:
    # rich would squeeze a pipe or a CI log into 80 columns.
    unbounded = not sys.stdout.isatty() and 'COLUMNS' not in os.environ
    return _Console(width=160 if unbounded else None, markup=False, highlight=False, emoji=False)


def _table(*columns: Column) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )


def _show_table(console: Console, table: Table) -> None:
    """Print a table without the spaces that pad its lines, which a narrower pager would wrap."""
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip(), file=console.file)


def _number_column(title: str, style: str = '') -> Column:
    return Column(title, justify='right', no_wrap=True, style=style)


def _names(entries: list[Entry], lines: int, label: str = '') -> Text:
    """Fold the names into at most `lines` lines. The last one counts what did not fit."""
    names = [printable(entry.name) for entry in entries]
    patterns = fold(names) if lines > 1 else [one_line(names)]
    if len(patterns) > lines:
        patterns[lines - 1 :] = [f'... and {len(patterns) - lines + 1} more']
    text = Text('\n'.join(patterns))
    text.highlight_regex(r'[{}]|(?<=\{)[\d,-]+(?=\})', 'yellow')
    if label:
        text = Text.assemble((label, 'magenta'), ' ' if lines == 1 else '\n', text)
    text.no_wrap, text.overflow = (True, 'ellipsis') if lines == 1 else (False, 'fold')
    return text


def _bar(share: float, console: Console) -> Text:
    if not console.encoding.startswith('utf'):
        return Text('#' * round(share * _BAR))
    least = 1 if share > 0 else 0  # any lr above 0 gets a sliver
    whole, eighths = divmod(max(round(share * _BAR * 8), least), 8)
    return Text('█' * whole + ' ▏▎▍▌▋▊▉'[eighths].strip())


def _groups_table(console: Console, member: Member) -> Table:
    groups = member.plan.groups()
    frozen = [entry for entry in member.plan.entries if entry.frozen]
    lines = _NAME_LINES // (len(groups) + bool(frozen))
    if lines < 3:  # a list cut to two lines says less than all the names joined in one
        lines = 1
    table = _table(
        _number_column('group', 'dim'),
        _number_column('lr', 'cyan'),
        Column(style='cyan', no_wrap=True),
        _number_column('decay'),
        _number_column('tensors'),
        _number_column('elements'),
        Column('names'),
    )
    highest = max((lr_of(group[0]) for group in groups), default=0)
    for index, group in enumerate(groups):
        first = group[0]
        table.add_row(
            str(index),
            format_lr(first.lr),
            _bar(lr_of(first) / highest if highest else 0, console),
            Text(format_value(first.weight_decay), 'green' if first.weight_decay else 'dim'),
            f'{len(group):,}',
            f'{elements(group):,}',
            _names(group, lines, extras(member, first)),
        )
    if frozen:
        sizes = f'{len(frozen):,}', f'{elements(frozen):,}'
        table.add_row('', Text('frozen', 'blue'), '', '', *sizes, _names(frozen, max(lines, 3)))
    return table


def show_groups(console: Console, explanation: Explanation) -> None:
    title = Text.assemble((explanation.path, 'bold'), '  ', explanation.constructor)
    console.print(title, soft_wrap=True)
    for member in explanation.members:
        console.print(headline(member))
        console.print(totals(member.plan), end='\n\n', style='dim')
        _show_table(console, _groups_table(console, member))
        if used := rules_used(member):
            table = _table(_number_column('tensors'), Column('why', overflow='fold'))
            for rule, tensors in used:
                table.add_row(f'{tensors:,}', Text(rule))
            console.line()
            _show_table(console, table)


def _lr_and_decay(values: Base | Entry) -> str:
    return f'lr {format_value(values.lr)}, decay {format_value(values.weight_decay)}'


def show_reasons(console: Console, tensors: list[tuple[Member, Entry]]) -> None:
    """Print the rules behind each tensor. Tensors with the same rules share a paragraph."""
    chains = defaultdict(list)
    for member, entry in tensors:
        start, result = _lr_and_decay(member.plan.base), _lr_and_decay(entry)
        chain = (
            f'{member.name} {member.optimizer}: {start}'.strip(),
            *entry.reasons,
            *(f'also known as {name}' for name in entry.tensor.names[1:]),
            'frozen' if entry.frozen else f'{result} {extras(member, entry)}'.strip(),
        )
        chains[chain].append(printable(entry.name))
    for index, ((start, *steps, result), names) in enumerate(chains.items()):
        gap = '\n' if index else ''
        console.print(gap + '\n'.join(fold(names)), style='bold', soft_wrap=True)
        console.print(f'    {start}', style='dim', soft_wrap=True)
        for step in steps:
            console.print(f'    {step}', soft_wrap=True)
        console.print(f'  = {result}', style='cyan', soft_wrap=True)


def _change(key: str, a: object, b: object) -> str:
    if key == 'present':
        return f'only in the {"first" if a else "second"}'
    # Rounding must not hide the change.
    show = repr if format_value(a) == format_value(b) else format_value
    return f'{key}: {show(a)} -> {show(b)}'


def show_differences(
    console: Console, first: Explanation, second: Explanation, differences: dict[str, Changes]
) -> None:
    console.print(f'{first.path} -> {second.path}', style='bold', soft_wrap=True)
    console.print(f'{first.constructor} -> {second.constructor}', style='dim', soft_wrap=True)
    total = counted(len({e.name for x in (first, second) for _, e in x.tensors()}), 'tensor')
    if not differences:
        caveat = ', but see below' if first.notes or first.warnings else ''
        console.print(f'No differences in {total}{caveat}.', style='green')
        return
    alike = defaultdict(list)
    for name, changes in differences.items():
        text = ', '.join(_change(key, *pair) for key, pair in changes.items())
        alike[text].append(printable(name))
    for change, names in alike.items():
        console.print(f'\n{change}', style='cyan', soft_wrap=True)
        for pattern in fold(names):
            console.print(f'    {pattern}', soft_wrap=True)
    console.print(f'\nDifferences in {len(differences):,} of {total}.', style='red')


def show_remarks(console: Console, explanation: Explanation) -> None:
    remarks = [Text(f'note: {printable(note)}', 'dim') for note in dict.fromkeys(explanation.notes)]
    for text in explanation.warnings:
        remarks.append(Text.assemble(('warning: ', 'bold yellow'), printable(text)))
    if remarks:
        console.print('', *remarks, sep='\n', soft_wrap=True)
