"""With a user's own parts, a run sees stock's samples, and a resume is exact or says it is not."""

import itertools
from pathlib import Path

import pytest
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from stopped_runs import (
    DDP,
    SAFE,
    Kills,
    assert_exact,
    assert_exact_or_said,
    broken,
    config_file,
    data,
    difference,
    leg,
    looping,
    on_two_ranks,
    saving,
    stock,
    stop_after,
)
from toy_runs import VALIDATION, Sends, loader, make_runner

from mmoptim_ext import SafeResumeHook
from mmoptim_ext.cli import main

LOOPS = ['epochs', 'iterations']
STOPPING = dict(type='EarlyStoppingHook', monitor='toy/loss', min_delta=99, patience=1)


@pytest.mark.parametrize(
    ('sampler', 'workers', 'loop'),
    [
        *itertools.product(['ClassBalanced', 'TorchRandom', 'DrawsAsItGoes'], [0], LOOPS),
        ('TorchRandom', 2, 'iterations'),
        ('DrawsAsItGoes', 2, 'epochs'),
    ],
)
def test_a_sampler_gives_stocks_samples_with_a_stop_or_without(tmp_path, sampler, workers, loop):
    settings = looping(loop, data(sampler, workers=workers))
    oracle = stock(tmp_path / 'stock', **settings)
    assert_exact(leg(tmp_path / 'whole', **settings), oracle)
    run = broken(tmp_path / 'broken', 3, 8, **settings)
    assert difference(run, oracle) is None
    # Draws that alternate with the pipeline's can be checked only by a replay.
    assert bool(run.caveats) == ((sampler, workers, loop) == ('DrawsAsItGoes', 0, 'epochs'))


@pytest.mark.parametrize('loop', LOOPS)
@pytest.mark.parametrize(('stop', 'workers'), [(3, 0), (6, 0), (8, 0), (8, 1)])
def test_a_sampler_with_a_generator_of_its_own_is_noticed(tmp_path, stop, workers, loop):
    settings = looping(loop, data('OwnGenerator', workers=workers))
    run, oracle = broken(tmp_path / 'broken', stop, **settings), stock(tmp_path, **settings)
    assert_exact_or_said(run, oracle)
    assert run.iter == 18
    if loop == 'iterations':  # stock reads all batches again, and so gets the same ones
        assert difference(run, oracle) is None


def test_a_batch_sampler_does_not_vouch_for_its_sampler(tmp_path):
    loader = data('OwnGenerator', batch_sampler=dict(type='RotatesBatches'))
    run = broken(tmp_path, 12, **looping('epochs', loader))
    assert sorted(run.steps) == list(range(18))
    assert 'OwnGenerator' in run.caveats[0]


@pytest.mark.parametrize('loop', LOOPS)
def test_a_sampler_whose_order_cannot_be_had_again_is_named(tmp_path, loop):
    run = broken(tmp_path, 8, **looping(loop, data('Unseeded')))
    assert run.iter == 18
    assert any('Unseeded' in line for line in run.caveats), run.caveats


@pytest.mark.parametrize(('workers', 'loop'), [(0, 'epochs'), (0, 'iterations'), (2, 'epochs')])
def test_a_data_set_that_stacks_its_rows(tmp_path, workers, loop):
    settings = looping(loop, data(dataset='StacksItsRows', workers=workers))
    assert_exact(broken(tmp_path / 'broken', 3, 8, **settings), stock(tmp_path, **settings))


@pytest.mark.parametrize(('stop', 'workers'), [(4, 0), (6, 0), (8, 0), (8, 2), (12, 0), (14, 0)])
def test_a_hook_that_replaces_the_loader(tmp_path, stop, workers):
    settings = looping('epochs', data(workers=workers))
    settings['hooks'] = [dict(type='ReplacesTheLoader', epoch=1)]
    run, oracle = broken(tmp_path / 'broken', stop, **settings), stock(tmp_path, **settings)
    assert sorted(run.steps) == list(range(18))
    # After its epoch the hook does not act again, so the run is back on the first loader.
    (assert_exact if stop < 12 else assert_exact_or_said)(run, oracle)


@pytest.mark.parametrize(('stop', 'size'), [(8, 16), (13, 24), (13, 32)])
def test_a_hook_that_replaces_the_loader_again_after_a_resume(tmp_path, stop, size):
    settings = looping('epochs', data(workers=1))
    settings['hooks'] = [dict(type='ReplacesTheLoader', epoch=1, catches_up=True, size=size)]
    assert_exact(broken(tmp_path / 'broken', stop, **settings), stock(tmp_path, **settings))


def buffers_on_a_rank(folder):
    found = {}
    for index, shape in enumerate([(), (8,), (1, 8), (2, 3, 4)]):
        settings = looping('epochs', data(batch_size=2)) | DDP
        settings['model'] = dict(type='KeepsACentre', shape=shape)
        run = broken(folder / f'broken_{index}', 8, **settings)
        found[str(shape)] = difference(run, stock(folder / f'stock_{index}', **settings))
    return found


def test_each_rank_gets_its_own_buffers_of_any_shape(tmp_path):
    for found in on_two_ranks(buffers_on_a_rank, tmp_path):
        assert set(found.values()) == {None}, found


def test_a_buffer_that_the_state_dict_leaves_out(tmp_path):
    settings = looping('epochs') | dict(model=dict(type='KeepsACentre', persistent=False))
    assert_exact_or_said(broken(tmp_path / 'broken', 8, **settings), stock(tmp_path, **settings))


