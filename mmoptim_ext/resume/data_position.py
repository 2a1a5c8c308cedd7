"""Resumes the data at the next batch, with the random state of every worker."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch.utils.data import DataLoader

from ..compat import data
from ..compat.runners import replaced
from ..grouping.tensors import unwrap
from . import samplers
from .passes import Pass, Passes, with_progress
from .run import RunPart


class DataPosition(RunPart):
    """Follows the passes over the training data, under either loop."""

    name = 'data'
    priority = 'LOWEST'  # nothing comes between its before_train_epoch and the loop's own reading
    passes: Passes

    def __init__(self, shields_workers: bool) -> None:
        self.shields_workers = shields_workers
        self.is_following = False
        self.pass_count = 0  # under the iteration loop
        self._first = Pass()  # of this process
        self._index_shift = ExitStack()

    def attach(self, runner: Runner, stack: ExitStack) -> None:
        loop, loader = runner.train_loop, runner.train_dataloader
        validation = getattr(runner.val_loop, 'dataloader', None)
        if self.shields_workers and isinstance(validation, DataLoader) and validation is not loader:
            stack.enter_context(Passes(validation, shields_workers=True).attached())
        self.is_epochs = isinstance(loop, EpochBasedTrainLoop)
        self.is_following = isinstance(loader, DataLoader) and (
            self.is_epochs
            or (isinstance(loop, IterBasedTrainLoop) and self._take_over(runner, stack))
        )
        if self.is_following:
            data.drop_workers(loader)
            self.passes = Passes(loader, self.shields_workers)
            stack.enter_context(self.passes.attached())
            stack.enter_context(self._index_shift)

    def _take_over(self, runner: Runner, stack: ExitStack) -> bool:
        """The iteration loop has opened a pass before any hook could see it. Start that again."""
        loop, loader = runner.train_loop, runner.train_dataloader
        if not data.has_stock_iterator(loop):
            return False
        early = data.early_iterator(loop)
        if early is not None and loader.num_workers and not samplers.rewind(loader):
            loop.dataloader_iterator = _shown(loop.dataloader_iterator, runner.iter)
            return False
        if early is not None:
            self._first = Pass(draws_seed=False, seed=data.base_seed(early))
        loop.dataloader_iterator = _Batches(self._endless(loader), runner)
        # Dropping ours ends the workers at once. The garbage collector takes seconds for each.
        unopened = itertools.chain.from_iterable(itertools.repeat(loader))
        stack.callback(setattr, loop, 'dataloader_iterator', unopened)
        return True

    def _endless(self, loader: DataLoader) -> Iterator:
        while True:
            samplers.set_epoch(loader, self.pass_count)
            self.passes.is_expected = True
            yield from loader
            if not self.passes.current.batches:
                raise RuntimeError('The training data have no batch.')
            self.pass_count += 1

    def state_dict(self) -> dict[str, Any]:
        if not self.is_following or self.passes.choose_next:  # no pass has been opened yet
            return self.saved
        loader = self.passes.loader
        return dict(
            current=self.passes.current.state_dict(),
            pass_count=self.pass_count,
            shape=_shape(loader),
            seeds=samplers.seeds(loader),
            dataset=_outline(loader.dataset) if loader.persistent_workers else None,
        )

    def before_train(self, runner: Runner) -> None:
        if not self.is_following:
            if self.run.repeats_epoch_start and not isinstance(
                runner.train_loop, IterBasedTrainLoop
            ):
                self.run.inexact(
                    'the loop or the loader is not a stock one, so the epoch starts over'
                )
            if self.run.loaded is not None and self.run.handover.keeps_saved_seed:
                self._ask_for_seed(runner)
            return
        if self.run.loaded or not self.is_epochs:
            self.passes.choose_next = lambda: self._first
        if self.run.loaded is None:
            return
        self._find_place(runner, self.passes.loader, self.run.loaded.record.get('version') == 1)
        if not self.run.is_mid_epoch:
            data.mark_workers(self.passes.loader)
            self.passes.choose_next = self._new_epoch
        elif self.is_epochs:  # the loop numbers its batches from 0, and hooks go by that
            loop, shift = runner.train_loop, self._first.batches
            run_iter = functools.partial(_shifted, loop.run_iter, shift)
            self._index_shift.enter_context(replaced(loop, 'run_iter', run_iter))

    def before_train_epoch(self, runner: Runner) -> None:
        if self.is_following and self.is_epochs:
            self.passes.is_expected = True
        elif self.is_following and runner.iter:
            unwrap(runner.model).training = False  # see _Batches

    def after_train_epoch(self, runner: Runner) -> None:
        self._index_shift.close()

    def _ask_for_seed(self, runner: Runner) -> None:
        self.run.inexact(
            'the config has no seed, so the data may come in another order; '
            f'set randomness=dict(seed={runner.seed}) to keep it'
        )

    def _find_place(self, runner: Runner, loader: DataLoader, is_format_1: bool) -> None:
        takes_saved_seed = self.saved and self.run.handover.keeps_saved_seed
        if takes_saved_seed and not samplers.set_seeds(loader, self.saved['seeds']):
            self._ask_for_seed(runner)
        now, then = _shape(loader), self.saved.get('shape', {})
        changes = [
            f'{key} {value} -> {now[key]}' for key, value in then.items() if value != now[key]
        ]
        if then == now and samplers.seeds(loader) == self.saved['seeds']:
            self._first = Pass.from_state_dict(self.saved['current'])
            self.pass_count = self.saved['pass_count']
        else:
            self._first.batches = self._count_batches(runner, loader)
            # Format 1 has no workers' state, but loading the batches again gives it back.
            self._first.replays = is_format_1 and loader.num_workers > 0
            if changes:
                self.run.inexact(f'the loader has changed ({", ".join(changes)})')
            elif loader.persistent_workers and (self.is_epochs or self.pass_count):
                self.run.inexact('the random state of persistent workers was not saved')
        if not self.passes.can_skip:
            self._first.replays = self.run.is_mid_epoch
            if loader.persistent_workers or (self._first.replays and not loader.num_workers):
                self.run.inexact('this loader cannot skip, so random draws in the data may differ')

    def _count_batches(self, runner: Runner, loader: DataLoader) -> int:
        """Work the place in the present pass out from the iteration."""
        if self.is_epochs:
            return min(max(runner.iter - runner.epoch * len(loader), 0), len(loader))
        if self.passes.can_skip and samplers.is_endless(loader):
            return runner.iter
        self.pass_count, batches = divmod(runner.iter, len(loader))
        return batches

    def _new_epoch(self) -> Pass:
        """Let persistent workers go on, unless a hook restarts them for a new pipeline.

        On a resume such hooks restart them for an old switch too, so the data set is compared.
        """
        loader = self.passes.loader
        is_restarted = not data.drop_workers(loader)
        is_switched = is_restarted and self.saved.get('dataset') not in (
            None,
            _outline(loader.dataset),
        )
        return (
            Pass()
            if is_switched or not loader.persistent_workers
            else self._first.on_same_workers()
        )


def _shifted(run_iter: Callable, shift: int, idx: int, *args: Any, **kwargs: Any) -> Any:
    return run_iter(idx + shift, *args, **kwargs)


class _Batches:
    """Takes the place of the iteration loop's iterator, and ignores the loop's own skipping.

    Not every loop skips. But each calls `model.train()` before a real batch, and not before that.
    """

    def __init__(self, batches: Iterator, runner: Runner) -> None:
        self.batches, self.to_ignore = batches, runner.iter
        self.model = unwrap(runner.model)  # DeepSpeed's engine never sets its own `training`

    def __iter__(self) -> Iterator:
        return self

    def __next__(self) -> Any:
        if self.to_ignore and not self.model.training:
            self.to_ignore -= 1
            return None
        self.to_ignore = 0
        return next(self.batches)

    def skip_iter(self, count: int) -> None:
        """onedl-mmengine skips through this."""


def _shown(batches: Iterator, count: int) -> Iterator:
    return itertools.chain(with_progress(batches, count), batches) if count else batches


def _shape(loader: DataLoader) -> dict[str, Any]:
    return dict(
        batch_size=getattr(loader.batch_sampler, 'batch_size', None),
        length=len(loader),
        num_workers=loader.num_workers,
        persistent_workers=loader.persistent_workers,
    )


def _outline(value: Any, depth: int = 6) -> Any:
    """Return the classes and the simple settings in a data set and its pipeline."""
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if depth and isinstance(value, list | tuple) and len(value) <= 64:
        return [_outline(item, depth - 1) for item in value]
    settings = getattr(value, '__dict__', {}).items() if depth else ()
    return [type(value).__name__, *([key, _outline(item, depth - 1)] for key, item in settings)]
