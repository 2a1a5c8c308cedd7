"""Steps schedulers as a training run would, with no training."""

import warnings
from collections.abc import Iterator, Sequence

from ..compat.schedulers import ParamScheduler


def waits_for_validation(scheduler: ParamScheduler) -> bool:
    return getattr(scheduler, 'need_val_args', False)


def iterate(
    schedulers: Sequence[ParamScheduler], iterations: int, epoch_length: int | None
) -> Iterator[int]:
    """Yield each iteration while the groups hold its values. The iteration loop has no epochs.

    Schedulers that wait for validation results are never stepped.
    """
    by_iteration = [s for s in schedulers if not s.by_epoch]
    by_epoch = [s for s in schedulers if s.by_epoch and not waits_for_validation(s)]
    for iteration in range(iterations):
        yield iteration
        ends_epoch = epoch_length and (iteration + 1) % epoch_length == 0
        due = by_iteration + by_epoch if ends_epoch else by_iteration
        if iteration + 1 in (1, epoch_length):
            # MMEngine warns if a scheduler makes its first step before the optimizer has made one.
            with warnings.catch_warnings():
                warnings.simplefilter('ignore', UserWarning)
                for scheduler in due:
                    scheduler.step()
        else:
            for scheduler in due:
                scheduler.step()
