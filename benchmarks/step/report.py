"""Markdown tables and a chart."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from matplotlib.figure import Figure

from .measure import Timing, Timings

TITLES = {
    'AdamW': 'AdamW step',
    'SGD': 'SGD-Nesterov step',
    'LAMB': 'LAMB step',
    'update': 'Whole AdamW update: clip, step, zero_grad, scheduler',
    'iteration': 'Whole training iteration with AdamW',
}
#: The further columns of each table: a heading, then the two timings that are divided.
RATIOS = {
    'AdamW': [
        ('stock / ours', 'stock', 'ours'),
        ('ours / merged', 'ours', 'merged fused'),
        ('ours / floor', 'ours', 'floor'),
    ],
    'SGD': [('stock / ours', 'stock', 'ours'), ('stock / kernel', 'stock', 'kernel')],
    'LAMB': [('timm / ours', 'timm', 'ours'), ('ours / merged fused AdamW', 'ours', 'AdamW')],
    'update': [('stock / ours', 'stock', 'ours')],
    'iteration': [('stock / ours', 'stock', 'ours')],
}
COLOURS = {
    'stock': '#6b7280',
    'timm': '#6b7280',
    'stock fused': '#a8aeb8',
    'merged fused': '#e0a030',
    'ours': '#1f66c1',
}


def milliseconds(timing: Timing) -> str:
    digits = 0 if timing.median >= 100 else 1
    return f'{timing.median:.{digits}f} ± {timing.spread:.{digits}f}'


def table(title: str, heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heads, ['---'] + ['--:'] * (len(heads) - 1), *rows]
    return f'### {title}\n\n' + ''.join(f'| {" | ".join(line)} |\n' for line in lines)


def timing_table(kind: str, results: Mapping[str, Timings]) -> str:
    names = list(next(iter(results.values()))[kind])
    ratios = [ratio for ratio in RATIOS[kind] if ratio[1] in names]
    rows = []
    for case, timings in results.items():
        found = timings[kind] | {'AdamW': timings['AdamW']['merged fused']}
        quotients = [f'{found[a].median / found[b].median:.2f}' for _, a, b in ratios]
        rows.append([case, *(milliseconds(found[name]) for name in names), *quotients])
    return table(f'{TITLES[kind]}, ms', ['model', *names, *(r[0] for r in ratios)], rows)


def draw(results: Mapping[str, Timings], path: Path, caption: str) -> None:
    """Draw each contender's speed as a multiple of the first one's."""
    figure = Figure(figsize=(12, 1.8 + 0.55 * len(results)), layout='constrained')
    kinds, legend = ('AdamW', 'SGD', 'LAMB', 'update'), {}
    panels = figure.subplots(1, len(kinds), sharey=True)
    for axes, kind in zip(panels, kinds):
        for row, timings in enumerate(results.values()):
            found = {name: t.median for name, t in timings[kind].items() if name in COLOURS}
            baseline = next(iter(found.values()))
            for place, (name, median) in enumerate(found.items()):
                y = row + 0.2 * (place - (len(found) - 1) / 2)
                bar = axes.barh(y, baseline / median, height=0.18, color=COLOURS[name])
                legend["stock, or timm's Lamb" if place == 0 else name] = bar
                if name == 'ours':
                    axes.bar_label(bar, fmt='%.1fx', padding=3, color=COLOURS[name], fontsize=9)
        axes.set_title(TITLES[kind].split(':')[0], loc='left', fontsize=11)
        axes.set_xlabel(f'times as fast as {"timm" if kind == "LAMB" else "stock"}')
        axes.margins(x=0.18, y=0.02)
        axes.spines[['top', 'right']].set_visible(False)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    figure.suptitle(caption, fontsize=10)
    figure.legend(
        legend.values(), legend.keys(), loc='outside lower center', ncols=4, frameon=False
    )
    figure.savefig(path, dpi=100)
