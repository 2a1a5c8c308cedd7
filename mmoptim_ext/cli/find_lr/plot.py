"""Draws loss against lr."""

from collections.abc import Mapping

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..explain.plot import STYLE
from .suggestion import Curve, smooth, suggest_lr


def _panel(axes: Axes, name: str, curve: Curve, present_lr: float) -> None:
    lr = suggest_lr(curve).lr
    axes.set(xscale='log', xlabel='optimizer.lr', ylabel='training loss')
    title = f'lr range test ({name})' if name else 'lr range test'
    axes.set_title(title if lr else f'{title}: no suggestion')
    if not curve.losses:
        return
    smoothed = smooth(curve.losses)
    axes.plot(curve.lrs, curve.losses, color='tab:blue', alpha=0.3, lw=0.8, label='each update')
    axes.plot(curve.lrs, smoothed, color='tab:blue', lw=1.8, label='running median')
    if lr:
        axes.axvline(lr, color='tab:orange', label=f'suggestion: {lr:g}')
    if present_lr:
        axes.axvline(present_lr, color='0.3', ls='--', lw=1, label=f'config: {present_lr:g}')
    # The axis is fitted to the early losses, as the blow-up would flatten the rest of the curve.
    low, high = min(curve.losses), np.quantile(curve.losses[: len(curve.losses) // 4 + 1], 0.9)
    span = max(high - low, 0.01 * abs(high)) or 1
    axes.set_ylim(low - 0.08 * span, high + 0.5 * span)
    axes.legend(loc='lower left')


def draw(curves: Mapping[str, Curve], present_lrs: Mapping[str, float]) -> Figure:
    """A panel for each optimizer, with the suggestion and the config's lr marked."""
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(6.4, 3.6 * len(curves)), layout='constrained')
        for (axes,), name in zip(figure.subplots(len(curves), squeeze=False), curves):
            _panel(axes, name, curves[name], present_lrs[name])
    return figure
