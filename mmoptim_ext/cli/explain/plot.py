"""Draws lr and weight decay over the run, and lr by layer."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ...checks import printable, unknown
from ...grouping.plan import Entry
from ...grouping.summary import counted
from ...grouping.tensors import ancestors, layer_of
from .explanation import ASSUMED_NOTE, Explanation, Member, lr_of
from .phrases import shared_prefix
from .schedule import Curves

_FORMATS = ('.png', '.pdf', '.svg')
_MOST_IN_LEGEND = 6
_MOST_TICKS = 22
STYLE: Any = {
    'font.size': 9,
    'axes.titlesize': 10,
    'axes.titlelocation': 'left',
    'axes.spines.top': False,
    'axes.spines.right': False,
    'axes.grid': True,
    'axes.axisbelow': True,
    'axes.formatter.limits': (-3, 5),
    'axes.formatter.use_mathtext': True,
    'grid.color': '0.92',
    'legend.frameon': False,
    'legend.fontsize': 8,
    'lines.linewidth': 1.4,
    'pdf.fonttype': 42,  # publishers refuse Type 3
    'svg.hashsalt': 'mmoptim',  # the same config gives the same file
}


def _literal(text: str) -> str:
    return printable(text).replace('$', r'\$')


def _colours(values: set[float], palette: str, lightest: float, darkest: float) -> dict[float, Any]:
    """Give each value a shade of the palette. The highest value gets the darkest."""
    shades = np.linspace(darkest, lightest, len(values))
    return dict(zip(sorted(values, reverse=True), map(mpl.colormaps[palette], shades)))


def _distinct(values: np.ndarray) -> list[list[int]]:
    """Put together the columns that draw the same line, highest first."""
    same: dict[bytes, list[int]] = {}
    for column in np.argsort(-values.max(axis=0), kind='stable'):
        same.setdefault(values[:, column].astype(np.float32).tobytes(), []).append(int(column))
    return list(same.values())


def _label(groups: list[list[Entry]], key: str) -> str:
    """Call a line by its group's name, or else by its factor."""
    entries = [entry for group in groups for entry in group]
    named = {entry.group for entry in entries}
    name = named.pop() if len(named) == 1 else None
    factor = rf'$\times${getattr(entries[0], f"{key}_scale"):.3g}'
    return f'{_literal(name) if name else factor} ({counted(len(entries), "tensor")})'


def _over_time(
    axes: Axes, curves: Curves, key: str, groups: list[list[Entry]], colours: list[Any]
) -> None:
    duration, values = curves.duration, curves.of(key)
    x = curves.iterations / duration.epoch_length if duration.epochs else curves.iterations
    lines, drawn = _distinct(values), []
    for order, (column, *_) in enumerate(lines):
        zorder = 3 + 1 / (1 + order)  # where lines meet, the highest stays in sight
        drawn += axes.plot(
            x, values[:, column], color=colours[column], zorder=zorder, clip_on=False
        )
    if 1 < len(lines) <= _MOST_IN_LEGEND:
        labels = [_label([groups[column] for column in line], key) for line in lines]
        below: Any = dict(loc='upper center', bbox_to_anchor=(0.5, 0), borderaxespad=4.5)
        axes.legend(drawn, labels, ncols=2, handlelength=1.2, columnspacing=1, **below)
    axes.set_xlim(0, duration.epochs or duration.iterations)
    axes.set_ylim(0, values.max() * 1.05 or 1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 4, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=''))
    guess = f' (assuming {duration.epoch_length:,} iterations an epoch)' if duration.assumed else ''
    axes.set_xlabel(('epoch' if duration.epochs else 'iteration') + guess)
    if key == 'lr' and curves.is_branch:  # its shape is the same from any checkpoint
        end = duration.epochs or duration.iterations
        axes.set_xticks([0, end], ['checkpoint', f'{end:,}'])


def _short(label: str) -> str:
    return _literal(label if len(label) <= 24 else f'…{label[-23:]}')


def _rates(entries: Sequence[Entry]) -> dict[str, set[float | None]]:
    """Return the rates found under each module. None stands for frozen."""
    found = defaultdict(set)
    for entry in entries:
        for path in ancestors(entry.name):
            found[path].add(None if entry.frozen else lr_of(entry))
    return found


