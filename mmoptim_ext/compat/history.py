"""The insides of MMEngine's history of a logged scalar. Read in 0.10.6 to 0.11.

`HistoryBuffer.update` copies the whole history, of up to a million values, in order to add one.
"""

import weakref
from contextlib import AbstractContextManager

import numpy as np
from mmengine.logging import HistoryBuffer

from .runners import replaced


class _Store:
    """A buffer's values and counts, in arrays with room to spare. The buffer gets views of them."""

    def __init__(self, buffer: HistoryBuffer) -> None:
        self.end = len(buffer.data[0])
        self.arrays = [np.pad(array, (0, self.end // 4 + 100)) for array in buffer.data]
        self._share(buffer)

    def _share(self, buffer: HistoryBuffer) -> None:
        self.views = [array[: self.end][-buffer.max_length :] for array in self.arrays]
        buffer._log_history, buffer._count_history = self.views

    def append(self, buffer: HistoryBuffer, *entry: float) -> bool:
        """Return False if the arrays are full, outdated, or of too narrow a type."""
        for array, view, present, number in zip(self.arrays, self.views, buffer.data, entry):
            fits = np.can_cast(np.asarray(number).dtype, array.dtype)
            if not fits or present is not view or self.end == len(array):
                return False
            array[self.end] = number
        self.end += 1
        self._share(buffer)
        return True


def fast_updates() -> AbstractContextManager:
    """In this block all buffers append in place. They keep their class, and hold the same data."""
    stock_update = HistoryBuffer.update
    stores: weakref.WeakKeyDictionary[HistoryBuffer, _Store] = weakref.WeakKeyDictionary()

    def update(buffer: HistoryBuffer, log_val: float, count: int = 1) -> None:
        store = stores.get(buffer)
        is_valid = isinstance(log_val, int | float) and isinstance(count, int | float)
        if not (is_valid and store and store.append(buffer, log_val, count)):
            stock_update(buffer, log_val, count)
            stores[buffer] = _Store(buffer)

    return replaced(HistoryBuffer, 'update', update)


def pickling_only_data() -> AbstractContextManager:
    """Otherwise each buffer pickles all registered statistics, and loading those runs code."""

    def state(buffer: HistoryBuffer) -> dict:
        return {key: value for key, value in vars(buffer).items() if key != 'statistics_methods'}

    return replaced(HistoryBuffer, '__getstate__', state)
