"""Where the run is. Only this file changes these numbers."""

from dataclasses import dataclass, field
from typing import Any

from mmengine.runner import Runner


@dataclass
class Progress:
    """Counts what is done. A loop's own counts lag behind while its hooks run.

    Attributes:
        iteration: Iterations done.
        epoch: Epochs done.
        is_mid_epoch: An epoch has begun. The iteration loop's one epoch lasts the whole run.
        is_validated: A validation has followed the last iteration.
        metrics: The results of the last validation.
        events: The hook events that are under way, outermost first. A hook may itself validate.
    """

    iteration: int
    epoch: int
    is_mid_epoch: bool = False
    is_validated: bool = False
    metrics: dict[str, Any] = field(default_factory=dict)
    events: list[str] = field(default_factory=list)

    def enter(self, event: str, runner: Runner, has_epochs: bool, arguments: dict) -> None:
        """Call this before the hooks of an event, so that a save by one of them counts it."""
        if event == 'before_train_epoch':
            self.is_mid_epoch = True
        elif event == 'after_train_iter':
            self.iteration, self.is_validated = runner.iter + 1, False
        elif event == 'after_train_epoch' and has_epochs:
            self.epoch, self.is_mid_epoch = runner.epoch + 1, False
            self.is_validated = False
        elif event == 'after_val_epoch':
            self.metrics = arguments.get('metrics') or {}
            self.is_validated |= not self.events  # a hook's own validation is not the loop's
        self.events.append(event)

    def leave(self) -> None:
        self.events.pop()
