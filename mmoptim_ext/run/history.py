"""Keeps MMEngine's history of logged scalars from slowing a long run or filling its checkpoints."""

import math
from contextlib import ExitStack
from typing import Any

from mmengine.logging import HistoryBuffer

from ..checks import some
from ..compat.history import fast_updates, pickling_only_data
from ..logs import log
from .part import RunPart

_SAVED_VALUES = 2**17  # for all scalars together, which makes about 2 MB
_SHORT = 1000  # a history of up to this many values is always saved whole


class History(RunPart):
    """A checkpoint keeps the latest values, and at least all that the log can still ask for."""

    def attach(self, stack: ExitStack) -> None:
        stack.enter_context(fast_updates())
        stack.enter_context(pickling_only_data())
        self._has_said = False

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        scalars, trimmed = checkpoint.get('message_hub', {}).get('log_scalars', {}), []
        for key, buffer in scalars.items():
            keep = max(_SHORT, _SAVED_VALUES // len(scalars), self._longest_window(key))
            if type(buffer) is HistoryBuffer and len(buffer.data[0]) > keep:
                values, counts = (array[-int(keep) :] for array in buffer.data)
                scalars[key] = HistoryBuffer(values, counts, buffer.max_length)
                trimmed.append(key)
        if trimmed and not self._has_said:
            self._has_said = True
            log(
                f'Checkpoints now keep only the latest values of {some(trimmed)}. To keep all of '
                "a scalar's values, give it window_size='global' in log_processor.custom_cfg."
            )

    def _longest_window(self, key: str) -> float:
        """Return how many of a scalar's latest values the log can ask for."""
        processor = self.runner.log_processor
        windows = [processor.window_size or math.inf]
        for cfg in processor.custom_cfg:
            if cfg['data_src'] != key.partition('/')[2] or cfg['method_name'] == 'current':
                continue
            size = cfg.get('window_size')
            if size == 'epoch' and self.run.has_epochs and key.startswith('train/'):
                size = len(self.runner.train_dataloader)
            # A statistic of the user's own may read beyond its window.
            is_bounded = cfg['method_name'] in ('mean', 'min', 'max') and isinstance(size, int)
            windows.append(size if is_bounded and size > 0 else math.inf)
        return max(windows)
