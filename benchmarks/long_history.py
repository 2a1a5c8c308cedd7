"""Measure an iteration and a checkpoint after a million iterations, beside stock MMEngine.

The million iterations are not trained: each logged scalar is given that many values. Rounds of
all cases alternate, and a cell is the least mean CPU time of an iteration in any round.
"""

import argparse
import os
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from mmengine.model import BaseModel
from mmengine.runner import Runner

import mmoptim_ext  # noqa: F401  (it registers the hook)

WARM_UP, TIMED = 10, 300


class Net(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))

    def forward(self, inputs: torch.Tensor, mode: str) -> dict:
        outputs = self.layers(inputs)
        return dict(loss_a=outputs.square().mean(), loss_b=outputs.abs().mean())


class Stopwatch(Hook):
    """After the first iteration, lengthens each history to `length`. Then times `TIMED` more."""

    def __init__(self, length: int) -> None:
        self.length, self.times = length, []

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.process_time())
        if runner.iter == 1 and self.length:
            scalars, rng = runner.message_hub.log_scalars, np.random.default_rng(0)
            for key in scalars:
                scalars[key] = HistoryBuffer(rng.random(self.length), np.ones(self.length, int))

    @property
    def milliseconds(self) -> float:
        return 1000 * (self.times[WARM_UP + TIMED] - self.times[WARM_UP]) / TIMED


def train(folder: Path, ours: bool, length: int = 0, start: Path | None = None) -> float:
    runner = Runner(
        Net(),
        str(folder),
        train_dataloader=dict(
            dataset=[dict(inputs=row) for row in torch.randn(1000, 16)],
            batch_size=8,
            sampler=dict(type='InfiniteSampler'),
            collate_fn=dict(type='default_collate'),
        ),
        train_cfg=dict(by_epoch=False, max_iters=(WARM_UP + TIMED + 1) * (2 if start else 1)),
        optim_wrapper=dict(optimizer=dict(type='AdamW')),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=10**6),
            logger=dict(type='LoggerHook', interval=50),
        ),
        custom_hooks=[watch := Stopwatch(length), *[dict(type='SafeResumeHook')] * ours],
        log_processor=dict(by_epoch=False),
        resume=start is not None,
        load_from=start and str(start),
        randomness=dict(seed=0),
        experiment_name=uuid.uuid4().hex,
        log_level='ERROR',
    )
    runner.train()
    return watch.milliseconds


def one_round(folder: Path, ours: bool) -> dict[str, float]:
    late = folder / 'late' / f'iter_{WARM_UP + TIMED + 1}.pth'
    return {
        'ms for iteration 10': train(folder / 'early', ours),
        'ms for iteration 1,000,000': train(late.parent, ours, length=10**6),
        'the same, after a resume': train(folder / 'resumed', ours, start=late),
        'MB in its checkpoint': late.stat().st_size / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--rounds', type=int, default=5)
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'  # or stock MMEngine cannot resume
    torch.set_num_threads(1)
    rounds: dict[bool, list] = {False: [], True: []}
    for _ in range(parser.parse_args().rounds):
        for ours, results in rounds.items():
            with tempfile.TemporaryDirectory() as folder:
                results.append(one_round(Path(folder), ours))
    print('| | stock | ours |\n|---|--:|--:|')
    for row in rounds[True][0]:
        stock, ours = (min(result[row] for result in results) for results in rounds.values())
        print(f'| {row} | {stock:.2f} | {ours:.2f} |')


if __name__ == '__main__':
    main()
