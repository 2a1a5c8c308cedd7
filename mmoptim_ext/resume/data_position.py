"""Resumes the data at the next batch, with the random state of every worker."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from mmengine.runner import IterBasedTrainLoop, Runner
from torch.utils.data import DataLoader

from ..compat import data
from ..compat.runners import replaced
from . import samplers
from .passes import Pass, Passes, can_skip, with_progress
from .run import RunPart


class DataPosition(RunPart):
    """Follows the passes over the training data, under either loop."""

    name = 'data'

    def __init__(self, shields_workers: bool) -> None:
        self.shields_workers = shields_workers
        self.passes: Passes | None = None
        self.pass_count = 0  # under the iteration loop
        self._first_index = 0  # of the present epoch's batches, under the epoch loop

    def attach(self, runner: Runner, stack: ExitStack) -> None:
        loop, loader = runner.train_loop, runner.train_dataloader
        validation = getattr(runner.val_loop, 'dataloader', None)
        if self.shields_workers and isinstance(validation, DataLoader) and validation is not loader:
            stack.enter_context(Passes(validation, shields_workers=True).attached())
        if not isinstance(loader, DataLoader):
            return
        self.is_epochs = not isinstance(loop, IterBasedTrainLoop)
        self._early_seed: int | None = None
        if self.is_epochs:
            run_iter = functools.partial(self._run_iter, loop.run_iter)
            stack.enter_context(replaced(loop, 'run_iter', run_iter))
        elif not self._take_over(runner):
            return
        data.drop_workers(loader)
        self.passes = Passes(loader, self.shields_workers)
        stack.enter_context(self.passes.attached())

    def _take_over(self, runner: Runner) -> bool:
        """The iteration loop has opened a pass before any hook could see it. Start that again."""
        loop, loader = runner.train_loop, runner.train_dataloader
        if not data.has_stock_iterator(loop):
            return False
        early = data.early_iterator(loop)
        if early is not None and loader.num_workers and not samplers.rewind(loader):
            loop.dataloader_iterator = _shown(loop.dataloader_iterator, runner.iter)
            return False
        self._early_seed = data.base_seed(early)
        loop.dataloader_iterator = _Batches(self._endless(loader), runner)
        return True

    def _endless(self, loader: DataLoader) -> Iterator:
        while True:
            samplers.set_epoch(loader, self.pass_count)
            yield from loader
            assert self.passes is not None
            if not self.passes.current.batches:
                raise RuntimeError('The training data have no batch.')
            self.pass_count += 1

    def _run_iter(self, run_iter: Callable, idx: int, *args: Any, **kwargs: Any) -> Any:
        return run_iter(idx + self._first_index, *args, **kwargs)

    def after_train_epoch(self, runner: Runner) -> None:
        self._first_index = 0

    def state_dict(self) -> dict[str, Any]:
        if self.passes is None:
            return {}
        loader = self.passes.loader
        if self.passes.choose_next and self.saved:  # a resumed run that has not opened a pass yet
            return self.saved
        return dict(
            current=self.passes.current.state_dict(),
            pass_count=self.pass_count,
            shape=_shape(loader),
            seeds=_seeds(loader),
            dataset=_outline(loader.dataset) if loader.persistent_workers else None,
        )

    def before_train(self, runner: Runner) -> None:
        if self.passes is None:
            if self.run.repeats_epoch_start and not isinstance(
                runner.train_loop, IterBasedTrainLoop
            ):
                self.run.inexact('the data do not come from a DataLoader, so the epoch starts over')
            return
        loader = self.passes.loader
        self._resumed = Pass(draws_seed=self._early_seed is None, seed=self._early_seed)
        if self.run.loaded is not None:
            if self.saved and self.run.handover.keeps_saved_seed:
                _set_seeds(loader, self.saved['seeds'])
            self._find_place(runner, loader)
            if not self.run.is_mid_epoch:
                data.mark_workers(loader)
        is_new_epoch = self.run.loaded is not None and not self.run.is_mid_epoch
        self.passes.choose_next = self._new_epoch if is_new_epoch else lambda: self._resumed
        self._first_index = self._resumed.batches if self.is_epochs and not is_new_epoch else 0

    def _find_place(self, runner: Runner, loader: DataLoader) -> None:
        shape, then = _shape(loader), self.saved.get('shape')
        if then == shape and _seeds(loader) == self.saved['seeds']:
            self._resumed = Pass.from_state_dict(self.saved['current'])
            self.pass_count = self.saved['pass_count']
        else:
            self._resumed.batches = self._count_batches(runner, loader)
            # Format 1 has no workers' state, but loading the batches again gives it back.
            is_format_1 = self.run.loaded is not None and self.run.loaded.record.get('version') == 1
            self._resumed.replays = is_format_1 and loader.num_workers > 0
            if then and then != shape:
                changes = [
                    f'{key} {then[key]} -> {now}' for key, now in shape.items() if then[key] != now
                ]
                self.run.inexact(
                    f'the loader has changed ({", ".join(changes)}), and so may augmentation'
                )
            elif loader.persistent_workers and (self.is_epochs or self.pass_count):
                self.run.inexact('the random state of persistent workers was not saved')
        if not can_skip(loader) and self.run.is_mid_epoch:
            self._resumed.replays, self._resumed.workers = True, {}
            if loader.persistent_workers or not loader.num_workers:
                self.run.inexact(
                    'batches are read again, so a data set that draws at random may differ'
                )

    def _count_batches(self, runner: Runner, loader: DataLoader) -> int:
        """Work the place in the present pass out from the iteration."""
        if self.is_epochs:
            return min(max(runner.iter - runner.epoch * len(loader), 0), len(loader))
        if can_skip(loader) and samplers.rewind(loader) and samplers.is_endless(loader):
            return runner.iter
        self.pass_count, batches = divmod(runner.iter, len(loader))
        return batches

    def _new_epoch(self) -> Pass:
        """Let persistent workers go on, unless a hook restarts them for a new pipeline.

        On a resume such hooks restart them for an old switch too, so the data set is compared.
        """
        assert self.passes is not None
        loader = self.passes.loader
        is_untouched = data.drop_workers(loader)
        if loader.persistent_workers and (
            is_untouched
            or self.saved.get('dataset', _outline(loader.dataset)) == _outline(loader.dataset)
        ):
            return Pass(draws_seed=False, seed=self._resumed.seed, workers=self._resumed.workers)
        return Pass()


class _Batches:
    """Takes the place of the iteration loop's iterator, and ignores the loop's own skipping."""

    def __init__(self, batches: Iterator, runner: Runner) -> None:
        self.batches, self.model, self.to_ignore = batches, runner.model, runner.iter
        if runner.iter:  # the loop calls train() before each real batch, and not while it skips
            self.model.eval()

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


def _seeds(loader: DataLoader) -> list[int | None]:
    """Return the seeds that a Runner gives to the sampler and to the workers."""
    init = getattr(loader.worker_init_fn, 'keywords', {})
    seeds = getattr(samplers.sampler_of(loader), 'seed', None), init.get('seed')
    return [None if seed is None else int(seed) for seed in seeds]


def _set_seeds(loader: DataLoader, seeds: list[int | None]) -> None:
    now = _seeds(loader)
    if None not in (now[0], seeds[0]):
        samplers.sampler_of(loader).seed = seeds[0]  # read when the first index is drawn
    if None not in (now[1], seeds[1]):
        loader.worker_init_fn.keywords['seed'] = seeds[1]  # type: ignore[union-attr]


def _outline(value: Any, depth: int = 6) -> Any:
    """Return the classes and the simple settings in a data set and its pipeline."""
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if depth and isinstance(value, list | tuple) and len(value) <= 64:
        return [_outline(item, depth - 1) for item in value]
    settings = getattr(value, '__dict__', {}).items() if depth else ()
    return [type(value).__name__, *([key, _outline(item, depth - 1)] for key, item in settings)]
