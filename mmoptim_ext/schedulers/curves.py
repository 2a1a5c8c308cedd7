"""A curve maps progress in [0, 1] to a factor: 1 at the peak, and 0 at the end value."""

import math
from collections.abc import Callable
from typing import Any

from ..checks import ConfigError, number
from ..registry import CURVES, build

Curve = Callable[[float], float]


@CURVES.register_module()
def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


@CURVES.register_module()
def linear(progress: float) -> float:
    return 1 - progress


@CURVES.register_module()
def constant(progress: float) -> float:
    return 1.0


@CURVES.register_module()
def sqrt(progress: float) -> float:
    return 1 - math.sqrt(progress)


def build_curve(cfg: Any) -> Curve:
    """Return the curve for a name, a `dict(type=...)` or a function."""
    curve = build(CURVES, cfg)
    for progress in (0.0, 0.25, 0.5, 0.75, 1.0):
        share = curve(progress)
        if not (isinstance(share, int | float) and -1e-12 <= share < math.inf):
            raise ConfigError(
                f'The curve must be finite and >= 0, but at {progress} gives {share!r}.'
            )
    return curve


@CURVES.register_module('wsd')
class WarmupStableDecay:
    """Stays at the peak, then follows the curve `decay` over the last `decay_ratio` of the way."""

    def __init__(self, decay_ratio: float = 0.2, decay: Any = linear) -> None:
        self.decay_ratio = number('decay_ratio', decay_ratio, at_most=1, positive=True)
        self.decay = build_curve(decay)

    def __call__(self, progress: float) -> float:
        left = min(1.0, (1 - progress) / self.decay_ratio)
        # A root would turn a rounding error of 1e-16 at the start of the decay into 1e-8.
        return 1.0 if left > 1 - 1e-12 else self.decay(1 - left)


def progress_at(step: int, span: int, endpoint: bool) -> float:
    """Return how far along `step` is. With `endpoint` the last step of the span gives 1.

    A span of one step starts at the peak, like any other.

    >>> [progress_at(step, 3, endpoint=True) for step in range(5)]
    [0.0, 0.5, 1.0, 1.0, 1.0]
    """
    return 1.0 if step >= span else step / max(1, span - endpoint)
