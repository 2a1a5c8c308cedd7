"""Measure an iteration and a checkpoint after a million iterations, beside stock MMEngine.

The million iterations are not trained: each logged scalar is given that many values. Within one
run, blocks of iterations with a new history alternate with blocks with the long one, so that a
busy machine slows both alike. A cell is the median CPU time of an iteration.
"""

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

BLOCK = 50  # iterations, and also the log interval
ITERATIONS = 41 * BLOCK


class Net(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))

    def forward(self, inputs: torch.Tensor, mode: str) -> dict:
        outputs = self.layers(inputs)
        return dict(loss_a=outputs.square().mean(), loss_b=outputs.abs().mean())


class Stopwatch(Hook):
    """Gives odd blocks a new history, and even blocks the long one. Block 0 is not timed."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if runner.iter % BLOCK:
            return
        scalars, block = runner.message_hub.log_scalars, len(self.times)
        if block == 1:
            is_resumed = runner.iter > BLOCK
            self.long = dict(scalars) if is_resumed else {key: history(10**6) for key in scalars}
        if block:
            scalars.update({key: history(10) for key in scalars} if block % 2 else self.long)
        self.times.append(time.process_time())

    def milliseconds(self) -> tuple[float, float]:
        blocks = 1000 * np.diff(self.times) / BLOCK
        return np.median(blocks[1::2]), np.median(blocks[2::2])


def history(length: int) -> HistoryBuffer:
    return HistoryBuffer(np.random.default_rng(0).random(length), np.ones(length, int))


def train(folder: Path, ours: bool, start: Path | None = None) -> tuple[float, float]:
    runner = Runner(
        Net(),
        str(folder),
        train_dataloader=dict(
            dataset=[dict(inputs=row) for row in torch.randn(1000, 16)],
            batch_size=8,
            sampler=dict(type='InfiniteSampler'),
            collate_fn=dict(type='default_collate'),
        ),
        train_cfg=dict(by_epoch=False, max_iters=ITERATIONS * (2 if start else 1)),
        optim_wrapper=dict(optimizer=dict(type='AdamW')),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=10**6),
            logger=dict(type='LoggerHook', interval=BLOCK),
        ),
        custom_hooks=[watch := Stopwatch(), *[dict(type='SafeResumeHook')] * ours],
        log_processor=dict(by_epoch=False),
        resume=start is not None,
        load_from=start and str(start),
        randomness=dict(seed=0),
        experiment_name=uuid.uuid4().hex,
        log_level='ERROR',
    )
    runner.train()
    return watch.milliseconds()


def measure(folder: Path, ours: bool) -> dict[str, str]:
    path = folder / f'new/iter_{ITERATIONS}.pth'
    new, resumed = train(path.parent, ours), train(folder / 'resumed', ours, start=path)
    return {
        'ms for iteration 10, and for 1,000,000': '{:.2f}, {:.2f}'.format(*new),
        'the same in a resumed run': '{:.2f}, {:.2f}'.format(*resumed),
        'MB in a checkpoint': f'{path.stat().st_size / 1e6:.1f}',
    }


def main() -> None:
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'  # or stock MMEngine cannot resume
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        stock, ours = measure(Path(folder, 'stock'), False), measure(Path(folder, 'ours'), True)
    print('| | stock | ours |\n|---|--:|--:|')
    for row in stock:
        print(f'| {row} | {stock[row]} | {ours[row]} |')


if __name__ == '__main__':
    main()
