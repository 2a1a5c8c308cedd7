"""One training run under SafeResumeHook: where it stands, and the saving of its parts' state."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from mmengine.dist import get_dist_info
from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop, Runner

from ..checkpoints.foresight import saves_after
from ..checkpoints.version import KEY, new_record
from ..logs import warn
from .handover import Handover, controllers


@dataclass
class Loaded:
    """State read from a checkpoint; applied in before_train, on a resume only.

    Attributes:
        iteration: Where the run goes on, which a new batch size may have changed.
        record: What this package had added to the checkpoint, in the present format.
        caveats: Why the resume will not be exact.
    """

    iteration: int | None = None
    record: dict[str, Any] = field(default_factory=lambda: dict(parts={}, mid_epoch=False))
    caveats: list[str] = field(default_factory=list)


class RunPart(Hook):
    """A hook that lasts as long as one training run, and may keep state for each rank.

    Attributes:
        name: Its key in a checkpoint.
        saved: From `before_train` on, what `state_dict` returned on this rank of the saved run.
    """

    # After all else that may draw random numbers, and before CheckpointHook.
    priority: int | str = 85
    name = ''
    run: 'Run'
    runner: Runner
    saved: dict[str, Any] = {}

    def attach(self, runner: Runner, stack: contextlib.ExitStack) -> None:
        """Put on `stack` all that must be undone when the run ends, by an exception too."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state


class Run(Hook):
    """Registers the parts for the length of a run, and carries their state through checkpoints.

    Attributes:
        loaded: None unless this run resumes.
        is_mid_epoch: The iteration loop's one epoch lasts to the end of the run.
        repeats_epoch_start: The run resumes in mid-epoch, and has not trained yet.
        is_validated: Has a validation followed the last iteration?
        metrics: Its results, until all hooks have seen them.
    """

    priority = 84  # just before the parts

    def __init__(self, parts: Sequence[RunPart], handover: Handover, loaded: Loaded) -> None:
        self.parts, self.handover = parts, handover
        self.loaded: Loaded | None = loaded
        self.is_mid_epoch = self.is_validated = self.repeats_epoch_start = False
        self._is_counted = False  # has the loop counted the last iteration, and its epoch?
        self.metrics: dict[str, Any] = {}
        self._gathered: list | None = None

    @contextlib.contextmanager
    def attached(self, runner: Runner) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for hook in (self, *self.parts):
                runner.register_hook(hook)
                stack.callback(runner.hooks.remove, hook)
            if not runner.iter:
                self.loaded = None  # it was `load_from`
            elif self.loaded is None or self.loaded.iteration != runner.iter:
                # MMEngine's DeepSpeedStrategy resumes without a word to hooks.
                self.loaded = Loaded()
            for part in self.parts:
                part.run, part.runner = self, runner
                part.attach(runner, stack)
            yield

    def inexact(self, reason: str) -> None:
        warn(f'This resume is not exact: {reason}.')

    def before_train(self, runner: Runner) -> None:
        self.handover.start(runner, is_resumed=bool(self.loaded and self.loaded.iteration))
        self._is_counted = True
        if self.loaded is None:
            return
        record, (rank, world_size) = self.loaded.record, get_dist_info()
        self.is_validated = record.get('validated', False)
        is_epochs = not isinstance(runner.train_loop, IterBasedTrainLoop)
        self.is_mid_epoch = self.repeats_epoch_start = record['mid_epoch'] or not is_epochs
        ranks = record.get('ranks', [])
        if len(ranks) == world_size and ranks[rank] is not None:
            for part in self.parts:
                part.load_state_dict(ranks[rank].get(part.name, {}))
        else:
            self.loaded.caveats.append(
                f'the checkpoint has random state for {len(ranks)} ranks and this run has '
                f'{world_size}, so dropout and augmentation will differ'
            )
        for caveat in self.loaded.caveats:
            self.inexact(caveat)
        self._note_values(runner)

    def _note_values(self, runner: Runner) -> None:
        if self.repeats_epoch_start:
            self._values = [(g, dict(g)) for c in controllers(runner).values() for g in c.groups()]

    def before_train_epoch(self, runner: Runner) -> None:
        if self.repeats_epoch_start:  # a hook that cuts the lr here has done so before
            for group, values in self._values:
                group.update(values)
        self.is_mid_epoch = True

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._gathered = None
        self.is_validated = self._is_counted = self.repeats_epoch_start = False

    def after_train_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        self.is_validated = self._is_counted = False  # a hook may have validated meanwhile
        if saves_after(runner, epoch=False):
            self.gather()

    def after_train_epoch(self, runner: Runner) -> None:
        self.is_mid_epoch = isinstance(runner.train_loop, IterBasedTrainLoop)
        self._is_counted = self.repeats_epoch_start = False
        self.gather()

    def before_val(self, runner: Runner) -> None:
        self._is_counted = True
        self.gather()

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self.is_validated, self.metrics = True, metrics or {}
        self._note_values(runner)  # a missed validation comes before the epoch starts

    def after_train(self, runner: Runner) -> None:
        self._is_counted = True

    def iterations_done(self, runner: Runner) -> int:
        """Ask this at the end of an iteration, or in a validation."""
        return runner.iter + (not self._is_counted)

    def _state(self) -> dict[str, Any]:
        return {part.name: state for part in self.parts if (state := part.state_dict())}

    def gather(self) -> None:
        """Bring every rank's state to rank 0, which saves alone. Every rank must call this."""
        rank, world_size = get_dist_info()
        if world_size > 1:
            state, gathered = self._state(), [None] * world_size
            dist.gather_object(state, None if rank else gathered)
            self._gathered = [state if i == rank else other for i, other in enumerate(gathered)]

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._is_counted:  # FlexibleRunner counts one too many here
            checkpoint['meta'].update(epoch=runner.epoch, iter=runner.iter)
        ranks = self._gathered or [self._state()]
        if not checkpoint.keys() & {'optimizer', 'optim_wrapper'}:  # nobody resumes from this
            ranks = [state and {'random': state['random']} for state in ranks]
        checkpoint[KEY] = new_record(
            dict(schedules=self.handover.state_dict()),
            ranks=ranks,
            mid_epoch=self.is_mid_epoch,
            validated=self.is_validated,
            saved_at=time.time(),
        )
