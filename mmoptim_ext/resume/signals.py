"""Saves when the run is told to stop, on request, and by the clock."""

import math
import os
import signal
import threading
import time
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from mmengine.dist import all_reduce, barrier, get_world_size
from mmengine.hooks import EMAHook
from mmengine.runner import Runner

from ..logs import log, warn
from .files import Files, magnitudes
from .handover import controllers
from .local_state import can_save_gradients, is_inside_window
from .run import RunPart
from .workers import SIGNALS


def _greatest(*values: int) -> list[int]:
    """Return the greatest of each value over all ranks, so that all decide alike."""
    if get_world_size() == 1:
        return list(values)
    all_reduce(tensor := torch.tensor(values, device='cpu'), 'max')
    return tensor.tolist()


class Signals(RunPart):
    """A handler only takes note. The ranks act together at the end of the iteration.

    Args:
        files: The part that saves.
        listens: Handle SIGTERM, Ctrl-C and SIGUSR1.
        minutes: Save if the last checkpoint is older than this.
    """

    priority = 'LOWEST'

    def __init__(self, files: Files, listens: bool, minutes: float | None) -> None:
        self.files, self.listens, self.seconds = files, listens, 60 * (minutes or math.inf)
        self._received: dict[int, float] = {}  # when each signal came
        self._pid = os.getpid()
        self._own_handlers: dict[int, Any] = {}  # the script's

    def attach(self, runner: Runner, stack: ExitStack) -> None:
        if self.listens and threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                self._own_handlers[number] = signal.signal(number, self._note)
                stack.callback(signal.signal, number, self._own_handlers[number] or signal.SIG_DFL)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked child, such as a pool's, must still be able to die
            signal.signal(number, self._own_handlers[number] or signal.SIG_DFL)
            signal.raise_signal(number)
        elif number == signal.SIGINT and number in self._received:
            # torchrun passes on the Ctrl-C that the terminal may have sent to this process too.
            is_echo = (
                'TORCHELASTIC_RUN_ID' in os.environ
                and time.monotonic() < self._received[number] + 1
            )
            if not is_echo:
                raise KeyboardInterrupt
        elif number == signal.SIGINT:  # not through the log, whose lock this thread may hold
            os.write(2, b'\nSaving after this iteration. Ctrl-C again stops at once.\n')
        self._received.setdefault(number, time.monotonic())

    def _agree(self) -> tuple[int, bool, bool]:
        """Return the signal to stop by (or 0), and whether a save is asked for, or is overdue."""
        received = list(self._received)
        stop = max((n for n in received if n in (signal.SIGTERM, signal.SIGINT)), default=0)
        is_overdue = time.monotonic() > self.files.latest_time + self.seconds
        stop, asked, overdue = _greatest(int(stop), bool(received), is_overdue)
        return stop, bool(asked), bool(overdue)

    def _act(self, runner: Runner, stop: int, is_asked: bool, is_overdue: bool) -> None:
        if not (is_asked or is_overdue):
            return
        unfinished = [c for c in controllers(runner).values() if is_inside_window(c)]
        # The timer can wait for the update, which keeps the gradients out of the file.
        if unfinished and not (is_asked and all(map(can_save_gradients, unfinished))):
            return
        received = [
            n for n in list(self._received) if stop or n not in (signal.SIGTERM, signal.SIGINT)
        ]
        if _greatest(not self.files.is_up_to_date)[0]:
            self.files.save_extra()
            self.files.latest_time = time.monotonic()  # also if it was refused
        barrier()  # a launcher ends the other ranks when the first one exits
        saved = (
            f'{self.files.latest} is the latest checkpoint'
            if self.files.latest
            else 'No new checkpoint'
        )
        if stop:
            warn(
                f'Stopped by {signal.Signals(stop).name} after iteration '
                f'{self.run.iterations_done(runner)}. {saved}. To go on, run the same command with '
                '--resume (or resume=True in the config).'
            )
        else:
            log(f'{saved}. Training goes on.')
        for number in received:
            handler = self._own_handlers[number]
            if not stop:
                del self._received[number]
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, None)
        if stop:
            raise SystemExit(128 + stop)

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self._act(runner, *self._agree())

    after_val = after_train = after_train_iter

    def before_val(self, runner: Runner) -> None:
        self._weights = magnitudes(runner)
        # Ranks may have unequal shares of the validation, and can agree only while all have some.
        self._shared_batches = -_greatest(-len(getattr(runner.val_loop, 'dataloader', ())))[0]

    def after_val_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        """Break off a validation, which may take longer than the cluster waits."""
        if batch_idx >= self._shared_batches or not (stop := self._agree()[0]):
            return
        averages = [hook for hook in runner.hooks if isinstance(hook, EMAHook)]
        for hook in averages:
            hook.after_val_epoch(runner)
        # Another hook may have put other weights in as well. Then the validation must finish.
        if not _greatest(repr(magnitudes(runner)) != repr(self._weights))[0]:
            self._act(runner, stop, True, False)
        self._shared_batches = 0
        for hook in averages:
            hook.before_val_epoch(runner)
