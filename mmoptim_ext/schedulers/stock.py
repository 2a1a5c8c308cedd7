"""Recognizes MMEngine's schedulers by their saved state, and steps them without training."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..compat.schedulers import ParamScheduler

_TELLTALE_KEYS = {
    'patience': 'ReduceOnPlateau',
    'total_steps': 'OneCycle',
    'periods': 'CosineRestart',
    'T_max': 'CosineAnnealing',
    'start_factor': 'Linear',
    'milestones': 'MultiStep',
    'step_size': 'Step',
    'power': 'Poly',
    'factor': 'Constant',
    'gamma': 'Exponential',
}


def kind_of_state(state: Mapping[str, Any]) -> str:
    """Return the name of the scheduler's class, which MMEngine's do not record.

    >>> kind_of_state({'T_max': 10, 'param_name': 'lr'})
    'CosineAnnealingLR'
    """
    if 'kind' in state and 'version' in state:
        return state['kind']
    family = next((name for key, name in _TELLTALE_KEYS.items() if key in state), None)
    if family is None:
        return 'another scheduler'
    suffixes = {'lr': 'LR', 'momentum': 'Momentum'}
    return family + suffixes.get(state.get('param_name', 'lr'), 'ParamScheduler')


def mismatch(saved: str, wanted: str) -> str:
    return (
        f'The checkpoint has the state of {saved} where the config has {wanted}. To follow the '
        "config's schedule from the present step, pass --new-schedule, or use "
        'SafeResumeHook(new_schedule=True).'
    )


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
        for scheduler in by_iteration + by_epoch if ends_epoch else by_iteration:
            scheduler.step()
