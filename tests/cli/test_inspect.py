"""`mmoptim inspect`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from processes import ROOT
from toy_runs import VALIDATION, ToyNet, optim, train

from mmoptim_ext import load_checkpoint
from mmoptim_ext.cli import main

SAFE = dict(type='SafeResumeHook')


@pytest.fixture
def inspect(capsys):
    def call(path, *flags):
        capsys.readouterr()
        assert main(['inspect', str(path), *flags]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if flags else out

    return call


@pytest.fixture(scope='module')
def ours(tmp_path_factory):
    best = dict(type='CheckpointHook', interval=1, save_best='toy/loss', rule='less')
    return train(
        tmp_path_factory.mktemp('ours'),
        optim_wrapper=optim(rules=[dict(match='embed', freeze=True)]),
        param_scheduler=dict(type='StepLR', step_size=1, gamma=0.5),
        custom_hooks=[SAFE, dict(type='FastEMAHook', momentum=0.5)],
        default_hooks=dict(checkpoint=best),
        **VALIDATION,
    )


def test_a_checkpoint_of_ours(ours, inspect):
    path = Path(ours.work_dir, 'epoch_4.pth')
    found = inspect(path, '--json')
    assert (found['iter'], found['epoch'], found['weights']) == (24, 4, 'ema')
    assert found['sound'] and found['resumable'] and not found['problems']
    rates = [group['lr'] for group in ours.optim_wrapper.optimizer.param_groups]
    assert found['optimizers'] == [dict(name='', type='AdamW', lr=max(rates), lr_min=min(rates))]
    trained = {name: p for name, p in ours.model.named_parameters() if p.requires_grad}
    assert found['averaged'] == list(trained) and 'embed.weight' not in trained
    [best] = path.parent.glob('best_*')
    assert found['best'] == {best.name: min(ours.message_hub.get_scalar('val/toy/loss').data[0])}
    sizes, count = found['sizes'], sum(p.numel() for p in trained.values())
    assert sum(sizes.values()) == path.stat().st_size
    assert sizes['weights'] == 4 * sum(p.numel() for p in ToyNet().parameters())
    # Each tensor has two moments and a step. MMEngine's base-lr group holds one more number.
    assert sizes['optimizer'] == 8 * count + 4 * len(trained) + 4
    assert {'resumable', 'AdamW', '0.00125', 'ema', best.name} <= set(inspect(path).split())
    assert inspect(best, '--json')['problems'] == ['It has no optimizer state.']


def test_a_stock_work_dir_with_its_own_names_and_a_file_with_two_optimizers(tmp_path, inspect):
    saving = dict(type='CheckpointHook', out_dir=str(tmp_path / 'out'), filename_tmpl='e{}.pt')
    train(
        tmp_path / 'run',
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        custom_hooks=[],
        default_hooks=dict(checkpoint=saving | dict(interval=2)),
    )
    found = inspect(tmp_path / 'run', '--json')
    assert (found['resume'], found['iter']) == (str(tmp_path / 'out/run/e4.pt'), 24)
    assert [file['epoch'] for file in found['checkpoints']] == [2, 4]
    last = found['checkpoints'][-1]
    assert last['resumable'] and last['weights'] == 'live'
    assert last['optimizers'] == [dict(name='', type='SGD', lr=0.01, lr_min=0.01)]

    checkpoint = load_checkpoint(found['resume'])
    checkpoint['optimizer'] = dict.fromkeys('gd', checkpoint['optimizer'])
    checkpoint['meta']['cfg'] = "optim_wrapper = dict(g=dict(optimizer=dict(type='SGD')))"
    torch.save(checkpoint, tmp_path / 'two.pth')
    assert 'g SGD, d unknown' in inspect(tmp_path / 'two.pth')


def test_the_marked_file_is_the_one_that_a_resume_takes(ours, tmp_path, inspect):
    folder = Path(shutil.copytree(ours.work_dir, tmp_path / 'copy'))
    damaged = folder / 'epoch_4.pth'
    damaged.write_bytes(damaged.read_bytes()[:-100])
    before = {path: path.stat().st_mtime_ns for path in folder.rglob('*')}
    rows = [line.split() for line in inspect(folder).splitlines()]
    assert ['epoch_4.pth', 'damaged'] in rows
    assert next(row[:4] for row in rows if '*' in row) == ['*', 'epoch_3.pth', '18', '3']
    assert {path: path.stat().st_mtime_ns for path in folder.rglob('*')} == before

    branch = train(tmp_path / 'b', custom_hooks=[SAFE | dict(branch_from=folder / 'epoch_3.pth')])
    origin = inspect(Path(branch.work_dir, 'epoch_4.pth'), '--json')['origin']
    assert origin['branched_from'] == str(folder / 'epoch_3.pth')
    resumed = train(folder, custom_hooks=[SAFE | dict(auto_resume=True)])
    assert len(resumed.recorder.lr) == 24 - 18

    for path in folder.glob('epoch_*'):
        path.write_bytes(b'')
    assert inspect(folder, '--json')['resume'] is None
    assert '--resume would be refused: Every checkpoint' in inspect(folder)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), 'w')


def test_odd_files_are_described_and_no_code_runs(ours, tmp_path, inspect, capsys):
    whole, path = load_checkpoint(f'{ours.work_dir}/epoch_1.pth'), tmp_path / 'odd.pth'
    for content, sound, words in [
        (whole | dict(extra=Touches(tmp_path / 'ran')), True, '--trust-checkpoint'),
        (whole | dict(state_dict={'w\x1b': torch.tensor(torch.nan)}), False, r'NaN in w\x1b'),
        (whole['state_dict'], True, 'no optimizer state'),
        (dict(model=whole['state_dict'], optimizer=dict(step=3), meta='x'), True, 'not MMEngine'),
        ([1, 2], True, 'no weights'),
    ]:
        torch.save(content, path)
        found = inspect(path, '--json')
        assert (found['sound'], found['resumable']) == (sound, False)
        assert words in inspect(path)
    assert not (tmp_path / 'ran').exists()
    path.unlink()
    for missing in (path, tmp_path):
        assert main(['inspect', str(missing)]) == 2
        assert 'There is no checkpoint' in capsys.readouterr().err


@pytest.mark.parametrize('name', ['format_1.pth', 'format_2.pth'])
def test_files_of_earlier_releases(name, inspect):
    path = ROOT / 'tests/fixtures' / name
    found = inspect(path, '--json')
    assert found['resumable'] and found['iter'] == load_checkpoint(str(path))['meta']['iter']
