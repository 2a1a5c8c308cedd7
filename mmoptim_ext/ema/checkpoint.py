"""Under an EMA hook, a checkpoint's `state_dict` is the EMA, and the live weights lie aside."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def live_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the weights that were training. Empty unless the layout is that of `EMAHook`."""
    saved = checkpoint.get('ema_state_dict')
    if not (isinstance(saved, Mapping) and 'steps' in saved):  # other trainers use the key too
        return {}
    return {key.removeprefix('module.'): saved[key] for key in saved if key.startswith('module.')}
