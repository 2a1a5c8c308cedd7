"""The history of logged scalars is stock's, only faster to add to and smaller to save."""

import copy
import json
import pickle
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from stopped_runs import leg, stop_after
from toy_runs import log_of, train

from mmoptim_ext import load_checkpoint
from mmoptim_ext.compat.history import fast_updates

STOCK_UPDATE = HistoryBuffer.update
SAFE = dict(type='SafeResumeHook')
STOCK = dict(optimizer=dict(type='SGD', lr=0.01))
KEYS = ['train/loss', 'train/lr', 'train/time', 'train/data_time']
SHARE = 2**17 // len(KEYS)


@pytest.mark.parametrize('seed', range(4))
def test_a_buffer_holds_what_stocks_does(seed):
    rng, held = random.Random(seed), []
    ours, stock = (HistoryBuffer([1], [1], max_length=150 * seed + 50) for _ in range(2))
    with fast_updates():
        for step in range(600):
            value = rng.choice([step, True, rng.random()] if step > 300 else [step])
            entry = 10**21 if step == 550 else value, rng.randint(1, 4)
            ours.update(*entry)
            STOCK_UPDATE(stock, *entry)
            event = rng.randrange(200)
            if event == 0:
                ours = pickle.loads(pickle.dumps(ours))
            elif event == 1:
                copy.copy(ours).update(-1)
            elif event == 2:  # some hooks clear a history
                for buffer in (ours, stock):
                    buffer.__init__([0], [1], buffer.max_length)
            held += zip(ours.data, stock.data)
        with pytest.raises(TypeError):
            ours.update(np.float32(1))
    assert HistoryBuffer.update is STOCK_UPDATE
    # Arrays that were handed out earlier have not changed either.
    assert all(mine.dtype == theirs.dtype and np.array_equal(mine, theirs) for mine, theirs in held)


class Aged(Hook):
    """Gives a new run a long history, and notes the most memory that an iteration then takes."""

    def __init__(self, length=0):
        self.length = length

    def before_train(self, runner):
        for key in KEYS if self.length else []:
            runner.message_hub.update_scalar(key, 0.0)
            values = np.random.default_rng(0).random(self.length)
            runner.message_hub.log_scalars[key] = HistoryBuffer(values, np.ones(self.length, int))

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if batch_idx == 2:
            tracemalloc.start()
        elif batch_idx == 4:
            self.peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()


def run(folder, length, *windows, resume_from=None, hooks=(SAFE,), epochs=2):
    return train(
        folder,
        resume_from,
        optim_wrapper=STOCK,
        train_cfg=dict(by_epoch=True, max_epochs=epochs),
        custom_hooks=[*hooks, Aged(length)],
        default_hooks=dict(logger=dict(type='LoggerHook', interval=1)),
        log_processor=dict(custom_cfg=[dict(data_src='loss', log_name='x', **w) for w in windows]),
    )


def logged(runner):
    lines = Path(runner.log_dir, 'vis_data/scalars.json').read_text().splitlines()
    return [[json.loads(line)[key] for key in ('step', 'loss', 'lr', 'x')] for line in lines]


def peak(runner):
    return next(hook.peak for hook in runner.hooks if isinstance(hook, Aged))


def test_a_long_run_logs_stocks_values_without_copying_and_saves_little(tmp_path, monkeypatch):
    window = dict(method_name='mean', window_size=40_000)
    stock = run(tmp_path / 'stock', 200_000, window, hooks=())
    ours = run(tmp_path / 'ours', 200_000, window)
    path = tmp_path / 'ours/epoch_1.pth'
    resumed = run(tmp_path / 'resumed', 0, window, resume_from=path)
    assert logged(ours) == logged(stock) and logged(resumed) == logged(stock)[6:]
    assert max(peak(ours), peak(resumed)) < 200_000 < 1_600_000 < peak(stock)
    assert len(ours.message_hub.get_scalar('train/loss').data[0]) == 200_012
    assert path.stat().st_size < 3e6 < 12e6 < (tmp_path / 'stock/epoch_1.pth').stat().st_size
    assert log_of(ours).count('keep only the latest values') == 1
    assert HistoryBuffer.update is STOCK_UPDATE

    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    without_us = run(tmp_path / 'without', 0, window, resume_from=path, hooks=())
    assert logged(without_us) == logged(stock)[6:]


@pytest.mark.parametrize(
    ('window', 'kept'),
    [
        (dict(method_name='max', window_size='epoch'), SHARE),
        (dict(method_name='current'), SHARE),
        (dict(method_name='min', window_size='global'), 50_006),
        (dict(method_name='mean'), 50_006),
        (dict(method_name='first', window_size=5), 50_006),
    ],
)
def test_a_checkpoint_keeps_what_a_log_window_reads(tmp_path, monkeypatch, window, kept):
    statistics = HistoryBuffer._statistics_methods | dict(first=first)
    monkeypatch.setattr(HistoryBuffer, '_statistics_methods', statistics)
    run(tmp_path, 50_000, window, epochs=1)
    saved = load_checkpoint(str(tmp_path / 'epoch_1.pth'), trust=True)['message_hub']
    lengths = {key: len(buffer.data[0]) for key, buffer in saved['log_scalars'].items()}
    assert lengths == dict.fromkeys(KEYS, SHARE) | {'train/loss': kept}


def first(buffer, window_size):
    return buffer.data[0][0]


def test_a_registered_statistic_stays_out_of_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(HistoryBuffer, '_statistics_methods', {})

    @HistoryBuffer.register_statistics
    def count(buffer):
        return len(buffer.data[0])

    leg(tmp_path, stop_after(8))
    loss = leg(tmp_path, resume=True).runner.message_hub.get_scalar('train/loss')
    assert loss.statistics('count') == 24
