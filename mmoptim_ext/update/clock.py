"""Where a run is, and how long it is."""

from dataclasses import dataclass

from mmengine.logging import MessageHub
from mmengine.optim import BaseOptimWrapper

from ..compat.wrappers import accumulation, max_iters


@dataclass
class Clock:
    """Holds only numbers, so that copying a model that refers to it copies no optimizer.

    Attributes:
        iteration: Iterations done.
        update: Updates done, skipped ones included.
        accumulation: Iterations in one update.
        epoch_length: Iterations in an epoch, once a Runner has started. The iteration loop counts
            its whole run as one epoch.
        max_iters: Iterations in the run, once a Runner has started.
    """

    iteration: int = 0
    update: int = 0
    accumulation: int = 1
    epoch_length: int | None = None
    max_iters: int | None = None

    def read_wrapper(self, wrapper: BaseOptimWrapper) -> None:
        self.iteration = max(self.iteration, getattr(wrapper, 'inner_count', 0))
        self.accumulation = accumulation(wrapper)
        self.max_iters = max_iters(wrapper) or self.max_iters

    def read_message_hub(self) -> None:
        """Learn the lengths from the Runner that is training, if one is."""
        info = MessageHub.get_current_instance().runtime_info
        iterations, epochs = info.get('max_iters'), info.get('max_epochs')
        # The hub may be another Runner's. It is ours if it trains, and for as long as we do.
        is_training = info.get('loop_stage') == 'train' and self.max_iters in (None, iterations)
        if is_training and iterations and epochs:
            self.max_iters, self.epoch_length = iterations, iterations // epochs
