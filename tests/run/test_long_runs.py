"""Requeue, branch, roll back, extend: no command and no message of ours throws work away."""

import builtins
import contextlib
import errno
import io
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS
from processes import ROOT, run_ranks
from stopped_runs import (
    DDP,
    SAFE,
    Kills,
    assert_exact,
    broken,
    config_file,
    data,
    follow_advice,
    leg,
    looping,
    on_two_ranks,
    saving,
    stock,
    stop_after,
    trained,
)
from toy_runs import VALIDATION, ToyData, ToyNet, by_iteration

from mmoptim_ext import ConfigError, load_checkpoint
from mmoptim_ext.cli import main

AUTO = dict(type='SafeResumeHook', auto_resume=True)
LONG = by_iteration(40, 10)


def warnings_of(run):
    """Return each warning, with the lines that continue it."""
    records = re.split(r'^(?=\d{4}/\d\d/\d\d )', run.log, flags=re.MULTILINE)
    return [record for record in records if ' - WARNING - ' in record]


def report_of(run):
    return re.search(r'Resumed from.*?(?=^\d{4}/|\Z)', run.log, re.DOTALL | re.MULTILINE)[0]


def test_a_clock_that_is_behind_decides_nothing(tmp_path):
    settings = by_iteration(40, 3)
    leg(tmp_path, Kills(7), **settings)
    before, now, now_ns = {*tmp_path.iterdir()}, time.time, time.time_ns
    with (
        mock.patch('time.time', lambda: now() - 3600),
        mock.patch('time.time_ns', lambda: now_ns() - 3600 * 10**9),
    ):
        leg(tmp_path, Kills(34), resume=True, **settings)
    for path in {*tmp_path.iterdir()} - before:
        os.utime(path, (now() - 3600,) * 2)
    assert leg(tmp_path, resume=True, **settings).first == 33


@contextlib.contextmanager
def stale(path):
    """Make opening this file fail as it can on NFS."""
    real = io.open

    def opens(file, *args, **kwargs):
        if str(file) == str(path):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(path))
        return real(file, *args, **kwargs)

    with mock.patch.object(builtins, 'open', opens), mock.patch.object(io, 'open', opens):
        yield


def start_or_error(folder, **settings):
    try:
        return leg(folder, resume=True, **settings).first
    except (ConfigError, OSError, RuntimeError) as error:
        return str(error)


def test_an_error_of_the_file_system_is_not_damage(tmp_path):
    leg(tmp_path, Kills(21), **LONG)
    with stale(tmp_path / 'iter_20.pth'):
        error = start_or_error(tmp_path, **LONG)
    assert os.strerror(errno.ESTALE) in str(error)
    assert leg(tmp_path, resume=True, **LONG).first == 20


def disagreeing_ranks(folder):
    rank, settings, found = torch.distributed.get_rank(), by_iteration(12, 5) | DDP, {}
    for name in ('unshared', 'stale_0', 'stale_1'):
        leg(folder / name, Kills(11), **settings)
        torch.distributed.barrier()
        work_dir = folder / ('other' if name == 'unshared' and rank == 1 else name)
        with stale(folder / f'stale_{rank}/iter_10.pth'):
            found[name] = start_or_error(work_dir, **settings)
    return found


def test_ranks_that_see_other_things_agree_or_all_stop(tmp_path):
    first, second = on_two_ranks(disagreeing_ranks, tmp_path, timeout=60)
    assert first['unshared'] == second['unshared'] == 10 or all(
        isinstance(found['unshared'], str) for found in (first, second)
    )
    for name in ('stale_0', 'stale_1'):
        for found in (first, second):
            assert os.strerror(errno.ESTALE) in str(found[name]), (name, first, second)


@MODELS.register_module(force=True)
class Adapted(ToyNet):
    """Trains and saves its head alone, as LoRA's and xtuner's models do."""

    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.head.requires_grad_(True)

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        for name in [name for name in state if 'head' not in name]:
            del state[name]
        return state


def write_base(path, shift):
    state = {name: value + shift for name, value in ToyNet().state_dict().items()}
    torch.save(dict(state_dict=state), path)
    return dict(model=dict(type='Adapted'), load_from=str(path), safe=AUTO)


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_frozen_weights_come_from_where_the_run_first_got_them(tmp_path, runner_type):
    settings = write_base(tmp_path / 'base.pth', 0.1) | dict(runner_type=runner_type)
    run = leg(tmp_path / 'run', stop_after(4), **settings)
    run = run.then(leg(tmp_path / 'run', stop_after(8), **settings))
    # As mmdet's --resume does, this start forgets load_from.
    run = run.then(leg(tmp_path / 'run', **settings | dict(safe=SAFE, load_from=None, resume=True)))
    assert_exact(run, leg(tmp_path / 'whole', **settings))


@pytest.mark.parametrize('change', ['rewritten', 'deleted'])
def test_frozen_weights_that_are_not_the_same_are_noticed(tmp_path, change):
    settings = write_base(tmp_path / 'base.pth', 0.1)
    leg(tmp_path / 'run', stop_after(4), **settings)
    write_base(tmp_path / 'base.pth', 0.2)
    if change == 'deleted':
        (tmp_path / 'base.pth').unlink()
    with contextlib.suppress(ConfigError):
        assert leg(tmp_path / 'run', **settings).caveats