@pytest.mark.parametrize('loop', LOOPS)
@pytest.mark.parametrize(
    ('at', 'event'),
    [
        (11, 'after_train_iter'),
        (12, 'before_val_iter'),
        (12, 'after_val_epoch'),
        (12, 'after_val'),
    ],
)
def test_a_signal_as_early_stopping_fires(tmp_path, at, event, loop):
    settings = looping(loop, val_interval=1 if loop == 'epochs' else 6) | VALIDATION
    settings['hooks'] = [STOPPING]
    oracle = stock(tmp_path / 'stock', **settings)
    assert oracle.iter == 12
    run = leg(tmp_path, Sends(at, event=event), **settings)
    if run.status:  # a run that was ending anyway may just end
        run = run.then(leg(tmp_path, resume=True, **settings))
    assert_exact(run, oracle)


@pytest.mark.parametrize('persistent', [False, True])
def test_random_augmentation_in_validation_workers(tmp_path, persistent):
    validation = loader(shuffle=False, workers=1, persistent=persistent, noise=0.5)
    settings = looping('epochs') | VALIDATION | dict(val_dataloader=validation)
    run, oracle = broken(tmp_path / 'broken', 8, **settings), stock(tmp_path, **settings)
    (assert_exact_or_said if persistent else assert_exact)(run, oracle)


@HOOKS.register_module(force=True)
class ActsBeforeTraining(Hook):
    def __init__(self, action):
        self.action = action

    def before_train(self, runner):
        if self.action == 'validates':
            runner.val_loop.run()
        else:
            runner.save_checkpoint(runner.work_dir, 'start.pth', meta=dict(iter=runner.iter))


@pytest.mark.parametrize('priority', ['HIGHEST', 'NORMAL', 'LOWEST'])
@pytest.mark.parametrize('action', ['saves', 'validates'])
def test_a_hook_that_saves_or_validates_before_training(tmp_path, action, priority):
    settings = looping('epochs') | VALIDATION | dict(model=dict(type='ToyNet', dropout=0.2))
    settings['hooks'] = [dict(type='ActsBeforeTraining', action=action, priority=priority)]
    oracle = stock(tmp_path / 'stock', **settings)
    assert_exact(leg(tmp_path / 'whole', **settings), oracle)
    run = broken(tmp_path / 'broken', 8, **settings)
    run.scores.pop(8, None)
    assert_exact(run, oracle)


@HOOKS.register_module(force=True)
class MyResumeHook(SafeResumeHook):
    pass


def test_a_subclass_of_the_hook_gets_the_commands_flags(tmp_path):
    hooks = [dict(type='MyResumeHook'), dict(type='CountsOurHooks')]
    path = config_file(tmp_path / 'c.py', hooks, **looping('iterations'))
    assert main(['train', path, '--save-every-minutes', '1e-9']) == 0
    assert CountsOurHooks.found == ['MyResumeHook']
    assert CountsOurHooks.files == ['resume_iter_5.pth']


@HOOKS.register_module(force=True)
class CountsOurHooks(Hook):
    def before_train_iter(self, runner, *args, **kwargs):
        if runner.iter == 5:
            ours = [hook for hook in runner.hooks if isinstance(hook, SafeResumeHook)]
            CountsOurHooks.found = [type(hook).__name__ for hook in ours]
            CountsOurHooks.files = [path.name for path in Path(runner.work_dir).glob('*.pth')]


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
@pytest.mark.parametrize('loop', LOOPS)
def test_an_exact_resume_logs_one_report_and_nothing_false(tmp_path, loop, runner_type):
    settings = looping(loop) | dict(runner_type=runner_type)
    settings['optim_wrapper'] = dict(optimizer=dict(type='SGD', lr=0.02), accumulative_counts=3)
    leg(tmp_path, stop_after(8), **settings)
    log = leg(tmp_path, resume=True, **settings).log
    assert log.count(f'Resumed from {tmp_path / "resume_iter_8.pth"}') == 1
    for false in ('not exact', 'gradient of some iterations is lost', 'Advance dataloader'):
        assert false not in log.replace('The gradient', 'gradient')


@pytest.mark.parametrize('loop', LOOPS)
def test_a_stock_checkpoint_is_reported_as_what_it_is(tmp_path, loop):
    schedule = dict(type='PolyLR', by_epoch=False, end=18)
    settings = looping(loop, data(noise=0)) | saving(6) | dict(param_scheduler=schedule)
    oracle = stock(tmp_path, **settings)
    run = leg(tmp_path / 'on', resume_from=tmp_path / 'iter_6.pth', **settings)
    if loop == 'iterations':
        assert run.steps == {step: oracle.steps[step] for step in range(6, 18)}
    assert [step['lr'] for step in run.steps.values()][:12] == [
        oracle.steps[step]['lr'] for step in range(6, 18)
    ]
    assert any('random' in line for line in run.caveats)
    assert '0 ranks' not in run.log
    report = run.log[run.log.index('Resumed from') :]
    assert not [line for line in report.splitlines() if 'schedule' in line.lower()]


def test_a_run_that_is_killed_resumes_from_its_last_checkpoint(tmp_path):
    settings = looping('epochs', data('TorchRandom', workers=2, persistent=True)) | saving(4)
    run = broken(tmp_path / 'broken', Kills(6), Kills(15), **settings)
    assert_exact(run, stock(tmp_path, **settings))


def test_a_hook_sees_the_loader_that_the_config_describes(tmp_path):
    runner = make_runner(tmp_path, custom_hooks=[SAFE], **looping('epochs', data('ClassBalanced')))
    loader, sampler = runner.train_dataloader, runner.train_dataloader.sampler
    counts = list(sampler.counts)
    runner.train()
    assert runner.train_dataloader is loader
    assert (loader.sampler, loader.batch_sampler.sampler) == (sampler, sampler)
    assert sampler.counts == counts