def _by_layer(entries: Sequence[Entry], room: int) -> dict[str, list[Entry]]:
    """Sort the tensors into layers. A stage is one layer, unless its blocks differ in their lr.

    If there is no `room` for that many, each outermost module with a single lr is one layer.
    """
    rates = _rates(entries)
    paths = [(layer_of(e.name, whole_stages=True), layer_of(e.name)) for e in entries]
    block_rates = defaultdict(set)  # by stage
    for stage, block in paths:
        if block != stage:
            block_rates[stage].add(frozenset(rates[block]))
    labels = [block if len(block_rates[stage]) > 1 else stage for stage, block in paths]
    if len(set(labels)) > room:
        labels = [next((a for a in ancestors(x) if len(rates[a]) == 1), x) for x in labels]
    layers = defaultdict(list)
    for label, entry in zip(labels, entries):
        layers[label].append(entry)
    return dict(layers)


def _over_layers(axes: Axes, member: Member, colours: dict[float, Any]) -> None:
    layers = list(_by_layer(member.plan.entries, _MOST_TICKS).items())
    points = {(x, lr_of(e)) for x, (_, es) in enumerate(layers) for e in es if not e.frozen}
    rates = [lr for _, lr in points]
    size = 26 if len(layers) < 40 else 12
    if points:
        xs, ys = zip(*sorted(points))
        axes.scatter(xs, ys, s=size, c=[colours[lr] for lr in ys], zorder=3, clip_on=False)
    if rates and min(rates) > 0 and max(rates) > 15 * min(rates):
        axes.set_yscale('log')
    else:
        axes.set_ylim(0, max(rates, default=0) * 1.05 or 1)
    if frozen := [x for x, (_, es) in enumerate(layers) if all(e.frozen for e in es)]:
        floor = axes.get_xaxis_transform()  # y = 0 is the bottom, on a log scale too
        style: dict[str, Any] = dict(s=size, c='0.4', marker='x', clip_on=False, zorder=3)
        axes.scatter(frozen, [0] * len(frozen), label='frozen', transform=floor, **style)
        axes.legend(loc='best', handletextpad=0.1)
    # Counted from the end, so that the head has its label.
    ticks = range(len(layers) - 1, -1, -math.ceil(len(layers) / _MOST_TICKS))
    labels = [layers[x][0].removeprefix('backbone.') for x in ticks]
    prefix = shared_prefix(labels)
    labels = [_short(label.removeprefix(prefix)) for label in labels]
    axes.set_xticks(ticks, labels, fontsize=7.5, rotation=55, ha='right', rotation_mode='anchor')
    axes.set_xlim(-0.6, len(layers) - 0.4)


def _draw_row(row: Sequence[Axes], member: Member, curves: Curves | None) -> None:
    groups = member.plan.groups()
    colours = _colours({lr_of(group[0]) for group in groups}, 'viridis', lightest=0.85, darkest=0.1)
    if curves is None:
        for axes in row[:2]:
            axes.text(0.5, 0.5, 'not drawn', ha='center', color='0.5')
            axes.set(xticks=[], yticks=[])
    else:
        _over_time(row[0], curves, 'lr', groups, [colours[lr_of(g[0])] for g in groups])
        peaks = curves.of('weight_decay').max(axis=0)
        warm = _colours(set(peaks), 'copper', lightest=0.8, darkest=0.3)
        _over_time(row[1], curves, 'weight_decay', groups, [warm[peak] for peak in peaks])
    _over_layers(row[2], member, colours)
    titles = 'Learning rate', 'Weight decay', 'Learning rate by layer'
    for axes, title, unit in zip(row, titles, ('lr', 'weight decay', 'lr before scheduling')):
        axes.set_title(_literal(f'{title} ({member.name})' if member.name else title), pad=15)
        axes.set_ylabel(unit)


def draw(explanation: Explanation, curves: list[Curves | None]) -> Figure:
    """Draw three panels for each optimizer. An lr has one colour in the first and in the last."""
    members = explanation.members
    others = {key for own in curves if own for key in own.values} - {'lr', 'weight_decay'}
    if others:
        explanation.notes.append(f'Scheduled too, and not drawn: {", ".join(sorted(others))}.')
    notes = dict.fromkeys(note for note in explanation.notes if note != ASSUMED_NOTE)  # on the axis
    lines = [line for note in notes for line in textwrap.wrap(_literal(note), 160)]
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(11, 3.6 * len(members) + 0.2 * len(lines)), layout='constrained')
        grid = figure.subplots(len(members), 3, squeeze=False, width_ratios=(1, 0.85, 1.2))
        for row, member, own in zip(grid, members, curves):
            _draw_row(row, member, own)
        if lines:
            figure.suptitle('\n'.join(lines), x=0.005, ha='left', fontsize=9, color='firebrick')
    return figure


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise unknown('--plot format', path.suffix, _FORMATS)


def save(figure: Figure, file: Any, **options: Any) -> None:
    with mpl.rc_context(STYLE):
        figure.savefig(file, dpi=200, **options)
