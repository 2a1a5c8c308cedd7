"""Where a run is, and how long it is."""

from dataclasses import dataclass

from mmengine.logging import MessageHub
from mmengine.optim import BaseOptimWrapper

from ..compat.wrappers import accumulation


@dataclass
class Clock:
    """Holds only numbers, so that copying a model that refers to it copies no optimizer.

    Attributes:
        iteration: Iterations done.
        update: Updates done, skipped ones included.
        accumulation: Iterations in one update.
        epoch_length: Iterations in an epoch, once a Runner has started. The iteration loop counts
            its whole run as one epoch.
        max_iters: Iterations in the run, once a Runner has started. The wrapper's own figure is
            not used, since a GAN's `train_step` resets it at each turn.
        has_epochs: Whether anything happens between epochs, once a Runner has started.
    """

    iteration: int = 0
    update: int = 0
    accumulation: int = 1
    epoch_length: int | None = None
    max_iters: int | None = None
    has_epochs: bool | None = None

    def read_wrapper(self, wrapper: BaseOptimWrapper) -> None:
        self.iteration = max(self.iteration, getattr(wrapper, 'inner_count', 0))
        self.accumulation = accumulation(wrapper)

    def read_message_hub(self) -> None:
        """Learn the lengths from the Runner that is training, if one is."""
        info = MessageHub.get_current_instance().runtime_info
        iterations, epochs = info.get('max_iters'), info.get('max_epochs')
        if info.get('loop_stage') == 'train' and iterations and epochs:
            self.max_iters, self.epoch_length = iterations, iterations // epochs
            self.has_epochs = epochs > 1
