"""The state of other people's objects that have `state_dict` and `load_state_dict`."""

import contextlib
import copy
import io
import pickle
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

from mmengine.device import get_device
from torch import Tensor

from ..checks import ConfigError
from ..logs import warn
from .unpickling import plain_copy

#: Holds the `state` and its `devices`, or says why it was `refused`. Empty if none is declared.
Snapshot = dict[str, Any]
_NOT_PLAIN = (
    'The state of {} cannot be saved: {}. Its state_dict must return only tensors, arrays, '
    'numbers, strings and containers of them'
)


def declares_state(owner: object) -> bool:
    return all(callable(getattr(owner, name, None)) for name in ('state_dict', 'load_state_dict'))


def snapshot(owner: Any, get_state: Callable[[], Any] | None = None) -> Snapshot:
    """Copy an object's state to the CPU. State that a resume could not load is left out."""
    if not declares_state(owner):
        return {}
    try:
        state = (get_state or owner.state_dict)()
        return dict(state=plain_copy(state), devices=devices_of(state))
    except Exception as error:  # the rest of the checkpoint must still be written
        reason = _NOT_PLAIN.format(type(owner).__name__, error)
        warn(f'{reason}.')
        return dict(refused=reason)


def require_plain_state(owner: Any) -> None:
    state = None
    with contextlib.suppress(Exception):  # it may have no state until it is first used
        state = owner.state_dict() if declares_state(owner) else None
    try:
        plain_copy(state)
    except Exception as error:
        raise ConfigError(f'{_NOT_PLAIN.format(type(owner).__name__, error)}.') from None


def restore(owner: Any, saved: Snapshot) -> str | None:
    """Load a snapshot, which stays as it is. Return what keeps the object from being restored."""
    if not declares_state(owner):
        return None
    if 'state' not in saved:
        return saved.get('refused', f'the checkpoint has no state of {type(owner).__name__}')
    owner.load_state_dict(on_devices(saved['state'], saved.get('devices', [])))
    return None


def devices_of(state: Any) -> list[str]:
    return [tensor.device.type for tensor in _tensors(state)]


def on_devices(state: Any, devices: list[str], default: str = 'cpu') -> Any:
    """Copy a state that is on the CPU. A tensor stays there if this run lacks its device."""
    moved = {
        id(tensor): tensor.detach().to(device).requires_grad_(tensor.requires_grad)
        for tensor, device in zip(_tensors(state), chain(devices, repeat(default)))
        if device == get_device() != 'cpu'
    }
    return copy.deepcopy(state, moved)


def _tensors(state: Any) -> list[Tensor]:
    """Pickle finds the tensors in any kind of container, in an order that saving keeps."""
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Tensor):
                return None
            found.append(value)
            return 0

    Finder(io.BytesIO()).dump(state)
    return found
