"""Gives validation the averaged weights of a schedule-free optimizer."""

from contextlib import ExitStack

from ..update.modes import Modes, has_modes
from .handover import controllers
from .part import RunPart


class ScheduleFree(RunPart):
    """The average stays in the model until the next iteration, and so also after the last."""

    def attach(self, stack: ExitStack) -> None:
        found = controllers(self.runner).values()
        for controller in found:
            if has_modes(controller.optimizer) and Modes.name not in controller.parts:
                controller.add(Modes(controller.optimizer))  # another constructor has built it
        self.modes = [p for c in found for p in c.parts.values() if isinstance(p, Modes)]
        for modes in self.modes:
            modes.is_driven = True

    def before_train_iter(self) -> None:
        for modes in self.modes:
            modes.train()

    def before_val(self) -> None:
        for modes in self.modes:
            modes.eval()

    after_train = before_val
