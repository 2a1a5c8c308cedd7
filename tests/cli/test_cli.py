import os

import pytest
import torch
from toy_runs import VALIDATION, assert_same_weights, optim, write_config

from mmoptim_ext import load_checkpoint
from mmoptim_ext.cli import main

SHORT = dict(train_cfg=dict(by_epoch=True, max_epochs=1))
ONE_KEPT = dict(checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=1))


def groups_in(path):
    return load_checkpoint(str(path))['optimizer']['param_groups']


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_train_resume_and_test(tmp_path, capsys, runner_type):
    testing = {key.replace('val', 'test', 1): value for key, value in VALIDATION.items()}
    path = write_config(
        tmp_path / 'c.py',
        runner_type=runner_type,
        env_cfg=None,
        randomness=dict(seed=None),
        **testing,
    )
    run, again = tmp_path / 'run', tmp_path / 'again'
    assert main(['train', path]) == 0
    assert (
        main(['train', path, '--resume', str(run / 'epoch_2.pth'), '--work-dir', str(again)]) == 0
    )
    assert not (again / 'epoch_2.pth').exists()
    assert_same_weights(again / 'epoch_4.pth', run / 'epoch_4.pth')
    assert main(['test', path, str(run / 'epoch_4.pth')]) == 0
    output = capsys.readouterr().out
    assert 'eta: ' in output
    assert 'toy/loss: ' in output


def test_flags_reach_the_optimizer(tmp_path):
    path = write_config(
        tmp_path / 'c.py',
        optim_wrapper=optim('Grouped', rules=(dict(match='head', lr_mult=2),)),
        auto_scale_lr=dict(base_batch_size=8),
        **SHORT,
    )
    option = 'optim_wrapper.paramwise_cfg.rules.0.lr_mult=10'
    assert main(['train', path, '--amp', '--auto-scale-lr', '--cfg-options', option]) == 0
    assert [group['lr'] for group in groups_in(tmp_path / 'run/epoch_1.pth')] == [0.005, 0.05]
    assert "type='AutocastOptimWrapper'" in (tmp_path / 'run/c.py').read_text()


def test_resume_with_nothing_to_resume_says_so_and_keeps_load_from(tmp_path, capsys):
    main(['train', write_config(tmp_path / 'c.py', **SHORT)])
    start = str(tmp_path / 'run/epoch_1.pth')
    still = optim(optimizer=dict(type='SGD', lr=0))
    path = write_config(tmp_path / 'c.py', load_from=start, optim_wrapper=still, **SHORT)
    assert main(['train', path, '--resume', '--work-dir', str(tmp_path / 'new')]) == 0
    assert 'nothing to resume' in capsys.readouterr().out
    assert_same_weights(tmp_path / 'new/epoch_1.pth', start)


def test_resume_passes_over_a_truncated_checkpoint(tmp_path, capsys):
    path = write_config(tmp_path / 'c.py')
    main(['train', path])
    last = tmp_path / 'run/epoch_4.pth'
    whole = last.rename(tmp_path / 'whole.pth')
    last.write_bytes(whole.read_bytes()[:-100])
    assert main(['train', path, '--resume']) == 0
    assert 'epoch_4.pth is cut short' in capsys.readouterr().out
    assert_same_weights(last, whole)
    for saved in last.parent.glob('*.pth'):
        saved.write_bytes(b'')
    assert main(['train', path, '--resume']) == 2


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoint_runs_no_code_unless_it_is_trusted(tmp_path, capsys):
    path = write_config(tmp_path / 'c.py', **SHORT)
    main(['train', path])
    saved, marker = tmp_path / 'run/epoch_1.pth', tmp_path / 'marker'
    checkpoint = load_checkpoint(str(saved))
    checkpoint['meta']['config'] = f'__import__("os").mkdir({str(marker)!r})'
    torch.save(checkpoint, saved)
    assert main(['train', path, '--resume']) == 0
    del checkpoint['meta']['config']
    torch.save(checkpoint | dict(extra=MakesAFolder(marker)), saved)
    assert main(['train', path, '--resume']) == 2
    assert 'mkdir' in (error := capsys.readouterr().err)
    assert '--trust-checkpoint' in error
    assert not marker.exists()
    assert main(['train', path, '--resume', '--trust-checkpoint']) == 0
    assert marker.exists()


def test_a_dumped_config_keeps_no_trust_and_runs_on_one_process(tmp_path):
    path = write_config(tmp_path / 'c.py', launcher='pytorch', **SHORT)
    assert main(['train', path, '--trust-checkpoint']) == 0
    assert 'trust=' not in (tmp_path / 'run/c.py').read_text()
    assert main(['train', path, '--launcher', 'pytorch']) == 2


def test_a_path_in_the_home_folder_keeps_the_seed(tmp_path, monkeypatch):
    monkeypatch.setenv('HOME', str(tmp_path))
    path = write_config(tmp_path / 'c.py', randomness=dict(seed=None))
    assert main(['train', path]) == 0
    assert (
        main(['train', path, '--resume', '~/run/epoch_2.pth', '--work-dir', f'{tmp_path}/b']) == 0
    )
    assert_same_weights(tmp_path / 'b/epoch_4.pth', tmp_path / 'run/epoch_4.pth')
