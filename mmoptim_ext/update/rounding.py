"""Warns when the learning rate is too small to move half-precision weights."""

import re
from collections import Counter
from typing import Any

import torch

from ..compat.fsdp import local_share
from ..logs import warn
from .engines import engine_of
from .part import Part

# The options by which optimizers keep what rounding would lose.
_KEEPING_OPTIONS = re.compile('kahan|master_weight|stochastic_round')


class Rounding(Part):
    """Compares the weights with a step as large as the lr, which is about what Adam takes."""

    name = 'rounding'
    has_warned = False

    def on_start(self) -> None:
        if self.has_warned or engine_of(self.controller.wrapper):  # an engine keeps float32 copies
            return
        optimizer = self.controller.optimizer
        total: Counter[torch.dtype] = Counter()
        stuck: Counter[torch.dtype] = Counter()
        for group in optimizer.param_groups:
            lr = group.get('max_lr') or group.get('initial_lr', group.get('lr'))  # the peak
            halves = [p for p in group['params'] if p.dtype in (torch.bfloat16, torch.float16)]
            if halves and lr and not _keeps_remainder(vars(optimizer) | group):
                for param in halves:
                    total[param.dtype] += param.numel()
                    stuck[param.dtype] += round(param.numel() * _share_stuck(param, float(lr)))
        for dtype in (dtype for dtype in total if stuck[dtype] > total[dtype] / 2):
            self.has_warned = True
            warn(
                f'The lr is too small to move {stuck[dtype] / total[dtype]:.0%} of the weights in '
                f'{str(dtype).removeprefix("torch.")}: their updates are rounded away. Keep the '
                "weights in float32 and use AutocastOptimWrapper, or use torch-optimi's AdamW, "
                'which keeps the remainder by Kahan summation.'
            )


def _keeps_remainder(options: dict[str, Any]) -> bool:
    return any(_KEEPING_OPTIONS.search(key) and on is not False for key, on in options.items())


def _share_stuck(param: Any, lr: float) -> float:
    """Estimate the share of the elements that a step of `lr` leaves unchanged."""
    local = local_share(param).detach().flatten()
    sample = local[:: len(local) // 1024 + 1]
    return (sample + lr == sample).sum().item() / max(1, len(sample))
