"""Under an EMA hook, a checkpoint's `state_dict` is the average, and the live weights lie aside."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def live_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the weights that were training, from a checkpoint of either hook."""
    saved = checkpoint['ema_state_dict']
    return {key.removeprefix('module.'): saved[key] for key in saved if key.startswith('module.')}
