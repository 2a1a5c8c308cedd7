"""Resumes the data at the next batch, and checks that it is the batch that was next."""

import dataclasses
from typing import Any

from mmengine.runner import Runner

from ...checkpoints import declared
from ..part import RunPart
from ..run import Resume
from . import random_state
from .passes import Passes
from .position import Position
from .seeking import seek


def saved_position(resume: Resume, own: dict[str, Any] | None = None) -> Position | None:
    """On another number of ranks there is no `own` state, and rank 0's stands for all."""
    saved = own or resume.of_rank_0('data')
    return Position.read(saved, resume.record['mid_epoch']) if saved else None


def samples_done(runner: Runner, resume: Resume, position: Position) -> int:
    """Return how many samples of the pass each of this run's ranks has behind it."""
    return position.current.samples * resume.world_size // runner.world_size


def has_other_batches(runner: Runner, resume: Resume, position: Position) -> bool:
    is_same_ranks = resume.world_size == runner.world_size
    return not is_same_ranks or 'batch_size' in position.changes(runner.train_dataloader)


class OtherData(RunPart):
    def before_train(self) -> None:
        if self.run.repeats_epoch_start:
            self.run.report.inexact(
                'the loop or the loader is not a stock one, so only MMEngine finds the place in '
                'the data'
            )


class DataPosition(RunPart):
    """What both loops have in common."""

    passes: Passes

    def _state_of(self, is_in_step: bool, **fields: Any) -> dict[str, Any]:
        """A loop that holds a batch which it has not trained on is not in step with its data."""
        if self.run.resume:  # nothing has been trained yet
            return self.saved
        if not is_in_step:
            return {}
        return Position.of(self.passes, **fields).for_saving(self.passes.loader.dataset)

    def _compare_loader(self, resume: Resume, position: Position) -> bool:
        """Say what has changed, and return whether the samples now fall into other batches."""
        loader, changes = self.passes.loader, position.changes(self.passes.loader)
        if changes:
            resume.report.inexact(f'the loader has changed ({", ".join(changes.values())})')
        if position.is_disturbed:
            resume.report.inexact('a hook has read from the training loader, which moves it on')
        if not getattr(loader, 'in_order', True):
            resume.report.inexact('with in_order=False, the order of batches is left to chance')
        is_same_ranks = resume.world_size == self.runner.world_size
        return not is_same_ranks or bool(changes.keys() & {'batch_size', 'length'})

    def _restore_dataset(self, position: Position) -> bool:
        """Return whether the data set's declared state, in each worker too, can be put back."""
        dataset, report = self.passes.loader.dataset, self.run.report
        refusals = [state.get('refused') for state in position.current.datasets.values()]
        problem = next(filter(None, refusals), None) or declared.restore(dataset, position.dataset)
        report.inexact(problem)
        if is_restored := declared.declares_state(dataset) and not problem:
            report.restored.append(type(dataset).__name__)
        return is_restored

    def _can_seek(self, position: Position) -> bool:
        """Can the place be found without loading batches? If so, the data set is restored."""
        passes = self.passes
        if not passes.is_plain:
            return False
        if passes.is_stream:
            is_same_shards = self.saved and 'num_workers' not in position.changes(passes.loader)
            return bool(is_same_shards) and self._restore_dataset(position)
        self._restore_dataset(position)
        return True

    def _seek(self, resume: Resume, position: Position, batches_changed: bool) -> bool:
        """Return False if the sampler gives other indices than it gave the saved run."""
        now, states = position.current, position.samplers
        if batches_changed and not self.passes.is_stream:
            done = samples_done(self.runner, resume, position)
            now, states = dataclasses.replace(now.at_start(), samples=done, offset=done), []
            now.samplers = now.samplers if self.saved else []
        for sampler, state in zip(self.passes.samplers(), states or [{}, {}]):
            if 'state' in state:
                resume.report.restored.append(type(sampler).__name__)
            else:
                resume.report.inexact(declared.restore(sampler, state))
        with random_state.preserved():
            return seek(self.passes, now, states)

    def _report_place(self, place: str, position: Position | None, is_same: bool) -> None:
        now, report = self.passes.current, self.run.report
        is_checked = is_same and position and position.current.digest and not now.offset
        is_checked = is_checked and self.passes.is_plain and not self.passes.is_stream
        report.facts.append(f'data: {place}{", in the saved order" if is_checked else ""}')
        if not is_same:
            report.inexact(
                f'{type(self.passes.samplers()[0]).__name__} does not give the saved indices '
                'again, so batches may differ. If it has state, give it state_dict and '
                'load_state_dict'
            )
        if position is None and self.run.has_own_state:
            report.inexact("the checkpoint has no state of the data's workers and samplers")

    def _warn_of_rereading(self) -> None:
        self.run.report.inexact(
            f'{type(self.passes.loader.dataset).__name__} had to be read again, so its random '
            'draws may differ. A stream can declare its place with state_dict and load_state_dict'
        )
