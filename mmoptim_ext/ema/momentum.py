"""How far the EMA moves at each step, and how much of the first weights it keeps."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.logging import MessageHub
from mmengine.registry import MODELS
from torch import nn

from ..checks import ConfigError
from ..compat.runners import replaced
from ..registry import lookup

_MOST_LEFT = 0.05  # of the first weights, in the EMA at the end of the run


class Momentum:
    """Reads the momentum off an `ema_type` by letting it average a model of two numbers."""

    def __init__(self, ema_cfg: Mapping[str, Any], updates: int | None = None) -> None:
        self.updates = updates
        cls = lookup(MODELS, ema_cfg['type'])
        self.name = cls.__name__
        self.model = nn.ParameterList([torch.tensor([1.0, 5.0], dtype=torch.float64)])
        arguments = {key: ema_cfg[key] for key in ema_cfg if key not in ('type', 'device')}
        try:
            self.averaged = cls(model=self.model, **arguments)
        except (AssertionError, TypeError) as error:
            raise ConfigError(f'Cannot build the average {self.name}: {error}') from error
        self.start = torch.tensor([0.0, 2.0], dtype=torch.float64)
        self.interval = self.averaged.interval
        self.first = self(self.interval)  # this also refuses a type that does not fit

    def __call__(self, step: int) -> float:
        """Return how far the average moves to the weights: 1 at step 0, and 0 between intervals."""
        average = self.averaged.module[0]
        average.copy_(self.start)
        self.averaged.steps.fill_(step)
        # CosineEMA compares the step with `max_iters`, and our steps are updates.
        hub = MessageHub.get_current_instance()
        with replaced(hub, 'get_info', dict(hub.runtime_info, max_iters=self.updates).get):
            self.averaged.update_parameters(self.model)
        momentum, from_two_to_five = average.tolist()
        if abs(from_two_to_five - (2 + 3 * momentum)) > 1e-9:
            raise ConfigError(f'{self.name} is not a weighted mean of two tensors. Use EMAHook.')
        return momentum

    def excess(self, steps: float) -> float:
        """Return the share of the first weights after `steps` if it is too large, and else 0."""
        moves = math.ceil(steps / self.interval)
        left, last, done = 1.0, 0.0, 1
        while done < moves:  # late moves are sampled in blocks
            block = min(done // 20 + 1, moves - done)
            last = self((done + block // 2) * self.interval)
            left *= (1 - last) ** block
            done += block
        # In a plain mean of a few moves, the first weights count as much as the last.
        return left if left > _MOST_LEFT and not math.isclose(left, last) else 0.0
