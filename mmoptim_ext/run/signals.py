"""Saves when the run is told to stop, on request, and by the clock."""

import math
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from mmengine.hooks import EMAHook

from ..logs import log, warn
from . import ranks
from .gradients import can_save_gradients, is_inside_window
from .handover import controllers
from .listener import STOPS, Listener
from .part import RunPart
from .saving import Saving, magnitudes

_Vote = Callable[[], list[int]]


class Signals(RunPart):
    """A handler only records the signal. The ranks act together at the end of an iteration.

    They vote while the batch is computed, so nobody waits for the vote. On several ranks, a signal
    therefore takes effect one iteration later.

    Args:
        listens: Handle SIGTERM, Ctrl-C and SIGUSR1.
        minutes: Save if the last checkpoint is older than this.
        advice: How to resume after a stop.
    """

    def __init__(self, listens: bool, minutes: float | None, advice: str) -> None:
        self.listens, self.seconds, self.advice = listens, 60 * (minutes or math.inf), advice
        self.listener = Listener()

    def attach(self, stack: ExitStack) -> None:
        self.saving = self.run.part(Saving)
        if self.listens and threading.current_thread() is threading.main_thread():
            stack.enter_context(self.listener.listening())

    def _vote_now(self) -> _Vote:
        """The result is the signal to stop by (or 0), and whether a save is asked for or due."""
        received = list(self.listener.received)
        stop = max((number for number in received if number in STOPS), default=0)
        is_due = time.monotonic() > self.saving.latest_time + self.seconds
        return ranks.start_greatest(stop, bool(received), is_due)

    def _start_vote(self) -> _Vote:
        if self.runner.world_size == 1:  # it can wait until the result is needed
            return lambda: self._vote_now()()
        return self._vote_now()

    def before_train_iter(self) -> None:
        self._train_vote = self._start_vote()

    def after_train_iter(self) -> None:
        self._act(*self._train_vote())

    def after_val(self) -> None:
        self._act(*self._vote_now()())

    after_train = after_val

    def _act(self, stop: int, is_asked: int, is_due: int) -> None:
        if not (is_asked or is_due) or self.run.progress.events:  # not within a hook's validation
            return
        unfinished = list(filter(is_inside_window, controllers(self.runner).values()))
        # The timer can wait for the update, which keeps the gradients out of the file.
        if unfinished and not (is_asked and all(map(can_save_gradients, unfinished))):
            return
        served = [number for number in list(self.listener.received) if stop or number not in STOPS]
        self.saving.save_extra()
        latest = self.saving.latest
        saved = f'{latest} is the latest checkpoint' if latest else 'No new checkpoint'
        if stop:
            name, iteration = signal.Signals(stop).name, self.run.progress.iteration
            warn(
                f'Stopped by {name} after iteration {iteration}. {saved}. To resume, {self.advice}.'
            )
            if (work_dir := self.saving.work_dir).may_be_accident:
                warn(
                    f'That command would resume {work_dir.resume_target}, from an earlier run with '
                    'the same config, since this run has no regular checkpoint yet. To resume '
                    f'this run, use `--resume {latest}` once.'
                )
        else:
            log(f'{saved}. Training continues.')
        for number in served:
            if not stop:
                del self.listener.received[number]
            self.listener.pass_on(number)
        if stop:
            raise SystemExit(128 + stop)

    def before_val(self) -> None:
        self._weights = magnitudes(self.runner)
        # Ranks may have unequal shares of the validation, and can vote only while all have some.
        own_batches = len(getattr(self.runner.val_loop, 'dataloader', ()))
        self._shared_batches = -ranks.greatest(-own_batches)
        self._val_vote: _Vote | None = None

    def before_val_iter(self) -> None:
        if self._shared_batches > 0:
            self._shared_batches -= 1
            self._val_vote = self._start_vote()

    def after_val_iter(self) -> None:
        """Interrupt a validation, which may take longer than the cluster waits."""
        vote, self._val_vote = self._val_vote, None
        if not vote or not (stop := vote()[0]):
            return
        averages = [hook for hook in self.runner.hooks if isinstance(hook, EMAHook)]
        for hook in averages:
            hook.after_val_epoch(self.runner)
        # Another hook may have swapped weights too. Then the validation must finish.
        if not ranks.greatest(repr(magnitudes(self.runner)) != repr(self._weights)):
            self._act(stop, True, False)
        self._shared_batches = 0
        for hook in averages:
            hook.before_val_epoch(self.runner)
