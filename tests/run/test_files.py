"""The last good checkpoint is never lost, and nothing that belongs to another run is touched."""

import math
import resource
import shutil
import signal
import time
import zipfile

import pytest
import torch
from mmengine.fileio import LocalBackend, register_backend
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from processes import ROOT, Job, run_ranks
from toy_runs import (
    VALIDATION,
    ToyNet,
    assert_same_weights,
    by_iteration,
    log_of,
    train,
    write_config,
)

from mmoptim_ext import ConfigError, load_checkpoint
from mmoptim_ext.checkpoints.folder import Folder
from mmoptim_ext.cli import main

SAFE = dict(type='SafeResumeHook')
TRAIN = ROOT / 'tools/train.py'


def saving(**options):
    return dict(default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=1) | options))


def epochs(count):
    return dict(train_cfg=dict(by_epoch=True, max_epochs=count))


def names(folder):
    return sorted(path.name for path in folder.glob('*.pth*'))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob('*') if path.is_file()}


@pytest.mark.parametrize('is_copy', [False, True])
@pytest.mark.parametrize('rule', ['less', 'greater'])
def test_the_run_that_is_resumed_from_is_untouched(tmp_path, is_copy, rule):
    options = saving(save_best='toy/loss', rule=rule, max_keep_ckpts=1, published_keys='state_dict')
    a, b = tmp_path / 'a', tmp_path / 'b'
    train(a, **options, **VALIDATION, **epochs(2))
    before = contents(a)
    if is_copy:
        shutil.copytree(a, b)
    train(
        b, **options, **VALIDATION, resume=True, load_from=None if is_copy else f'{a}/epoch_2.pth'
    )
    assert contents(a) == before
    best = 4 if rule == 'less' else 1
    assert [n for n in names(b) if '-' not in n] == [
        f'best_toy_loss_epoch_{best}.pth',
        'epoch_4.pth',
    ]


def flip_a_bit_in_a_tensor(path):
    with zipfile.ZipFile(path) as archive:
        tensor = archive.read(next(n for n in archive.namelist() if '/data/' in n))
    data = bytearray(path.read_bytes())
    data[data.index(tensor) + 3] ^= 64
    path.write_bytes(data)


def zero_the_pickle(path):
    data = path.read_bytes()
    path.write_bytes(data[:500] + bytes(500) + data[1000:])


@pytest.mark.parametrize('damage', [flip_a_bit_in_a_tensor, zero_the_pickle])
@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_a_damaged_checkpoint_is_passed_over_in_any_script(tmp_path, damage, runner_type):
    whole = train(tmp_path, runner_type=runner_type)
    damage(tmp_path / 'epoch_4.pth')
    with pytest.raises(ConfigError, match='damaged'):
        load_checkpoint(str(tmp_path / 'epoch_4.pth'))
    resumed = train(tmp_path, runner_type=runner_type, resume=True)
    assert len(resumed.recorder.lr) == 6
    assert_same_weights(resumed, whole)


def test_the_newest_checkpoint_wins_whatever_the_pointer_says(tmp_path):
    train(tmp_path)
    (tmp_path / 'last_checkpoint').write_text(str(tmp_path / 'epoch_3.pth'))
    assert Folder(str(tmp_path)).newest() == str(tmp_path / 'epoch_4.pth')
    (tmp_path / '.best_loss_epoch_4.pth.partial').touch()
    assert not train(tmp_path, resume=True).recorder.lr
    assert not list(tmp_path.glob('.*.partial'))


@HOOKS.register_module(force=True)
class Ruins(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 2:
            runner.model.head.bias.data.fill_(math.nan)


@pytest.mark.parametrize(('interval', 'kept'), [(1, ['epoch_2.pth', 'nonfinite.pth']), (-1, [])])
def test_weights_that_are_not_finite_stop_the_run_with_an_error(tmp_path, capsys, interval, kept):
    """MMEngine's own constructor skips no update, and the second run saves nothing."""
    path = write_config(
        tmp_path / 'c.py',
        custom_hooks=[dict(type='Ruins')],
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        **saving(interval=interval, max_keep_ckpts=1, save_last=False),
    )
    assert main(['train', path]) == 1
    assert 'are not finite' in capsys.readouterr().err
    assert names(tmp_path / 'run') == kept
    assert Folder(tmp_path / 'run').pointer() == (str(tmp_path / 'run' / kept[0]) if kept else '')


def test_a_run_that_loads_ruined_weights_stops_too(tmp_path):
    state = {name: value * math.nan for name, value in ToyNet().state_dict().items()}
    torch.save(state, tmp_path / 'nan.pth')
    plain = dict(optimizer=dict(type='SGD', lr=0.01))
    with pytest.raises(FloatingPointError):
        train(tmp_path, load_from=str(tmp_path / 'nan.pth'), optim_wrapper=plain)


class RuinsStatistics(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 2:
            runner.model.norm.running_var.fill_(math.nan)


def test_nan_in_buffers_alone_displaces_no_checkpoint(tmp_path):
    hooks, model = [SAFE, RuinsStatistics()], dict(type='NormNet')
    with pytest.raises(FloatingPointError, match='last sound checkpoint is .*epoch_2'):
        train(tmp_path, model=model, custom_hooks=hooks, **saving(max_keep_ckpts=1))
    assert names(tmp_path) == ['epoch_2.pth', 'nonfinite.pth']
    assert Folder(str(tmp_path)).newest() == str(tmp_path / 'epoch_2.pth')


@pytest.mark.parametrize('hook', ['EMAHook', 'FastEMAHook'])
def test_a_resume_without_the_ema_hook_goes_on_from_the_live_weights(tmp_path, hook):
    whole = train(tmp_path, custom_hooks=[SAFE, dict(type=hook, momentum=0.1)])
    resumed = train(tmp_path / 'resumed', tmp_path / 'epoch_2.pth')
    assert_same_weights(resumed, whole)
    assert 'no EMA hook' in log_of(resumed)


@HOOKS.register_module(force=True)
class FillsTheDisk(Hook):
    """The system then refuses the write, as it does on a full disk."""

    def before_train_epoch(self, runner):
        if runner.epoch == 2:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, -1))


