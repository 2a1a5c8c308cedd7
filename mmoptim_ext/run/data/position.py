"""The position in the data: what a checkpoint holds, and how both loops resume from it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from ...checkpoints import declared
from ...checkpoints.declared import Snapshot, declares_state, snapshot
from ..part import RunPart
from ..run import Resume
from . import random_state
from .passes import Pass, Passes
from .seeking import batch_size, seek


@dataclass
class Position:
    """One rank's position in the data.

    Attributes:
        current: The loop's latest pass.
        shape: The loader's settings that decide which samples a batch holds.
        samplers: The declared state of the sampler and the batch sampler.
        dataset: The declared state of the main process's data set.
        outline: The data set's pipeline, if its workers persist.
        is_disturbed: Hooks have read from the loader in a way that a resume cannot repeat.
        is_finished: The epoch of `current` is over.
        replaced_at: The last epoch at whose start a hook gave the loop another loader.
        has_restarted: A hook has restarted the persistent workers.
        first: The iteration loop's first pass, from which a replay starts.
        pass_count: Passes that the iteration loop had finished before `current`.
    """

    current: Pass
    shape: dict[str, Any]
    samplers: list[Snapshot] = field(default_factory=list)
    dataset: Snapshot = field(default_factory=dict)
    outline: Any = None
    is_disturbed: bool = False
    is_finished: bool = False
    replaced_at: int | None = None
    has_restarted: bool = True
    first: Pass | None = None
    pass_count: int = 0

    @classmethod
    def read(cls, saved: dict[str, Any], is_mid_epoch: bool) -> 'Position':
        current, shape = saved['current'], saved['shape']
        if 'seeds' not in saved:
            first = saved['first'] and Pass(**saved['first'])
            return dataclasses.replace(cls(**saved), current=Pass(**current), first=first)
        # Format 2 counted only the batches that the loop was given, and kept no digest.
        batches = current['batches']
        old = Pass(
            **{key: current[key] for key in ('random', 'draws_seed', 'seed', 'workers', 'batches')},
            samples=batches * (shape['batch_size'] or 1),
            drawn=batches,
            digest=None,
            next_worker=batches % (shape['num_workers'] or 1),
        )
        fields = dict(outline=saved['dataset'], pass_count=saved['pass_count'])
        return cls(old, shape, is_finished=not is_mid_epoch, **fields)

    def changes(self, loader: DataLoader) -> dict[str, str]:
        now = shape_of(loader)
        return {
            key: f'{key} {old} -> {now[key]}' for key, old in self.shape.items() if old != now[key]
        }


def shape_of(loader: DataLoader) -> dict[str, Any]:
    try:
        length = len(loader)
    except TypeError:  # a stream need not have one
        length = None
    return dict(
        batch_size=batch_size(loader),
        length=length,
        num_workers=loader.num_workers,
        persistent_workers=loader.persistent_workers,
    )


def outline(value: Any, depth: int = 6) -> Any:
    """Return the classes and the simple settings in a data set and its pipeline."""
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if depth and isinstance(value, list | tuple) and len(value) <= 64:
        return [outline(item, depth - 1) for item in value]
    settings = getattr(value, '__dict__', {}).items() if depth else ()
    return [type(value).__name__, *([key, outline(item, depth - 1)] for key, item in settings)]


def saved_position(resume: Resume, own: dict[str, Any] | None = None) -> Position | None:
    """On another number of ranks there is no `own` state, so all use rank 0's."""
    saved = own or resume.of_rank_0('data')
    return Position.read(saved, resume.record['mid_epoch']) if saved else None


def samples_done(runner: Runner, resume: Resume, position: Position) -> int:
    """Return how many samples of the pass each of this run's ranks has to skip."""
    return position.current.samples * resume.world_size // runner.world_size


def has_other_batches(runner: Runner, resume: Resume, position: Position) -> bool:
    is_same_ranks = resume.world_size == runner.world_size
    return not is_same_ranks or 'batch_size' in position.changes(runner.train_dataloader)


class OtherData(RunPart):
    def before_train(self) -> None:
        if self.run.repeats_epoch_start:
            self.run.report.inexact(
                'the loop or the loader is not a stock one, so MMEngine alone restores the '
                'position in the data'
            )


class DataPosition(RunPart):
    """What both loops have in common."""

    passes: Passes

    def _state_of(self, is_in_step: bool, **fields: Any) -> dict[str, Any]:
        """Save no position if a fetched batch is still untrained."""
        if self.run.resume:  # nothing has been trained yet
            return self.saved
        if not is_in_step:
            return {}
        passes, loader, samplers = self.passes, self.passes.loader, self.passes.samplers()
        is_known = type(samplers[0]) is DefaultSampler or declares_state(samplers[0])
        is_persistent = loader.persistent_workers
        position = Position(
            passes.current,
            shape_of(loader),
            [snapshot(sampler) for sampler in samplers],
            snapshot(loader.dataset),
            outline(loader.dataset) if is_persistent else None,
            (passes.has_others and is_persistent) or (passes.is_interrupted and not is_known),
            **fields,
        )
        first = position.first and position.first.at_start().for_saving(loader.dataset)
        return vars(position) | dict(current=passes.current.for_saving(loader.dataset), first=first)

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
        """Return whether seeking needs no batch to be loaded. If so, restore the data set."""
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

    def _report_position(self, where: str, position: Position | None, is_same: bool) -> None:
        now, report = self.passes.current, self.run.report
        is_checked = is_same and position and position.current.digest and not now.offset
        is_checked = is_checked and self.passes.is_plain and not self.passes.is_stream
        report.facts.append(f'data: {where}{", in the saved order" if is_checked else ""}')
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
            'draws may differ. A stream can save its position with state_dict and load_state_dict'
        )
