"""Stops real runs at random moments, and checks that they end as unbroken ones do.

benchmarks/stops.py runs many trials, and tests/run/test_signals.py a few.
"""

import collections
import random
import signal
import time
from pathlib import Path

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from processes import ROOT, Job
from toy_runs import VALIDATION, assert_same_weights, loader, optim, write_config

ITERATIONS = 48


@HOOKS.register_module(force=True)
class Diary(Hook):
    """Notes each iteration that rank 0 has trained."""

    priority = 'VERY_HIGH'

    def after_train_iter(self, runner, *args, **kwargs):
        if runner.rank == 0:
            with open(Path(runner.work_dir, 'diary'), 'a') as file:
                print(runner.iter, file=file)
        time.sleep(0.005)


def settings(seed):
    """Return the number of ranks, and a config. Any twelve seeds in a row cover the main cases."""
    rng = random.Random(seed)
    ranks, loop = 1 + seed % 2, ['epochs', 'endless', 'passes'][seed % 3]
    workers = rng.choice([1, 2]) if seed % 4 in (1, 2) or rng.random() < 0.3 else 0
    data = loader(
        4 // ranks, workers=workers, persistent=workers > 0 and rng.random() < 0.6, noise=0.3
    )
    train_cfg = dict(by_epoch=False, max_iters=ITERATIONS, val_interval=4)
    if loop == 'epochs':
        train_cfg = dict(by_epoch=True, max_epochs=ITERATIONS // 6)
    elif loop == 'endless':
        data['sampler'] = dict(type='InfiniteSampler', shuffle=True)
    by_epoch = loop == 'epochs' and rng.random() < 0.6
    saving = dict(by_epoch=by_epoch, interval=2 if by_epoch else 4, max_keep_ckpts=1)
    wrapper = dict(accumulative_counts=rng.choice([1, 3, 5]), clip_grad=dict(max_norm=1))
    optimizer = dict(type='AdamW', lr=0.05)
    if rng.random() < 0.3:
        optimizer |= dict(type='ZeroShardedOptimizer', optimizer_type='AdamW')
    runner_type = rng.choice(['Runner', 'FlexibleRunner'])
    # MMEngine's hook crashes under FlexibleRunner on several ranks.
    average = 'FastEMAHook' if runner_type == 'FlexibleRunner' else 'EMAHook'
    return ranks, dict(
        custom_imports=dict(imports=['mmoptim_ext', 'soak']),
        runner_type=runner_type,
        model=dict(type='NormNet', dropout=0.2),
        train_dataloader=data,
        train_cfg=train_cfg,
        optim_wrapper=optim('MAR', optimizer, wrapper),
        param_scheduler=dict(type='ReduceOnPlateauLR', monitor='toy/loss', patience=0, factor=0.8),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', save_best='toy/loss', **saving)),
        custom_hooks=[
            dict(type='Diary'),
            *[dict(type=average, momentum=0.2)] * (rng.random() < 0.4),
        ],
        log_processor=dict(by_epoch=loop == 'epochs'),
        **VALIDATION | dict(val_dataloader=loader(shuffle=False, workers=workers // 2)),
    )


def trial(folder, seed, stops):
    """Stop one run up to `stops` times. Return how often each signal was sent."""
    rng, sent = random.Random(seed), collections.Counter()
    ranks, overrides = settings(seed)
    path = write_config(folder / 'c.py', **overrides)
    whole, broken = folder / 'whole', folder / 'broken'

    def start(work_dir):
        launcher = 'pytorch' if ranks > 1 else 'none'
        arguments = path, '--resume', '--work-dir', work_dir, '--launcher', launcher
        return Job(ranks if ranks > 1 else None, ROOT / 'tools/train.py', *arguments)

    def diary():
        return (
            [*map(int, (broken / 'diary').read_text().split())]
            if (broken / 'diary').exists()
            else []
        )

    with start(whole) as job:
        assert job.wait() == [0] * ranks, job.output[-3000:]
    number = None
    while True:
        before = diary()
        with start(broken) as job:
            last_number, number = number, None
            wanted = len(before) + rng.randint(1, max(1, 2 * ITERATIONS // stops - 2))
            deadline = time.monotonic() + 120
            while job.is_running and len(diary()) < wanted and time.monotonic() < deadline:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.03))
            if sent.total() < stops and job.is_running and diary()[-1] < ITERATIONS - 4:
                number = rng.choice([signal.SIGTERM, signal.SIGKILL])
                job.signal_groups(number)
                sent[number.name] += 1
            statuses = job.wait()
            expected = {None: 0, signal.SIGTERM: 143, signal.SIGKILL: -9}[number]
            # One rank may see the other's death before its own.
            assert statuses[0] == expected or number == signal.SIGKILL, job.output[-3000:]
            assert 'not exact' not in job.output, job.output[-3000:]
        if last_number == signal.SIGTERM:
            assert diary()[len(before)] == before[-1] + 1, 'SIGTERM has repeated an iteration'
        if number is None:
            break
    files = [sorted(p.name for p in run.glob('*.pth*')) for run in (whole, broken)]
    assert files[0] == files[1], files
    for name in files[0]:
        assert_same_weights(broken / name, whole / name)
    return sent
