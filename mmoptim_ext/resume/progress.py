"""Carries over from a checkpoint how far the schedules and the count of updates have come."""

from collections.abc import Mapping
from typing import Any

from ..wrappers import accumulation
from .group_values import carry_schedule, refit_schedulers


class Progress:
    """Applied while the optimizer loads, and finished once all schedulers are built and loaded.

    `sources` has, for each group, the saved groups to take values from, best first.
    """

    def __init__(self, sources: list[list[Mapping]], saved: Mapping, updates: int | None) -> None:
        self.sources = sources
        self.is_count_known = updates is not None
        steps = (
            state.get('step', 0) for state in saved['state'].values() if isinstance(state, dict)
        )
        self.updates = int(max(map(float, steps), default=0)) if updates is None else updates
        self.waiting: list[bool] = []

    def apply(self, groups: list[dict], clock: Any) -> None:
        clock.updates = self.updates
        # runner.resume() builds the schedulers only after it has loaded the optimizer.
        self.waiting = [not any(key.startswith('initial_') for key in group) for group in groups]
        for group, candidates in zip(groups, self.sources):
            carry_schedule(group, candidates)

    def finish(self, clock: Any, wrapper: Any) -> None:
        for group, candidates, waiting in zip(wrapper.param_groups, self.sources, self.waiting):
            if waiting:
                carry_schedule(group, candidates)
        refit_schedulers(wrapper)
        if not self.is_count_known:  # SGD keeps no step, but the Runner has told the wrapper
            done = getattr(wrapper, 'inner_count', 0) // accumulation(wrapper)
            clock.updates = max(clock.updates, done)