def test_released_weights_that_kept_their_progress_are_not_resumed(tmp_path):
    stock(tmp_path / 'theirs')
    checkpoint = load_checkpoint(str(tmp_path / 'theirs/epoch_4.pth'))
    del checkpoint['optimizer']
    torch.save(checkpoint, tmp_path / 'released.pth')
    with pytest.raises(ConfigError, match='resume'):
        leg(tmp_path / 'run', resume_from=tmp_path / 'released.pth')


def test_a_run_that_saves_no_optimizer_still_resumes(tmp_path):
    settings = LONG | saving(10, save_optimizer=False)
    leg(tmp_path, Kills(21), **settings)
    run = leg(tmp_path, resume=True, **settings)
    assert run.first == 20
    assert any('optimizer' in line for line in run.caveats)


@pytest.mark.parametrize(
    ('flags', 'keys'),
    [
        ('', {}),
        ('', dict(load_from='PARENT')),
        ('', dict(load_from='PARENT', resume=True)),
        ('--resume', {}),
        ('--resume PARENT', {}),
        ('--branch-from PARENT', {}),
    ],
)
def test_the_message_at_a_stop_can_be_followed_literally(tmp_path, capsys, flags, keys):
    leg(tmp_path / 'parent', Kills(31), **LONG)
    paths = dict(PARENT=str(tmp_path / 'parent/iter_30.pth'))
    keys = {key: paths.get(value, value) for key, value in keys.items()}
    stops = [dict(type='Sends', at=at) for at in (34, 36)]
    path = config_file(tmp_path / 'c.py', stops, **LONG, **keys)
    command = ['train', path, *(paths.get(word, word) for word in flags.split())]
    for _ in stops:
        with pytest.raises(SystemExit, match='143'):
            main(command)
        command = follow_advice(command, capsys.readouterr().out)
    assert main(command) == 0
    steps = trained(tmp_path / 'run')
    assert steps == list(range(steps[0], 40))


def test_a_rollback_by_branch_from_happens_once(tmp_path):
    """A branch into its parent's own folder is refused, or it goes back and then requeues."""
    settings = by_iteration(16, 4)
    leg(tmp_path, Kills(13), **settings)
    safe = SAFE | dict(branch_from=str(tmp_path / 'iter_4.pth'))
    with contextlib.suppress(ConfigError):
        run = leg(tmp_path, stop_after(14), safe=safe, **settings)
        assert run.first == 4 or any('iter_4.pth' in warning for warning in warnings_of(run))
        assert leg(tmp_path, safe=safe, **settings).first == 14


@HOOKS.register_module(force=True)
class GetsWorse(Hook):
    priority = 'HIGHEST'

    def after_val_epoch(self, runner, metrics=None):
        metrics['toy/loss'] = float(runner.iter)


def test_a_branch_whose_parent_has_deleted_its_best_file(tmp_path):
    settings = saving(1, by_epoch=True, save_best='toy/loss') | VALIDATION
    settings['hooks'] = [dict(type='GetsWorse')]
    leg(tmp_path / 'parent', **settings)
    next((tmp_path / 'parent').glob('best_*.pth')).unlink()
    run = leg(tmp_path / 'branch', resume_from=tmp_path / 'parent/epoch_2.pth', **settings)
    assert 'best_toy_loss_epoch_1.pth' in ''.join([*warnings_of(run), report_of(run)])
    assert len([*(tmp_path / 'branch').glob('best_*.pth')]) == 1


@pytest.mark.parametrize('change', ['longer', 'new schedule'])
def test_the_report_gives_the_lr_before_and_after(tmp_path, change):
    cosine = dict(param_scheduler=dict(type='WarmupAnnealingLR', by_epoch=False))
    whole = leg(tmp_path / 'whole', **by_iteration(20), **cosine)
    leg(tmp_path, stop_after(15), **by_iteration(20), **cosine)
    later = by_iteration(60) | cosine
    if change == 'new schedule':
        steps = dict(type='MultiStepLR', by_epoch=False, milestones=[10], gamma=0.5)
        later = by_iteration(20) | dict(param_scheduler=steps, safe=SAFE | dict(new_schedule=True))
    run = leg(tmp_path, resume=True, **later)
    before, after = map(float, re.search(r'lr (\S+) -> ([\d.e+-]*\d)', report_of(run)).groups())
    assert before == pytest.approx(whole.steps[15]['lr'], rel=0.01)
    assert after == pytest.approx(run.steps[15]['lr'], rel=0.01)


def test_the_report_names_each_change_in_the_config(tmp_path):
    leg(tmp_path, stop_after(15), **by_iteration(20))
    changed = by_iteration(30) | dict(model=dict(type='ToyNet', dropout=0.1))
    report = report_of(leg(tmp_path, resume=True, **changed))
    assert 'max_iters' in report
    assert 'dropout' in report


