"""The train and publish scripts that mmseg, mmdet and mmpretrain ship, run as they are."""

import importlib.util
import pickle
import time
from pathlib import Path

import pytest
import torch
from processes import run_ranks
from stopped_runs import SAFE, config_file, follow_advice, leg, stock, trained
from toy_runs import assert_same_weights, by_iteration

PACKAGES = ['mmseg', 'mmdet', 'mmpretrain']
for package in PACKAGES:
    pytest.importorskip(package)

RUN = by_iteration(12, 4) | dict(model=dict(type='ToyNet', dropout=0.2))
STOPS = [dict(type='Sends', at=at) for at in (5, 8)]


def script(package, name):
    return next(Path(importlib.util.find_spec(package).origin).parent.glob(f'.mim/tools/{name}'))


@pytest.fixture(scope='module')
def pretrained(tmp_path_factory):
    """Released weights as most are: a finished run's checkpoint, less the optimizer."""
    folder = tmp_path_factory.mktemp('pretrained')
    stock(folder, **by_iteration(20, 20))
    checkpoint = torch.load(folder / 'iter_20.pth')
    del checkpoint['optimizer']
    torch.save(checkpoint, folder / 'released.pth')
    return str(folder / 'released.pth')


def run(command, status):
    statuses, output = run_ranks(None, *command, timeout=120)
    assert statuses == [status], output[-3000:]
    return output


@pytest.mark.parametrize('package', PACKAGES)
@pytest.mark.parametrize('how', ['auto_resume', 'auto_resume and --resume', 'branch_from'])
def test_one_command_is_right_at_every_requeue(tmp_path, pretrained, package, how):
    whole = leg(tmp_path / 'whole', load_from=pretrained, **RUN)
    hook, first = dict(auto_resume=True), 0
    if how == 'branch_from':
        hook, first = dict(branch_from=str(tmp_path / 'whole/iter_4.pth')), 4
    path = config_file(tmp_path / 'c.py', [SAFE | hook, STOPS[0]], load_from=pretrained, **RUN)
    command = [script(package, 'train.py'), path, *['--resume'] * ('--resume' in how)]
    assert follow_advice(command, run(command, 143)) == command
    assert 'not exact' not in run(command, 0)
    assert trained(tmp_path / 'run') == list(range(first, 12))
    if '--resume' not in how or package == 'mmseg':  # the others' --resume clears load_from
        assert_same_weights(tmp_path / 'run/iter_12.pth', whole.runner)


@pytest.mark.parametrize('package', PACKAGES)
def test_the_message_at_a_stop_can_be_followed_literally(tmp_path, pretrained, package):
    whole = leg(tmp_path / 'whole', load_from=pretrained, **RUN)
    path = config_file(tmp_path / 'c.py', [SAFE, *STOPS], load_from=pretrained, **RUN)
    command = [script(package, 'train.py'), path]
    for _ in STOPS:
        output = run(command, 143)
        if '`auto_resume=True`' in output:
            hooks = [SAFE | dict(auto_resume=True), *STOPS]
            config_file(tmp_path / 'c.py', hooks, load_from=pretrained, **RUN)
        else:
            command = follow_advice(command, output)
    run(command, 0)
    assert trained(tmp_path / 'run') == list(range(12))
    assert_same_weights(tmp_path / 'run/iter_12.pth', whole.runner)


def test_mmsegs_resume_beside_load_from_is_refused(tmp_path, pretrained):
    path = config_file(tmp_path / 'c.py', [SAFE], load_from=pretrained, **RUN)
    output = run([script('mmseg', 'train.py'), path, '--resume'], 1)
    assert 'auto_resume' in output.splitlines()[-1]


def published(package, path):
    folder = path.with_name(package)
    folder.mkdir()
    run([script(package, '**/publish_model.py'), path, folder / 'model.pth'], 0)
    deadline = time.monotonic() + 10
    while not [*folder.glob('model*-*.pth')] and time.monotonic() < deadline:
        time.sleep(0.02)  # two of the scripts do not wait for their `mv`
    return next(folder.glob('model*-*.pth'))


def loads_safely(path):
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


@pytest.mark.parametrize('package', PACKAGES)
def test_a_published_file_is_as_stocks(tmp_path, package):
    """The checkpoint is from inside an accumulation window, so it has gradients."""
    settings = by_iteration(8, 3) | dict(model=dict(type='ToyNet', width=128))
    settings['optim_wrapper'] = dict(optimizer=dict(type='SGD', lr=1e-3), accumulative_counts=4)
    settings['hooks'] = [dict(type='DeclaresItsMean')]
    leg(tmp_path / 'ours', **settings)
    stock(tmp_path / 'stock', **settings)
    ours, stocks = (published(package, tmp_path / f'{n}/iter_3.pth') for n in ('ours', 'stock'))
    assert torch.load(ours).keys() == torch.load(stocks).keys()
    assert ours.stat().st_size < stocks.stat().st_size + 2000
    assert loads_safely(ours) == loads_safely(stocks)
    assert_same_weights(ours, stocks)