def test_a_full_disk_is_one_message_and_costs_no_checkpoint(tmp_path):
    path = write_config(
        tmp_path / 'c.py',
        model=dict(type='ToyNet', width=128),
        custom_imports=dict(imports=['mmoptim_ext', 'test_files']),
        custom_hooks=[dict(type='FillsTheDisk')],
        **saving(max_keep_ckpts=1),
    )
    statuses, output = run_ranks(None, TRAIN, path)
    assert (statuses, 'Traceback' in output) == ([1], False)
    assert 'error: No space is left for' in output
    assert names(tmp_path / 'run') == ['epoch_2.pth']


def test_a_second_live_run_is_refused_and_a_dead_one_blocks_nothing(tmp_path, capsys):
    path = write_config(tmp_path / 'c.py', **by_iteration(10**6, 5))
    with Job(None, TRAIN, path) as job:
        while not (tmp_path / 'run/last_checkpoint').exists():
            assert job.is_running, job.output
            time.sleep(0.02)
        assert main(['train', path, '--resume']) == 2
        assert f'process {job.processes[0].pid} on' in capsys.readouterr().err
        with pytest.raises(ConfigError, match='Another run is training'):
            train(tmp_path / 'run')
        assert main(['explain', path]) == 0
        job.signal_groups(signal.SIGKILL)
        job.wait()
    assert train(tmp_path / 'run', **epochs(1)).iter == 6


def test_a_remote_back_end_with_a_path_that_looks_local(tmp_path):
    store = {}

    @register_backend('toy_store', force=True)
    class Store(LocalBackend.__base__):
        join_path = LocalBackend.join_path
        get = get_text = isfile = exists = staticmethod(store.get)
        isdir = staticmethod(lambda path: False)
        remove = staticmethod(store.pop)

        def put(self, data, path):
            store[path] = data

    train(tmp_path, **saving(backend_args=dict(backend='toy_store'), max_keep_ckpts=1))
    assert ([*store], names(tmp_path)) == ([str(tmp_path / 'epoch_4.pth')], [])


def test_resume_beside_pretrained_weights_names_load_from(tmp_path):
    torch.save(dict(state_dict={}), tmp_path / 'pretrained.pth')
    with pytest.raises(ConfigError, match='load_from'):
        train(tmp_path, tmp_path / 'pretrained.pth')


def test_one_hooks_deletions_do_not_reach_anothers_files(tmp_path):
    archive = dict(type='CheckpointHook', interval=1, out_dir=str(tmp_path / 'archive'))
    for count in (2, 4):
        options = saving(max_keep_ckpts=1) | epochs(count)
        train(tmp_path / 'run', resume=True, custom_hooks=[SAFE, archive], **options)
    assert len(names(tmp_path / 'archive/run')) == 4


def test_a_run_that_went_on_without_the_hook_is_resumed_where_it_got_to(tmp_path):
    train(tmp_path, **epochs(1))
    train(tmp_path, custom_hooks=[], **saving(interval=3), **epochs(3))
    assert Folder(str(tmp_path)).newest() == str(tmp_path / 'epoch_3.pth')


@HOOKS.register_module(force=True)
class SavesForItself(Hook):
    def after_train_iter(self, runner, *args, **kwargs):
        if runner.iter == 6:
            runner.save_checkpoint(runner.work_dir, 'own.pth', by_epoch=False)


def test_a_hooks_own_checkpoint_after_a_validation_has_its_iteration(tmp_path):
    train(tmp_path, custom_hooks=[SAFE, dict(type='SavesForItself')], **VALIDATION, **epochs(2))
    assert load_checkpoint(str(tmp_path / 'own.pth'))['meta']['iter'] == 7
