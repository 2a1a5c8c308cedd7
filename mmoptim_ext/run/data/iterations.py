"""The position in the data under the iteration loop, which reads one pass after another."""

import functools
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader

from ...checkpoints import declared
from ...compat import data
from ...compat.data import LoopBatches
from ...compat.runners import rebuilt_train_loader, replaced
from .. import ranks
from ..run import Resume
from . import random_state
from .passes import Pass, Passes, set_epoch
from .position import DataPosition, Position, saved_position
from .seeking import read_past

_SKIPPED = object()


class EndlessBatches(LoopBatches):
    """Replaces MMEngine's iterator from the moment that the loop is built.

    Args:
        loader: The loop's.
        opens_pass: Open the first pass at once, as MMEngine does. A resume opens its own.

    Attributes:
        first: The first pass, from which a replay starts.
        planned: Saved passes to open again, by their number.
        given: Real batches that the loop has had.
        to_skip: A resumed loop reads this many batches only to drop them. It gets placeholders.
    """

    def __init__(self, loader: DataLoader, opens_pass: bool) -> None:
        self.passes = Passes(loader)
        self.planned: dict[int, Pass] = {}
        self.given = self.to_skip = 0
        self.passes.is_expected = opens_pass
        super().__init__(loader, opens_pass)
        self.passes.is_expected = False
        self.first, self._opened = self.passes.current, self.batches

    def is_followed(self) -> bool:
        """False if a hook has replaced our pass with another."""
        return self.batches is self._opened

    def restart(self, pass_count: int) -> None:
        """Drop the open pass, and with it its workers."""
        self.batches = self._opened = None
        self.pass_count = pass_count
        if pass_count:
            set_epoch(self.passes.loader, pass_count)

    def close(self) -> None:
        """Ending the workers now is quick. The garbage collector takes seconds for each."""
        self.batches = self._opened = self.passes.upcoming = None
        self.passes.detach()

    def __next__(self) -> Any:
        if self.to_skip:
            self.to_skip -= 1
            return _SKIPPED
        if self.batches is None:
            self._open()
        if self.passes.current is (first := self.first) and not first.batches:
            if first.first_read is None:
                first.first_read = first.drawn, random_state.capture(device=False)
            else:  # this is a replay
                random_state.restore(first.first_read[1])
        try:
            batch = next(self.batches)
        except StopIteration:
            self.pass_count += 1
            set_epoch(self.passes.loader, self.pass_count)
            self._open()
            batch = next(self.batches)
        self.given += 1
        return batch

    def _open(self) -> None:
        passes = self.passes
        passes.is_expected = True
        passes.upcoming = self.planned.pop(self.pass_count, passes.upcoming)
        self.batches = self._opened = iter(passes.loader)
        if not self.pass_count:
            self.first = passes.current

    def skip_iter(self, count: int) -> None:
        """onedl-mmengine skips through this on a resume, after we have found the position."""
        self.to_skip = 0


class _LaterBatches(itertools.chain):
    """Serves a second call of `train`, and starts no workers until then."""

    def skip_iter(self, count: int) -> None:
        read_past(self, count)  # onedl-mmengine's loop leaves this to its iterator


