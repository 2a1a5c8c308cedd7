"""Under an EMA hook, a checkpoint's `state_dict` is the EMA, and not the live weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..checkpoints.weights import of_module
from ..checks import ConfigError
from ..update.modes import holds_average


def live_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the weights that were training. Empty unless the layout is that of `EMAHook`."""
    saved = checkpoint.get('ema_state_dict')
    if isinstance(saved, Mapping) and 'steps' in saved:  # other trainers use the key too
        return of_module(saved, 'module')
    return {}


def kind_of_weights(checkpoint: Mapping[str, Any]) -> str:
    """Say what `state_dict` holds."""
    if live_weights(checkpoint):
        return 'ema'
    return 'schedule-free' if holds_average(checkpoint.get('optimizer')) else 'live'


def choose_weights(checkpoint: dict[str, Any], choice: str | None, name: Any) -> None:
    """Put the set that `--weights` asks for into `state_dict`."""
    live = live_weights(checkpoint)
    if choice and 'ema_state_dict' in checkpoint and not live:
        raise ConfigError(
            f"The ema_state_dict of {name} is not EMAHook's, so there is no telling which set is "
            'the EMA. Leave --weights out to take its state_dict.'
        )
    if choice == 'live' and live:
        checkpoint['state_dict'].update(live)
    elif choice and (choice == 'live') != (kind_of_weights(checkpoint) == 'live'):
        raise ConfigError(f'{name} has no {choice} weights. Leave --weights out.')