def samples(run):
    """Return the data set's indices that a run without augmentation has trained on, in order."""
    rows = ToyData().inputs.tolist()
    return [rows.index(row) for step in sorted(run.steps) for row in run.steps[step]['inputs']]


def plain(loop, batch_size):
    sampler = 'InfiniteSampler' if loop == 'iterations' else 'DefaultSampler'
    steady = dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.002)))
    return looping(loop, data(sampler, noise=0, batch_size=batch_size)) | steady


@pytest.mark.parametrize('loop', ['epochs', 'iterations'])
@pytest.mark.parametrize('batch_size', [1, 4])
def test_another_batch_size_goes_on_at_the_next_unseen_sample(tmp_path, batch_size, loop):
    order = samples(stock(tmp_path / 'stock', **plain(loop, 2)))
    leg(tmp_path, stop_after(4), **plain(loop, 2))
    run = leg(tmp_path, resume=True, **plain(loop, batch_size))
    assert samples(run)[:8] == order[8:16]
    assert 'batch' in report_of(run)


@pytest.mark.parametrize('loop', ['epochs', 'iterations'])
def test_the_place_in_the_data_outlasts_a_second_resume_at_the_new_batch_size(tmp_path, loop):
    order = samples(stock(tmp_path / 'stock', **plain(loop, 2)))
    leg(tmp_path, stop_after(4), **plain(loop, 2))
    first = 4 if loop == 'iterations' else 2
    run = leg(tmp_path, stop_after(first + 2), resume=True, **plain(loop, 4))
    run = run.then(leg(tmp_path, resume=True, **plain(loop, 4)))
    assert samples(run)[:24] == order[8:32]


def stop_on_two_ranks(folder):
    for loop in ('epochs', 'iterations'):
        leg(folder / loop, stop_after(2), **plain(loop, 2), **DDP)


def test_fewer_ranks_go_on_at_the_next_unseen_sample(tmp_path):
    on_two_ranks(stop_on_two_ranks, tmp_path)
    for loop in ('epochs', 'iterations'):
        order = samples(stock(tmp_path / f'stock_{loop}', **plain(loop, 2)))
        run = leg(tmp_path / loop, resume=True, **plain(loop, 2))
        assert samples(run)[:8] == order[8:16]
        assert 'rank' in report_of(run)


def test_auto_scale_lr_with_accumulation_is_warned_of(tmp_path):
    wrapper = dict(optimizer=dict(type='SGD', lr=0.02), accumulative_counts=2)
    scaling = dict(enable=True, base_batch_size=16)
    run = leg(tmp_path, Kills(1), optim_wrapper=wrapper, auto_scale_lr=scaling)
    assert any(re.search(r'base_batch_size\D+8\b', warning) for warning in warnings_of(run))


def test_a_read_only_work_dir_is_one_message():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = config_file(folder / 'c.py')
        (folder / 'run').mkdir(mode=0o555)
        folder.chmod(0o755)
        # Root may write anywhere, so it becomes the user nobody.
        program = (
            'import os, sys, stopped_runs; from mmoptim_ext.cli import main; '
            '"".encode("utf-8-sig"); '  # nobody may be able to read Python's own files
            'os.getuid() or os.setuid(65534); sys.exit(main(sys.argv[1:]))'
        )
        statuses, output = run_ranks(None, '-c', program, 'train', path, '--resume')
    assert statuses != [0]
    assert 'Traceback' not in output, output
    assert str(folder / 'run') in output.splitlines()[-1]


class BacksUp(Hook):
    def after_train_epoch(self, runner):
        if runner.epoch == 1:
            folder = Path(runner.work_dir)
            shutil.copytree(folder, folder.with_name('backup'))
            path = config_file(folder.with_name('c.py'))
            self.second_run = run_ranks(None, ROOT / 'tools/train.py', path, '--resume')


def test_a_hook_that_copies_the_work_dir_does_not_release_it(tmp_path):
    leg(tmp_path / 'run', backs_up := BacksUp())
    statuses, output = backs_up.second_run
    assert (statuses, 'Another run' in output) == ([2], True)
    assert leg(tmp_path / 'backup', resume=True).first == 6


def test_a_cool_down_from_any_checkpoint_has_no_jump_and_resumes_exactly(tmp_path):
    warmup = dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=30)
    parent = leg(tmp_path / 'parent', **LONG, param_scheduler=warmup)
    cooling = dict(
        type='WarmupAnnealingLR', by_epoch=False, begin=10, curve='sqrt', from_present=True
    )
    branch = dict(branch_from=str(tmp_path / 'parent/iter_10.pth'), new_schedule=True)
    settings = by_iteration(20) | dict(param_scheduler=cooling, safe=SAFE | branch)
    whole = leg(tmp_path / 'whole', **settings)
    assert whole.steps[10]['lr'] == pytest.approx(parent.steps[10]['lr'], rel=1e-9)
    assert whole.steps[19]['lr'] < whole.steps[10]['lr'] / 10
    assert_exact(broken(tmp_path / 'broken', 13, 17, **settings), whole)
