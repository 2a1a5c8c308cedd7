"""Measure what stopping and resuming cost, beside stock MMEngine.

python benchmarks/resume.py
"""

import functools
import itertools
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import InfiniteSampler
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner

import mmoptim_ext
from mmoptim_ext.checkpoints.version import read_run
from mmoptim_ext.run.data.passes import Indices, Passes

MAR = Path(__file__).resolve().parents[1] / 'configs/mar/mar_digits.py'
LATE = 100_000
STOCK_LATE = 500  # at LATE, stock MMEngine would read for half an hour


class Net(BaseModel):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(25)))

    def forward(self, inputs: torch.Tensor, mode: str) -> dict:
        return dict(loss=self.layers(inputs).square().mean())


class SlowData(torch.utils.data.Dataset):
    def __init__(self, width: int) -> None:
        self.width = width

    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, index: int) -> dict:
        time.sleep(0.001)
        return dict(inputs=torch.ones(self.width))


class OneIteration(Hook):
    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self.time, self.memory = time.time(), peak_memory()
        runner.train_loop.stop_training = True


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def one_iteration(folder: str, ours: bool, width: int, start: int = 0) -> OneIteration:
    """Train and save iteration `start + 1`."""
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'  # or stock MMEngine cannot resume
    constructor = 'Grouped' if ours else 'Default'
    runner = Runner(
        Net(width),
        folder,
        train_dataloader=dict(
            dataset=SlowData(width),
            batch_size=16,
            sampler=dict(type='InfiniteSampler'),
            collate_fn=dict(type='default_collate'),
        ),
        train_cfg=dict(by_epoch=False, max_iters=2 * LATE),
        optim_wrapper=dict(
            constructor=f'{constructor}OptimWrapperConstructor',
            optimizer=dict(type='AdamW', fused=True),
        ),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1)),
        custom_hooks=[hook := OneIteration(), *[dict(type='SafeResumeHook')] * ours],
        resume=start > 0,
        load_from=f'{folder}/start.pth' if start else None,
        randomness=dict(seed=0),
        log_level='ERROR',
    )
    runner.train()
    return hook


def first_update(folder: str, ours: bool, start: int) -> tuple[float, float]:
    """Return when the Runner began to be built, and when its first update was done."""
    return time.time(), one_iteration(folder, ours, 8, start).time


def move_checkpoint(folder: str, iteration: int) -> None:
    checkpoint = mmoptim_ext.load_checkpoint(f'{folder}/iter_1.pth')
    checkpoint['meta']['iter'] = iteration
    run = read_run(checkpoint)
    run['stopped'] = False  # or the resume would honor the stop that `OneIteration` asked for
    for rank in run.get('ranks', ()):
        indices = InfiniteSampler(SlowData(8), seed=0)
        batches = itertools.islice(torch.utils.data.BatchSampler(indices, 16, False), iteration)
        digest = functools.reduce(lambda crc, b: zlib.crc32(repr(b).encode(), crc), batches, 0)
        rank['data']['current'].update(batches=iteration, drawn=iteration, digest=digest)
    torch.save(checkpoint, f'{folder}/start.pth')


def saving_memory(folder: str, ours: bool) -> tuple[float, float]:
    """Return the megabytes that saving adds to the peak, and those of the file."""
    before = one_iteration(folder, ours, 2000).memory
    return (peak_memory() - before) / 1e6, os.path.getsize(f'{folder}/iter_1.pth') / 1e6


def overhead(folder: str) -> tuple[float, float]:
    """Return the median milliseconds of an iteration, and of all that this page adds to one."""
    cfg = Config.fromfile(MAR)
    cfg.update(work_dir=folder, log_level='ERROR', custom_hooks=[dict(type='SafeResumeHook')])
    cfg.train_cfg.update(max_epochs=5)
    runner, spent, rows = Runner.from_cfg(cfg), [0.0], []

    def timed(function: Callable, sign: int = 1) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[0] += sign * (time.perf_counter() - start)
            return result

        return call

    class Stopwatch(Hook):
        def before_train(self, runner: Runner) -> None:
            # The run wraps `call_hook`. What it spends in the hooks themselves is taken off again.
            wrapped = runner.call_hook
            runner.call_hook = timed(functools.partial(wrapped.func, timed(*wrapped.args, -1)))
            Passes._note, Indices.__next__ = timed(Passes._note), timed(Indices.__next__)
            hooks = [h for h in runner.hooks if type(h).__module__.startswith('mmoptim_ext')]
            parts = [*runner.optim_wrapper.mmoptim_controller.parts.values()]
            events = 'before_backward', 'before_update', 'before_step', 'after_update'
            for owners, names in (
                (hooks, ('before_train_iter', 'after_train_iter')),
                (parts, events),
            ):
                for owner, name in ((owner, name) for owner in owners for name in names):
                    setattr(owner, name, timed(getattr(owner, name)))

        def before_train_iter(self, *args: Any, **kwargs: Any) -> None:
            rows.append((time.perf_counter(), spent[0]))

    runner.register_hook(Stopwatch())
    runner.train()
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(rows, rows[1:])]  # noqa: RUF007
    whole, added = (1000 * statistics.median(column) for column in zip(*steps))
    return whole, added


def in_new_process(task: Callable, *args: Any) -> Any:
    with multiprocessing.get_context('spawn').Pool(1) as pool:
        return pool.apply(task, args)


def main() -> None:
    for ours, late in ((False, STOCK_LATE), (True, LATE)):
        name = 'ours' if ours else 'stock'
        with tempfile.TemporaryDirectory() as folder:
            for start in (0, late):
                launched = time.time()
                built, done = in_new_process(first_update, folder, ours, start)
                print(
                    f'{name}, first update at iteration {start:,}: {done - launched:.1f} s from '
                    f'launch, {done - built:.2f} s after the imports'
                )
                move_checkpoint(folder, late)
            added, size = in_new_process(saving_memory, folder, ours)
            print(f'{name}, saving {size:.0f} MB adds {added:.0f} MB to the peak')
    with tempfile.TemporaryDirectory() as folder:
        whole, added = in_new_process(overhead, folder)
    print(f'ours, {added:.3f} ms of an iteration of {whole:.1f} ms: {added / whole:.2%}')


if __name__ == '__main__':
    main()
