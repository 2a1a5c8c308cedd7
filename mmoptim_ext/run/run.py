"""One training run under SafeResumeHook: it calls its parts, and saves their state."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mmengine.dist import get_dist_info
from mmengine.optim import OptimWrapperDict
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from ..checkpoints.version import has_optimizer, new_record, write_run
from ..compat.runners import replaced
from ..update.wrappers import has_epochs
from . import ranks
from .part import RunPart
from .report import Report

_Part = TypeVar('_Part', bound=RunPart)


@dataclass
class Resume:
    """What has been read from a checkpoint.

    Attributes:
        record: What the saved run had added to the checkpoint, in the present format.
        lr: The highest lr of the saved optimizers.
        seed: The saved run's.
        changes: How the config differs from the saved run's.
        is_renumbered: Another batch size has changed the count of iterations done.
        has_other_seed: The config has a seed, and it is not the saved run's.
        has_stale_loader: The config has none, and the loader was built before the seed was known.
    """

    path: str | None = None
    record: dict[str, Any] = field(default_factory=lambda: dict(parts={}, mid_epoch=False))
    lr: float | None = None
    seed: int | None = None
    changes: list[str] = field(default_factory=list)
    is_renumbered: bool = False
    has_other_seed: bool = False
    has_stale_loader: bool = False
    report: Report = field(default_factory=Report)

    @property
    def world_size(self) -> int:
        return self.record.get('world_size') or len(self.record.get('ranks', ()))

    def of_rank_0(self, name: str) -> dict[str, Any]:
        """Return what the part of this name saved on rank 0."""
        states = self.record.get('ranks') or [{}]
        return states[0].get(name, {})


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


class Run:
    """Calls its parts at each event, after the runner's hooks and in the order of `parts`.

    Attributes:
        resume: None unless this run resumes, and None again from its first iteration on.
        repeats_epoch_start: The run resumes in mid-epoch, so hooks see that epoch start twice.
        has_own_state: The checkpoint has a state for each of this run's ranks.
    """

    def __init__(self, runner: Runner, parts: Sequence[RunPart], resume: Resume | None) -> None:
        self.runner, self.parts, self.resume = runner, parts, resume
        self.has_epochs = has_epochs(runner)
        record = resume.record if resume else {}
        self.repeats_epoch_start = bool(resume) and (record['mid_epoch'] or not self.has_epochs)
        self.progress = Progress(
            runner.iter, runner.epoch, self.repeats_epoch_start, record.get('validated', False)
        )
        rank, world_size = get_dist_info()
        states = record.get('ranks', [])
        self.has_own_state = len(states) == world_size and None not in states
        for part in parts:
            part.run, part.runner = self, runner
            part.saved = states[rank].get(part.name, {}) if self.has_own_state else {}
        self._gathered: list | None = None

    def part(self, kind: type[_Part]) -> _Part:
        return next(part for part in self.parts if isinstance(part, kind))

    @property
    def report(self) -> Report:
        """If the run does not resume, added lines are discarded."""
        return self.resume.report if self.resume else Report()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        runner = self.runner
        with contextlib.ExitStack() as stack:
            call_hook = functools.partial(self._call_hook, runner.call_hook)
            stack.enter_context(replaced(runner, 'call_hook', call_hook))
            stack.callback(self._forget_checkpoint)
            for part in self.parts:
                part.attach(stack)
            yield

    def _call_hook(self, call_hooks: Callable, event: str, **arguments: Any) -> None:
        if self.resume and event in ('before_train_iter', 'after_train_epoch'):
            self._forget_checkpoint()
        self.progress.enter(event, self.runner, self.has_epochs, arguments)
        try:
            call_hooks(event, **arguments)
        finally:
            self.progress.events.pop()
        if event == 'before_save_checkpoint':
            self._add_record(arguments['checkpoint'])
            return
        for part in self.parts:
            if hasattr(part, event):
                getattr(part, event)()

    def _forget_checkpoint(self) -> None:
        """Free what was loaded, which holds the state of all ranks."""
        if self.resume:
            self.resume.report.stop_listening()
        self.resume, self.repeats_epoch_start = None, False
        for part in self.parts:
            part.saved = {}

    def _state(self) -> dict[str, Any]:
        return {part.name: state for part in self.parts if (state := part.state_dict())}

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Gather each rank's state on rank 0 for the save in this block. Every rank must enter."""
        for part in self.parts:
            part.prepare_save()
        self._gathered = ranks.to_main(self._state())
        try:
            yield
        finally:
            self._gathered = None

    def _add_record(self, checkpoint: dict[str, Any]) -> None:
        progress, loop = self.progress, self.runner.train_loop
        # MMEngine's count is off by one for most saves by users' hooks.
        if isinstance(loop, EpochBasedTrainLoop | IterBasedTrainLoop):
            checkpoint['meta']['iter'] = progress.iteration
            if self.has_epochs:
                checkpoint['meta']['epoch'] = progress.epoch
        record = new_record({}, mid_epoch=progress.is_mid_epoch, validated=progress.is_validated)
        if has_optimizer(checkpoint):
            if self.resume and 'before_train' in progress.events:  # no part has restored yet
                record['ranks'] = self.resume.record.get('ranks', [])
            else:
                record['ranks'] = self._gathered or [self._state()]
            record['world_size'] = self.runner.world_size
        for part in self.parts:
            part.before_save(checkpoint, record)
        if has_optimizer(checkpoint) or 'identity' in record:
            write_run(checkpoint, record, isinstance(self.runner.optim_wrapper, OptimWrapperDict))
