"""The state of other people's objects that have `state_dict` and `load_state_dict`."""

import copy
from collections.abc import Callable
from typing import Any

from ..logs import warn
from .unpickling import plain_copy

#: Holds the `state`, or says why it was `refused`. It is empty if the object declares none.
Snapshot = dict[str, Any]


def declares_state(owner: object) -> bool:
    return all(callable(getattr(owner, name, None)) for name in ('state_dict', 'load_state_dict'))


def snapshot(owner: Any, get_state: Callable[[], Any] | None = None) -> Snapshot:
    """Copy an object's state to the CPU. State that a resume could not load is left out."""
    if not declares_state(owner):
        return {}
    try:
        return dict(state=plain_copy((get_state or owner.state_dict)()))
    except Exception as error:  # the rest of the checkpoint must still be written
        reason = (
            f'The state of {type(owner).__name__} is not saved: {error}. Its state_dict must '
            'return only tensors, arrays, numbers, strings and containers of them'
        )
        warn(f'{reason}.')
        return dict(refused=reason)


def restore(owner: Any, saved: Snapshot) -> str | None:
    """Load a snapshot, which stays as it is. Return what keeps the object from being restored."""
    if not declares_state(owner):
        return None
    if 'state' not in saved:
        return saved.get('refused', f'the checkpoint has no state of {type(owner).__name__}')
    owner.load_state_dict(copy.deepcopy(saved['state']))
    return None
