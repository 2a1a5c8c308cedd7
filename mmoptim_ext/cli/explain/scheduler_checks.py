"""Finds schedulers that do not do what a config seems to say. `train` warns of them too."""

from collections.abc import Iterable, Iterator

from ...compat.schedulers import ParamScheduler
from ...schedulers.replay import waits_for_validation
from ...update.wrappers import real_groups

# These arguments of stock schedulers ignore a group's factor. Each has what to use instead.
_ABSOLUTE = {
    'eta_max': 'a list with a value for each group, or WarmupAnnealingLR',
    'eta_min': "eta_min_ratio where the scheduler has it, or WarmupAnnealingLR's end_ratio",
    'min_values': 'a list with a value for each group',
}


def _one_value_for_all(scheduler: ParamScheduler, key: str) -> float | None:
    """Return the scheduler's argument, if it gives every group the same number."""
    value = getattr(scheduler, key, None)
    if isinstance(value, list | tuple) and len(set(value)) == 1:
        value = value[0]
    return value if isinstance(value, int | float) else None


def scheduler_warnings(schedulers: Iterable[ParamScheduler], has_epochs: bool) -> Iterator[str]:
    for scheduler in schedulers:
        name, param = type(scheduler).__name__, scheduler.param_name
        if scheduler.by_epoch and not has_epochs and not waits_for_validation(scheduler):
            yield (
                f'{name} never steps: it counts epochs, and this run has none. Give it '
                'by_epoch=False.'
            )
        groups = real_groups(scheduler.optimizer)
        factors = {str(g.get(f'{param}_scale', g.get(f'initial_{param}'))) for g in groups}
        for key, instead in _ABSOLUTE.items():
            if len(factors) > 1 and (value := _one_value_for_all(scheduler, key)):
                yield (
                    f"{name}'s {key.removesuffix('s')}={value:g} is the same for every group, "
                    f'so the {param} factors do not apply to it. Use {instead}.'
                )
