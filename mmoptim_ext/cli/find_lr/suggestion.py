"""Reads a curve of loss against lr: whether it has diverged, and which lr it suggests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_HIGH_IN_A_ROW = 4  # with small batches, fewer high losses in a row happen by chance
_STANDARD_ERRORS = 4.5  # noise alone passes this in about one sweep of a hundred
_LEAST_FALL = 1e-3  # as a share of the loss; less may be rounding
_MARGIN = 3  # the loss lags behind the lr, and a long run needs a lower lr than a few updates do


class Curve(NamedTuple):
    """The base lr and the finite loss of each update, and whether divergence ended the sweep."""

    lrs: Sequence[float]
    losses: Sequence[float]
    diverged: bool


class Suggestion(NamedTuple):
    """An lr, or else None and what to try next."""

    lr: float | None
    advice: str = ''


def _window(losses: Sequence[float]) -> int:
    """Return an odd width of about a tenth of the curve."""
    return max(5, len(losses) // 20 * 2 + 1)


def smooth(losses: Sequence[float]) -> np.ndarray:
    """Return a centred running median, which does not lag, and ignores spikes and the blow-up."""
    half = _window(losses) // 2
    windows = (losses[max(0, i - half) : i + half + 1] for i in range(len(losses)))
    return np.array([np.median(window) for window in windows])


def has_diverged(losses: Sequence[float]) -> bool:
    """Whether the loss stays above four times its best, and above all of the curve's first half."""
    earlier, latest = losses[:-_HIGH_IN_A_ROW], losses[-_HIGH_IN_A_ROW:]
    if len(earlier) < _HIGH_IN_A_ROW or min(latest) <= max(losses[: len(losses) // 2]):
        return False
    best = smooth(earlier).min()
    return bool(min(latest) > best + 3 * abs(best))


def _falls(losses: Sequence[float]) -> bool:
    """Whether some stretch lies further below the early losses than noise explains (Welch's t)."""
    window = _window(losses)
    # Spikes would inflate the noise. So a rise above the start is capped at the greatest fall.
    capped = np.minimum(losses, 2 * np.median(losses[:window]) - min(losses))
    for i in range(window, len(losses) - window + 1):
        early, late = capped[: max(window, i // 2 + 1)], capped[i : i + window]
        error = np.sqrt(early.var(ddof=1) / len(early) + late.var(ddof=1) / window)
        least = max(_STANDARD_ERRORS * error, _LEAST_FALL * abs(early.mean()))
        if early.mean() - late.mean() > least:
            return True
    return False


def _advice_without_a_fall(curve: Curve) -> str:
    lrs, losses, diverged = curve
    has_risen = smooth(losses)[-1] > max(losses[: len(losses) // 2])
    if diverged and not has_risen and not has_diverged(losses):
        return (
            f'The loss stops being finite after lr {lrs[-1]:.2g}, with no rise before that. If a '
            'bad batch is the cause, use our constructors, which skip it. Else lower --start.'
        )
    if not diverged and not has_risen:
        return (
            f'The loss does not fall by more than its noise. Try --start {lrs[0] / 100:.0e} '
            f'--stop {lrs[-1] * 100:.0e} --steps {3 * len(lrs)}, or a larger batch.'
        )
    return (
        f'The loss has risen by lr {lrs[-1]:.2g}, with no clear fall before that. Try '
        f'--start {lrs[-1] / 1e5:.0e} --stop {lrs[-1]:.0e} --steps {max(100, 3 * len(lrs))}.'
    )


def suggest_lr(curve: Curve) -> Suggestion:
    """Suggest a third of the lr in the middle of the valley.

    The valley is where the loss has made more than half of its fall. Its middle depends on many
    batches. The lowest point and the steepest slope depend on few, and move more with the seed.
    """
    lrs, losses, diverged = curve
    if len(lrs) < 2:
        return Suggestion(None, 'The loss is not finite at once. Lower --start, or check the data.')
    smoothed, window = smooth(losses), _window(losses)
    fall = np.median(losses[:window]) - smoothed.min()
    if fall <= 0 or not _falls(losses):
        return Suggestion(None, _advice_without_a_fall(curve))
    depth = np.maximum(0, smoothed.min() + fall / 2 - smoothed)
    is_still_falling = depth[-1] > 0 and smoothed[-window] - smoothed[-1] > 0.05 * fall
    if is_still_falling and not diverged:
        advice = f'The loss is still falling at the last lr. Try --stop {lrs[-1] * 100:.0e}.'
        return Suggestion(None, advice)
    # The middle has half of the valley's area on each side.
    middle = np.exp(np.interp(depth.sum() / 2, depth.cumsum() - depth / 2, np.log(lrs)))
    return Suggestion(float(f'{middle / _MARGIN:.2g}'))
