"""The position in the data under the epoch loop."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader

from ...compat import data
from ...compat.runners import has_seed_hook, rebuilt_train_loader, replaced
from ..run import Resume
from . import random_state
from .passes import Pass, Passes, set_epoch
from .position import DataPosition, Position, has_other_batches, outline, saved_position
from .seeking import batch_size, read_past, seek


class EpochData(DataPosition):
    """Follows the epoch loop's loader, also when a hook replaces it."""

    name = 'data'

    def attach(self, stack: ExitStack) -> None:
        self._index_shift = stack.enter_context(ExitStack())
        if self.run.resume and self.run.resume.has_stale_loader:
            loop = self.runner.train_loop
            loop.dataloader = rebuilt_train_loader(self.runner) or loop.dataloader
        self.passes = Passes(self.runner.train_dataloader)
        stack.callback(lambda: self.passes.detach())
        self._is_finished, self._has_restarted = True, False
        self._replaced_at: int | None = None
        self._epoch_start = 0  # the iteration

    def state_dict(self) -> dict[str, Any]:
        is_replaced_now = self.runner.train_dataloader is not self.passes.loader
        is_finished = self._is_finished or not self.run.progress.is_mid_epoch
        trained = self.run.progress.iteration - self._epoch_start
        return self._state_of(
            is_finished or trained == self.passes.current.batches,
            is_finished=is_finished,
            replaced_at=self.run.progress.epoch if is_replaced_now else self._replaced_at,
            has_restarted=self._has_restarted,
        )

    def before_train(self) -> None:
        """At an epoch's end, draw the last pass again. That checks the sampler, and moves it on."""
        resume, passes = self.run.resume, self.passes
        position = resume and saved_position(resume, self.saved)
        if not (resume and position and position.is_finished) or position.replaced_at is not None:
            return
        is_same, last = True, position.current
        if not self._compare_loader(resume, position) and last.random is not None:
            if passes.is_stream and not passes.loader.persistent_workers:
                self._restore_dataset(position)
            elif self._can_seek(position):
                if has_seed_hook(self.runner):
                    set_epoch(passes.loader, self.runner.epoch - 1)
                is_same = self._seek(resume, position, False)
                if passes.is_stream:  # each worker must come to the end of its share
                    list(passes.upcoming)  # type: ignore[arg-type]
                passes.upcoming = None
            elif passes.loader.persistent_workers:
                self._warn_of_rereading()
        self._report_position(f'epoch {self.runner.epoch + 1} from its start', position, is_same)

    def before_train_epoch(self) -> None:
        loader, resume = self.runner.train_dataloader, self.run.resume
        if loader is not self.passes.loader and isinstance(loader, DataLoader):
            self.passes.detach()
            self.passes, self._replaced_at = Passes(loader), self.runner.epoch
        is_restarted = loader is self.passes.loader and not data.keeps_workers(loader)
        self._epoch_start = self.runner.iter
        if resume:
            self._resume(resume, saved_position(resume, self.saved), is_restarted)
        elif is_restarted and self.runner.epoch:
            self._has_restarted = True
        self.passes.is_expected, self._is_finished = True, False

    def _resume(self, resume: Resume, position: Position | None, is_restarted: bool) -> None:
        loader = self.passes.loader
        replaced_at = position.replaced_at if position else None
        is_replaced_again = None not in (replaced_at, self._replaced_at)
        if is_replaced_again and replaced_at != self._replaced_at:
            self._replaced_at = replaced_at
            if has_seed_hook(self.runner):  # it has seen only the loader that is now gone
                set_epoch(loader, self.runner.epoch)
        elif replaced_at is not None and not is_replaced_again:
            resume.report.inexact(
                'a hook had replaced the training loader, and has not done so again, so the run '
                "is back on the config's loader"
            )
        self._has_restarted = bool(position and position.has_restarted)
        if self.run.repeats_epoch_start and not (position and position.is_finished):
            self._enter_epoch(resume, position)
        elif is_replaced_again:
            resume.report.inexact('a hook has built the training loader anew, so it may differ')
        elif position and is_restarted and loader.persistent_workers:
            # A hook that switches the pipeline restarts the workers for an old switch too.
            if position.has_restarted and position.outline == outline(loader.dataset):
                self.passes.upcoming = position.current.on_same_workers()
            self._has_restarted = True
        elif position is None and loader.persistent_workers:
            resume.report.inexact('the random state of persistent workers was not saved')

    def _enter_epoch(self, resume: Resume, position: Position | None) -> None:
        runner, passes, loader, is_same = self.runner, self.passes, self.passes.loader, True
        batches_changed = position is not None and self._compare_loader(resume, position)
        done = min(max(runner.iter - runner.epoch * len(loader), 0), len(loader))
        if position and not resume.is_renumbered:
            done = position.current.batches
        elif position and not has_other_batches(runner, resume, position):
            position = None  # the data set has another size, so only the share done is kept
        if position and self._can_seek(position):
            is_same = self._seek(resume, position, batches_changed)
            passes.current.batches = done
        elif (
            position or passes.is_stream or not passes.is_plain or self._is_format_1_with_workers()
        ):
            self._read_again(position.current.at_start() if position else Pass(), done)
        else:
            samples = done * (batch_size(loader) or 1)
            now = Pass(batches=done, samples=samples, offset=samples)
            now.next_worker = done % (loader.num_workers or 1)
            with random_state.preserved():
                seek(passes, now, [])
        self._epoch_start -= done
        where = f'epoch {runner.epoch + 1}, after batch {done} of {len(loader)}'
        self._report_position(where, position, is_same)
        # The loop numbers its batches from 0, and hooks go by that.
        run_iter = functools.partial(_shifted, runner.train_loop.run_iter, done)
        self._index_shift.enter_context(replaced(runner.train_loop, 'run_iter', run_iter))

    def _is_format_1_with_workers(self) -> bool:
        """Format 1 has no workers' state, but loading the batches again gives it back."""
        resume = self.run.resume
        return bool(resume and resume.record.get('version') == 1 and self.passes.loader.num_workers)

    def _read_again(self, start: Pass, count: int) -> None:
        passes, loader = self.passes, self.passes.loader
        if loader.persistent_workers or not loader.num_workers:
            self._warn_of_rereading()
        data.drop_workers(loader)
        passes.upcoming, passes.is_expected = start, True
        with random_state.preserved():
            read_past(batches := iter(loader), count)
        passes.upcoming = batches

    def after_train_epoch(self) -> None:
        self._index_shift.close()
        self._is_finished = True


def _shifted(run_iter: Callable, shift: int, idx: int, *args: Any, **kwargs: Any) -> Any:
    return run_iter(idx + shift, *args, **kwargs)
