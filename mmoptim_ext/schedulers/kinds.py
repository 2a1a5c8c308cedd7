"""Tells from a saved state which scheduler wrote it. MMEngine's schedulers do not record that."""

from collections.abc import Mapping
from typing import Any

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
    """Return the name of the scheduler's class.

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