class IterationData(DataPosition):
    """Follows the iteration loop's passes. Where it cannot skip, it replays as MMEngine does."""

    name = 'data'

    def attach(self, stack: ExitStack) -> None:
        loop, loader = self.runner.train_loop, self.runner.train_dataloader
        batches = getattr(loop, 'dataloader_iterator', None)
        if type(batches) is data.StockBatches and not loader.num_workers:
            with random_state.preserved():  # the hook came late, but nothing has been drawn yet
                batches = loop.dataloader_iterator = EndlessBatches(loader, True)
        self.stack = stack
        self.batches: Any = batches
        self._first: Pass | None = None
        self._is_fresh = self.run.resume is None
        if isinstance(batches, EndlessBatches):
            self.passes = batches.passes
            stack.callback(self._close)

    def _close(self) -> None:
        self.batches.close()
        loop = self.runner.train_loop
        loop.dataloader_iterator = _LaterBatches.from_iterable(itertools.repeat(loop.dataloader))

    def _is_followed(self) -> bool:
        is_in_loop = getattr(self.runner.train_loop, 'dataloader_iterator', None) is self.batches
        return (
            is_in_loop and isinstance(self.batches, EndlessBatches) and self.batches.is_followed()
        )

    def state_dict(self) -> dict[str, Any]:
        if not self._is_followed():
            return {}
        is_in_step = self.batches.given == self.run.progress.iteration
        # onedl-mmengine opens the first pass late, so a fresh run looks it up only now.
        first = self.batches.first if self._is_fresh else self._first
        return self._state_of(is_in_step, first=first, pass_count=self.batches.pass_count)

    def before_train_epoch(self) -> None:
        resume, runner = self.run.resume, self.runner
        if not self._is_followed():
            self.run.report.inexact(
                "the loop's batches cannot be followed, so MMEngine reads them again, and random "
                'draws in the data may differ'
            )
        elif resume is not None:
            self._resume(resume, saved_position(resume, self.saved))
            self.batches.given = self.batches.to_skip = runner.iter
            run_iter = functools.partial(self._run_iter, runner.train_loop.run_iter)
            self.stack.enter_context(replaced(runner.train_loop, 'run_iter', run_iter))

    def _run_iter(self, run_iter: Callable, data_batch: Any, *args: Any, **kwargs: Any) -> Any:
        if data_batch is _SKIPPED:  # a custom loop has not skipped, and would train on it
            self.batches.to_skip = 0
            data_batch = next(self.batches)
        return run_iter(data_batch, *args, **kwargs)

    def _resume(self, resume: Resume, position: Position | None) -> None:
        batches_changed = position is not None and self._compare_loader(resume, position)
        if position and self.batches.batches is not None:  # its workers have prefetched
            self._rebuild()
        self._first = position.first if position and not batches_changed else None
        dataset, is_same = self.passes.loader.dataset, True
        unread = declared.snapshot(dataset)
        if can_seek := position is not None and self._can_seek(position):
            self.batches.restart(position.pass_count)
            is_same = self._seek(resume, position, batches_changed)
        # All ranks replay or none does, since a sampler may talk to the others as it is built.
        can_replay = self._first is not None and not resume.has_other_seed
        if ranks.greatest(not can_seek or (can_replay and not is_same)):
            if can_seek:
                self._rebuild()
                declared.restore(dataset, unread)  # the replay moves it on again
            is_same = self._replay(None if batches_changed else position)
            if position and can_seek:
                declared.restore(dataset, position.dataset)
        now = self.passes.current
        where = f'pass {self.batches.pass_count + 1}, after {now.samples or now.batches} samples'
        self._report_position(where, position, is_same)

    def _rebuild(self) -> None:
        """Get fresh samplers from the config. A loader that was given as an object is reused."""
        self.batches.close()
        loop = self.runner.train_loop
        with random_state.preserved():
            loop.dataloader = rebuilt_train_loader(self.runner) or loop.dataloader
        self.batches = loop.dataloader_iterator = EndlessBatches(loop.dataloader, False)
        self.passes = self.batches.passes

    def _replay(self, position: Position | None) -> bool:
        """Load all batches since the start. Return whether the indices were the saved run's."""
        passes = self.passes
        if position:
            first = {0: position.first.at_start()} if position.first else {}
            self.batches.planned = {position.pass_count: position.current.at_start()} | first
            if not (passes.loader.num_workers or (passes.is_plain and not passes.is_stream)):
                self._warn_of_rereading()
        with random_state.preserved():
            read_past(self.batches, self.runner.iter)
        self._first = self.batches.first
        if position is None or position.current.digest is None or passes.is_stream:
            return True
        return passes.current.digest == position.current.digest
