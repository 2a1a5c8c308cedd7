"""Where the training data stand, as a checkpoint holds it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from mmengine.dataset import DefaultSampler
from torch.utils.data import DataLoader

from ...checkpoints.declared import Snapshot, declares_state, snapshot
from .passes import Pass, Passes
from .seeking import batch_size


@dataclass
class Position:
    """One rank's place in the data.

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
    def of(cls, passes: Passes, **fields: Any) -> 'Position':
        loader, samplers = passes.loader, passes.samplers()
        is_known = type(samplers[0]) is DefaultSampler or declares_state(samplers[0])
        is_persistent = loader.persistent_workers
        return cls(
            passes.current,
            shape_of(loader),
            [snapshot(sampler) for sampler in samplers],
            snapshot(loader.dataset),
            outline(loader.dataset) if is_persistent else None,
            (passes.has_others and is_persistent) or (passes.is_interrupted and not is_known),
            **fields,
        )

    def for_saving(self, dataset: Any) -> dict[str, Any]:
        first = self.first and self.first.at_start().for_saving(dataset)
        return vars(self) | dict(current=self.current.for_saving(dataset), first=first)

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
