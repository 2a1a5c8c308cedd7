"""Gives validation and checkpoints the averaged weights of a schedule-free optimizer."""

from contextlib import ExitStack
from typing import Any

from mmengine.runner import Runner

from ..checkpoints.foresight import saves_after
from ..runtime.modes import Modes, has_modes
from .handover import controllers
from .run import RunPart


def prepare_optimizers(runner: Runner) -> None:
    """Average the weights, and then gather ZeRO's state, for a save. Every rank must call this."""
    for controller in controllers(runner).values():
        controller.prepare_save()


class Averaging(RunPart):
    """The average stays in the model until the next iteration, and so also after the last."""

    def attach(self, runner: Runner, stack: ExitStack) -> None:
        found = controllers(runner).values()
        for controller in found:
            if has_modes(controller.optimizer) and Modes.name not in controller.parts:
                controller.add(Modes(controller.optimizer))  # another constructor has built it
        self.modes = [p for c in found for p in c.parts.values() if isinstance(p, Modes)]

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        for modes in self.modes:
            modes.train()

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self.modes and saves_after(runner, epoch=False):
            prepare_optimizers(runner)

    def after_train_epoch(self, runner: Runner) -> None:
        if self.modes and saves_after(runner, epoch=True):
            prepare_optimizers(runner)

    def before_val(self, runner: Runner) -> None:
        for modes in self.modes:
            modes.eval()

    after_train = before_val
