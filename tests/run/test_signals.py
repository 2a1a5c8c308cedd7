"""Saving when told to stop. Every signal goes to this process, or to a job that it has started."""

import multiprocessing
import signal
import time

import pytest
import soak
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from processes import ROOT, run_ranks
from toy_runs import (
    VALIDATION,
    assert_same_weights,
    loader,
    log_of,
    make_runner,
    optim,
    train,
    write_config,
)

SAFE = dict(type='SafeResumeHook')
EMA = dict(type='EMAHook', momentum=0.1)
RARELY = dict(checkpoint=dict(type='CheckpointHook', interval=3, max_keep_ckpts=1))
RANDOM = dict(
    model=dict(type='NormNet', dropout=0.2),
    train_dataloader=loader(noise=0.3),
    optim_wrapper=optim(wrapper=dict(accumulative_counts=4, clip_grad=dict(max_norm=1))),
    default_hooks=RARELY,
    **VALIDATION,
)


def names(folder):
    return sorted(path.name for path in folder.glob('*.pth'))


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
@pytest.mark.parametrize(
    ('sent', 'files', 'status'),
    [
        (dict(at=8), ['resume_iter_9.pth'], 143),
        (dict(at=20, signal='SIGINT'), ['epoch_3.pth', 'resume_iter_21.pth'], 130),
        (dict(at=12, event='before_val_iter'), ['resume_iter_12.pth'], 143),
        (dict(at=18, event='after_train_epoch'), ['epoch_3.pth'], 143),
    ],
)
def test_a_signal_saves_once_and_loses_nothing(tmp_path, runner_type, sent, files, status):
    shared = RANDOM | dict(runner_type=runner_type)
    whole = train(tmp_path / 'whole', custom_hooks=[SAFE, EMA], **shared)
    runner = make_runner(tmp_path, custom_hooks=[SAFE, EMA, dict(type='Sends', **sent)], **shared)
    with pytest.raises(SystemExit, match=str(status)):
        runner.train()
    assert names(tmp_path) == files
    assert 'custom_hooks.0.auto_resume=True' in log_of(runner)
    resumed = train(tmp_path, resume=True, custom_hooks=[SAFE, EMA], **shared)
    assert len(runner.recorder.lr) + len(resumed.recorder.lr) == 24
    assert_same_weights(resumed, whole)
    assert_same_weights(tmp_path / 'epoch_4.pth', tmp_path / 'whole/epoch_4.pth')
    assert names(tmp_path) == ['epoch_4.pth']


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, custom_hooks=[SAFE, dict(type='Sends', at=2, signal='SIGINT', times=2)])
    assert not names(tmp_path)


def test_sigusr1_saves_and_goes_on_and_the_scripts_handler_runs_after(tmp_path):
    seen = []

    def handler(*_):
        seen.append(names(tmp_path))

    before = signal.signal(signal.SIGUSR1, handler), signal.getsignal(signal.SIGTERM)
    sending = [dict(type='Sends', at=at, signal='SIGUSR1') for at in (2, 9)]
    try:
        runner = train(tmp_path, custom_hooks=[SAFE, *sending], **RANDOM)
    finally:
        after = signal.signal(signal.SIGUSR1, before[0]), signal.getsignal(signal.SIGTERM)
    assert seen == [['resume_iter_3.pth'], ['resume_iter_10.pth']]
    assert after == (handler, before[1])
    assert_same_weights(runner, train(tmp_path / 'whole', **RANDOM))


def test_the_timer_saves_at_updates_and_keeps_one_file(tmp_path):
    sending = dict(type='Sends', at=22, signal='SIGKILL')
    path = write_config(tmp_path / 'c.py', custom_hooks=[sending], **RANDOM)
    statuses, _ = run_ranks(None, ROOT / 'tools/train.py', path, '--save-every-minutes', '1e-9')
    assert statuses == [-signal.SIGKILL]
    assert names(tmp_path / 'run') == ['epoch_3.pth', 'resume_iter_20.pth']


def test_one_signalled_rank_stops_all_three(tmp_path):
    def run(name, *flags, hooks=()):
        overrides = RANDOM | dict(train_dataloader=loader(2, noise=0.3), custom_hooks=[*hooks])
        path = write_config(tmp_path / 'c.py', **overrides)
        arguments = '--launcher', 'pytorch', '--work-dir', tmp_path / name, *flags
        return run_ranks(3, ROOT / 'tools/train.py', path, *arguments)[0]

    assert run('whole') == [0] * 3
    assert run('run', hooks=[dict(type='Sends', at=5, rank=1)]) == [143] * 3
    assert names(tmp_path / 'run') == ['resume_iter_6.pth']
    assert run('run', '--resume') == [0] * 3
    assert_same_weights(tmp_path / 'run/epoch_4.pth', tmp_path / 'whole/epoch_4.pth')


@pytest.mark.parametrize('seed', [1, 2])
def test_stops_at_random_moments_change_nothing(tmp_path, seed):
    assert soak.trial(tmp_path, seed, stops=4).total() >= 2


@HOOKS.register_module(force=True)
class EndsAChild(Hook):
    def after_train(self, runner):
        context = multiprocessing.get_context('fork')
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), time.sleep(20)))
        child.start()
        started.wait(20)
        child.terminate()
        child.join()
        runner.child_status = child.exitcode


def test_a_forked_child_can_still_be_ended(tmp_path):
    runner = train(tmp_path, custom_hooks=[SAFE, dict(type='EndsAChild')])
    assert runner.child_status == -signal.SIGTERM
