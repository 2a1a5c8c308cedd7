"""The explanation as one HTML file that loads nothing else."""

import base64
from html import escape
from importlib import resources
from string import Template

from matplotlib.figure import Figure

from ..grouping.plan import Entry
from ..grouping.summary import elements, totals
from .explanation import Explanation, Member
from .fold import fold
from .plot import as_svg
from .words import extras, format_lr, format_value, headline


def _tag(name: str, text: str, kind: str = '') -> str:
    """All text from a config or a model reaches the page through here."""
    attribute = f' class="{kind}"' if kind else ''
    return f'<{name}{attribute}>{escape(text)}</{name}>'


def _row(entries: list[Entry], names: list[str], index: str, size: str, why: list[str]) -> str:
    first = entries[0]
    values = format_lr(first.lr), format_value(first.weight_decay)
    if first.frozen:
        values = 'frozen', ''
    cells = [
        _tag('td', '\n'.join(names), 'name'),
        *(_tag('td', text, 'number') for text in (index, *values, size, f'{elements(entries):,}')),
        _tag('td', '\n'.join(filter(None, why)), 'why'),
    ]
    return f'<tr>{"".join(cells)}</tr>'


def _tensor_row(entry: Entry, index: str) -> str:
    shape = 'x'.join(map(str, entry.tensor.shape)) or 'scalar'
    return _row([entry], entry.tensor.names, index, shape, entry.reasons)


def _group_row(member: Member, group: list[Entry], index: str) -> str:
    names = fold(entry.name for entry in group)
    return _row(group, names, index, f'{len(group):,}', [member.name, extras(member, group[0])])


def render(explanation: Explanation, plots: Figure) -> str:
    groups = explanation.groups()
    index = {id(entry): str(i) for i, (_, group) in enumerate(groups) for entry in group}
    summary = [
        _tag('p', f'{explanation.constructor}: {headline(member)}')
        + _tag('p', totals(member.plan), 'dim')
        for member in explanation.members
    ]
    remarks = [
        *(_tag('p', warning, 'warning') for warning in explanation.warnings),
        *(_tag('p', note, 'dim') for note in dict.fromkeys(explanation.notes)),
    ]
    template = resources.files(__package__).joinpath('page.html').read_text(encoding='utf-8')
    return Template(template).substitute(
        title=_tag('title', explanation.path),
        heading=_tag('h1', explanation.path),
        summary='\n'.join(summary + remarks),
        plots=base64.b64encode(as_svg(plots)).decode(),
        group_count=len(groups),
        groups='\n'.join(_group_row(member, g, str(i)) for i, (member, g) in enumerate(groups)),
        tensors='\n'.join(_tensor_row(e, index.get(id(e), '')) for _, e in explanation.tensors()),
    )
